"""Splitting a drafter's score by whether the text repeats its own context."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import torch

from dspark_mini.drafters.lookup import Matches
from dspark_mini.engine.replay import Replay, Text, expected_rounds

Chances = Sequence[np.ndarray]  #: What :meth:`.Replay.pass_chances` gives.


def copies(text: Text, block_size: int) -> np.ndarray:
    """``[A, K]`` 1 where a slot's true token is a copy, 0 where it is not, and NaN past the end.

    A token is a copy if the two or more tokens before it have occurred before, and it is what
    followed their longest, latest match.
    """
    matches, flags = Matches([text.tokens[: text.start + 1]]), []
    for token in text.tokens[text.start + 1 :]:
        candidate, length, _ = matches.best()
        flags.append(float(length >= 2 and candidate == token))
        matches.push(torch.tensor([token]))
    return np.lib.stride_tricks.sliding_window_view(flags + [np.nan] * (block_size - 1), block_size)


def by_copying(replay: Replay, chances: Mapping[str, Chances]) -> pd.DataFrame:
    """Each drafter's chance to pass at each slot, given the true tokens before it, by ``kind`` of
    token. ``share`` is how much of the text is of that kind."""
    rows = []
    for name, parts in chances.items():
        passes = np.concatenate(parts)
        copied = np.concatenate([copies(text, passes.shape[1]) for text in replay.texts])
        for kind, flag in (("copies", 1), ("the rest", 0)):
            for slot in range(passes.shape[1]):
                chosen = copied[:, slot] == flag
                row = {"drafter": name, "kind": kind, "slot": slot + 1, "share": chosen.mean()}
                rows.append(row | {"passes": passes[chosen, slot].mean()})
    return pd.DataFrame(rows)


def spliced_length(replay: Replay, on_copies: Chances, on_the_rest: Chances) -> float:
    """The pooled accepted length of a drafter that was one on copies, and another on the rest."""
    parts = zip(replay.texts, on_copies, on_the_rest, strict=True)
    k = min(on_copies[0].shape[1], on_the_rest[0].shape[1])  # their blocks may differ in length
    passes = [np.where(copies(text, k) == 1, a[:, :k], b[:, :k]) for text, a, b in parts]
    return sum(map(len, passes)) / sum(map(expected_rounds, passes))
