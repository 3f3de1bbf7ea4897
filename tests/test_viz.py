from html.parser import HTMLParser

import pandas as pd

from dspark_mini.completion import Completion
from dspark_mini.viz.interactive import stepper
from dspark_mini.viz.plots import show_table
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
