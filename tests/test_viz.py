from html.parser import HTMLParser
from types import SimpleNamespace

import pandas as pd
from matplotlib.colors import same_color

from dspark_mini.completion import Completion
from dspark_mini.viz.interactive import stepper
from dspark_mini.viz.plots import bars, lines, show_table
from dspark_mini.viz.tokens import chip, show_completion, show_rounds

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
        stepper({NASTY: ""}).data,
        show_table(pd.DataFrame({NASTY: [NASTY]}), NASTY).data,
        show_completion(mini.tokenizer, completion).data,
        show_rounds(mini.tokenizer, completion).data,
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
