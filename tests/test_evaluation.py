import pandas as pd
import pytest

from dspark_mini.completion import Completion, Round
from dspark_mini.evaluation.acceptance import by_domain, by_position, loops
from dspark_mini.evaluation.exactness import goodness_of_fit
from dspark_mini.evaluation.records import write_table
from dspark_mini.prompts import Prompt


def with_rounds(*accepted):
    return Completion([1], 99, set(), rounds=[Round([0] * 3, m, m + 1) for m in accepted])


def test_rounds_are_pooled_within_a_domain_and_domains_weigh_the_same():
    prompts = [Prompt("", domain) for domain in ("a", "a", "b", "b")]
    completions = [with_rounds(0, 0, 0), with_rounds(3), with_rounds(2), with_rounds()]
    table = by_domain(prompts, completions).set_index("domain")
    assert table.accepted_length.to_dict() == {"a": 1.75, "b": 3, "mean": 2.375}
    # Whole prompts are redrawn, so the interval reaches each prompt's own value.
    assert table.loc["a", ["low", "high"]].tolist() == [1, 4]
    assert table.loc["mean", ["low", "high"]].tolist() == [2, 3.5]


def test_survival_and_conditional_acceptance():
    table = by_position([with_rounds(0, 1, 1, 3)])
    assert table.survival.tolist() == [0.75, 0.25, 0.25]
    assert table.conditional.tolist() == pytest.approx([0.75, 1 / 3, 1])


def test_loops():
    assert loops([1, 2, 3] * 20) and not loops(list(range(60))) and not loops([1, 1])


def test_goodness_of_fit():
    fair = {"h": 0.5, "t": 0.5}
    assert goodness_of_fit("ht" * 50, fair) == pytest.approx(1)
    assert goodness_of_fit("h" * 60 + "t" * 40, fair) == pytest.approx(0.0455, abs=1e-3)
    assert goodness_of_fit("ht" * 50 + "x", fair) == 0


def test_the_mean_gives_way_to_a_domain_of_that_name():
    table = by_domain([Prompt("", "mean"), Prompt("", "b")], [with_rounds(0), with_rounds(2)])
    assert table.set_index("domain").accepted_length.to_dict() == {
        "mean": 1,
        "b": 3,
        "mean of all": 2,
    }


def test_a_saved_table_holds_no_formula(tmp_path):
    table = pd.DataFrame(
        {"domain": ["=1+1", "\t@A1", "a\x1b", None], "+x": [-1.5, 2, 3, 4]}, [0] * 4
    )
    write_table(tmp_path / "table.csv", table)
    lines = (tmp_path / "table.csv").read_text().splitlines()
    assert lines == ["domain,'+x", "'=1+1,-1.5", "'\t@A1,2", "a\\x1b,3", ",4"]
