from html.parser import HTMLParser
from types import SimpleNamespace

import pandas as pd
import pytest
from matplotlib.colors import same_color

from dspark_mini.completion import Completion
from dspark_mini.drafters.ngram import lookup
from dspark_mini.viz.interactive import stepper
from dspark_mini.viz.plots import bars, lines, show, show_table
from dspark_mini.viz.race import show_race
from dspark_mini.viz.style import DRAFTERS, POLICIES, colours
from dspark_mini.viz.tokens import chip, show_completion, show_copies, show_rounds

NASTY = '<script>alert("x")</script> $x$ 你好 🙂'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts.append(data)


def test_text_stays_text(mini):
    completion = Completion([1], 99, set())
    first, *guesses, last = mini.tokenizer.encode(NASTY + ".")
    completion.commit([], 0, first)
    completion.commit(guesses, len(guesses), last)
    for html in [
        chip(NASTY),
        stepper({NASTY: ""}, quantity=NASTY).data,
        show_table(pd.DataFrame({NASTY: [NASTY]}), NASTY).data,
        show_completion(mini.tokenizer, completion).data,
        show_rounds(mini.tokenizer, completion).data,
        show_race(mini.tokenizer, {NASTY: [(1, completion.token_ids)]}, NASTY).data.rpartition(
            "<script>"  # its own, which starts the replay
        )[0],
    ]:
        page = Page(html)
        assert "script" not in page.tags
        assert NASTY[1:] in "".join(page.texts).replace("◌", "")
        assert all(text.count("$") <= 1 for text in page.texts)


def test_a_response_keeps_its_indents_and_counts_the_passes_that_wrote_it():
    tokenizer = SimpleNamespace(pieces=lambda ids: ["if x:", "\n    ", "pass"])
    completion = Completion([0], 3, ())
    completion.commit([], 0, 1)
    completion.commit([2, 9], 1, 3)
    completion.commit([9], 0, 4)  # a round past the limit, which adds nothing
    html = show_completion(tokenizer, completion).data
    assert html.count("<br>") == 1 and "padding-left:4ch" in html
    assert "3 tokens from 2 target passes" in html


def test_a_drafter_keeps_its_colour_from_chart_to_chart():
    values = pd.Series([1, 2])
    [_, line] = lines({"n-gram": values, "DSpark": values}, "", "").axes[0].lines
    [first, _] = bars("ab", {"DSpark": values}).axes[0].patches
    assert same_color(line.get_color(), first.get_facecolor())


def test_no_other_series_takes_the_colour_of_a_drafter_or_a_policy_beside_it():
    found = colours(["mine", "DSpark", "whole block", "yours"])
    assert found[1:3] == [DRAFTERS["DSpark"], POLICIES["whole block"]] and len(set(found)) == 4
    assert found[0] not in DRAFTERS.values() and not {*DRAFTERS.values()} & {*POLICIES.values()}


def test_an_output_keeps_the_numbers_that_it_shows():
    chart = show(bars("ab", {"height": [0.5, 2]}), "")
    assert chart.metadata["numbers"] == {"height": {"a": 0.5, "b": 2}}
    table = show_table(pd.DataFrame({"a_name": ["x"], "size": [float("nan")]}), "")
    assert table.metadata["numbers"] == {"columns": ["a name", "size"], "data": [["x", None]]}


@pytest.mark.parametrize("prompt, back", [([1, 2, 3, 9, 2, 3, 8, 1], 7), ([2, 3, 9, 4, 5], 5)])
def test_a_copy_is_traced_to_its_source(prompt, back):
    tokenizer = SimpleNamespace(pieces=lambda ids: [*map(str, ids)])
    completion = Completion(prompt, 9, ())
    completion.commit([], 0, 2)
    completion.commit(lookup(completion.sequence, 2), 1, 7)
    assert f"copied from {back} tokens back" in show_copies(tokenizer, completion).data
