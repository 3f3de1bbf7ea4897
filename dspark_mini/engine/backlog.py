"""Target passes that the drafter has not seen yet. If the load stays high, it never needs to."""

from collections import defaultdict
from collections.abc import Iterator

import torch

from dspark_mini.model.layout import Layout, Span
from dspark_mini.model.target import TargetOutput

PASS_TOKENS = 512  #: Rows are joined into one pass until it has this many tokens.


class Backlog:
    """Keeps passes without guesses, in which each row takes up where it left off."""

    def __init__(self) -> None:
        self.rows: dict[int, list[tuple[TargetOutput, int, Span]]] = defaultdict(list)

    def add(self, output: TargetOutput) -> None:
        """Note where each row's tokens are in ``output``."""
        offset = 0
        for span in output.layout.spans:
            self.rows[span.row].append((output, offset, span))
            offset += span.count

    def drop(self, row: int) -> None:
        """Forget a row whose request has finished."""
        self.rows.pop(row, None)

    def take(self) -> Iterator[TargetOutput]:
        """Empty it, as a few passes in which each row has all its tokens in one span."""
        spans, hidden, features = [], [], []
        for row in sorted(self.rows):
            pieces = self.rows.pop(row)
            spans.append(Span(row, pieces[0][2].start, sum(span.count for *_, span in pieces)))
            for output, offset, span in pieces:
                hidden.append(output.hidden[offset : offset + span.count])
                features.append(output.features[offset : offset + span.count])
            if not self.rows or sum(span.count for span in spans) >= PASS_TOKENS:
                layout = Layout(spans, hidden[0].device)
                yield TargetOutput(torch.cat(hidden), torch.cat(features), layout)
                spans, hidden, features = [], [], []
