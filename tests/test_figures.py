"""``make figures``."""

import nbformat
import pandas as pd
import pytest
from PIL import Image

from dspark_mini import DSparkError
from dspark_mini.viz import diagrams, plots
from dspark_mini.viz.interactive import sweep
from tools.figures import write_figures


def showing(html, **metadata):
    output = nbformat.v4.new_output("display_data", {"text/html": html.data})
    return nbformat.v4.new_code_cell(outputs=[output], metadata=metadata)


def test_each_figure_and_frame_gets_a_named_file_and_its_caption(tmp_path):
    def chart(height):
        return plots.bars("a", {"bar": [height]}, top=3)

    cells = [
        nbformat.v4.new_markdown_cell("# 3. A title\n\n## What's a <collision>?"),
        showing(diagrams.collision()),
        showing(sweep(chart, [1, 2], "Height {}", note="Measured & recorded.")),
        showing(diagrams.leak(), tags=["solution"]),
    ]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), path := tmp_path / "03_name.ipynb")
    assert write_figures(out := tmp_path / "out", [path]) == 3

    table = pd.read_csv(out / "captions.csv")
    names = ["03-01-whats-a-collision.svg", *(f"03-02-whats-a-collision-{n}.png" for n in (1, 2))]
    assert list(table.file) == names and table.caption[2] == "Height 2. Measured & recorded."
    assert "collisions</text>" in (out / names[0]).read_text(encoding="utf-8")
    assert Image.open(out / names[1]).tobytes() != Image.open(out / names[2]).tobytes()
    with pytest.raises(DSparkError, match="already exists"):
        write_figures(out, [path])
