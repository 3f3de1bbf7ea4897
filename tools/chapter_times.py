"""How long each chapter took: read from an execution, kept as CSV, shown in the teaching guide."""

import re
from datetime import datetime

import pandas as pd

from tools import ROOT
from tools.setup_cell import tagged

TIMES = "data/results/chapter_times.csv"
GUIDE = "book/reference/teaching.md"
START, END = "<!-- chapter times: written by `make sync` -->", "<!-- end of chapter times -->"
#: What ``Lab`` prints.
WHERE = re.compile(r"^Target: (?P<target>.+?), (?P<dtype>\w+), on (?P<hardware>.+)$", re.MULTILINE)


def measure(notebook):
    """The seconds that a run took, and where. ``None`` unless every cell has just run cleanly."""
    cells = [cell for cell in notebook.cells if cell.cell_type == "code" and cell.source.strip()]
    stamps = [cell.metadata.get("execution", {}) for cell in cells]
    failed = any(output.output_type == "error" for cell in cells for output in cell.outputs)
    if failed or not cells or not all("iopub.status.idle" in stamp for stamp in stamps):
        return None

    outputs = (output for cell in cells if tagged(cell, "setup") for output in cell.outputs)
    where = WHERE.search("".join(o.text for o in outputs if o.get("name") == "stdout"))
    if not where:
        raise ValueError("The setup cell did not print 'Target: NAME, DTYPE, on HARDWARE'.")
    seconds = 0.0
    for stamp in stamps:
        start, end = (datetime.fromisoformat(stamp[f"iopub.status.{s}"]) for s in ("busy", "idle"))
        seconds += (end - start).total_seconds()
    return {"seconds": round(seconds, 1), **where.groupdict()}


def record(chapter, run, root=ROOT):
    """Save what ``measure`` found, in place of that chapter's last run on the same target."""
    path = root / TIMES
    rows = pd.read_csv(path).to_dict("records") if path.exists() else []
    rows.append({"chapter": chapter, **run, "command": f"make book TARGET={run['target']}"})
    table = pd.DataFrame(rows).drop_duplicates(["target", "chapter"], keep="last")
    table.sort_values(["target", "chapter"]).to_csv(path, index=False)


def put_running_time(notebook, run):
    """Rewrite the running time in a chapter's opening."""
    text = f"**Running time:** {run['seconds']:.0f} s for this page ({run['hardware']})."
    opening = notebook.cells[0]
    opening.source = re.sub(r"\*\*Running time:\*\*.*", lambda _: text, opening.source)


def markdown_table(root=ROOT):
    """A row for each chapter, and a column for each target and machine."""
    if not (root / TIMES).exists():
        return "No run has been recorded."
    runs = pd.read_csv(root / TIMES)
    columns = {
        f"`{target}` in {dtype} ({hardware})": dict(zip(group.chapter, group.seconds, strict=True))
        for (target, dtype, hardware), group in runs.groupby(["target", "dtype", "hardware"])
    }
    rows = [["Chapter", *columns], ["---"] * (1 + len(columns))]
    for path in sorted(root.glob("book/[0-9]*.ipynb")):
        times = [f"{c[path.stem]:.0f} s" if path.stem in c else "not run" for c in columns.values()]
        rows.append([f"[{int(path.stem[:2])}](../{path.name})", *times])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def guide_text(root=ROOT):
    """The teaching guide, with its table brought up to date."""
    before, _, rest = (root / GUIDE).read_text(encoding="utf-8").partition(START)
    _, end, after = rest.partition(END)
    if not end:
        raise ValueError(f"{GUIDE} needs the lines {START} and {END}, in that order.")
    return f"{before}{START}\n\n{markdown_table(root)}\n\n{END}{after}"
