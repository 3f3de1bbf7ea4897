"""Fitting and scoring a drafter's confidence on held-out rounds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import brier_score_loss, roc_auc_score
from torch import Tensor

from dspark_mini.calibration import (
    Calibration,
    Fit,
    calibration_error,
    conditional_rates,
    fit_temperatures,
    sharpness,
    survived,
)
from dspark_mini.drafters.protocol import Drafter, checked_drafter
from dspark_mini.errors import DSparkError
from dspark_mini.evaluation.acceptance import full_block_run
from dspark_mini.model.target import Target
from dspark_mini.prompts import Prompt
from dspark_mini.sampling import Sampler
from dspark_mini.verify import Draft

MIN_ROUNDS = 100
TEMPERATURES = (0.0, 0.3, 0.7, 1.0, 1.5)  #: Each gets a fit of its own.
_floats = partial(torch.tensor, dtype=torch.float32)


@dataclass(frozen=True)
class Rounds:
    """Rounds in which the whole block was verified, so that every slot has a label.

    Attributes:
        logits: ``[rounds, K]`` the confidence head's raw output, or ``None`` without a head.
        accepted: ``[rounds]`` the number of guesses accepted.
        labels: ``[rounds, K]`` whether each prefix was accepted.
        prompt: ``[rounds]`` the index of the prompt that each round belongs to.
        peaks: ``[rounds, K]`` the largest probability in each slot's q, if that was recorded.
        temperature: What they were sampled at.
    """

    logits: Tensor | None
    accepted: Tensor
    labels: Tensor
    prompt: Tensor
    peaks: Tensor | None = None
    temperature: float = 0.7

    def confidence(self, temperatures: Sequence[float] | float = 1) -> Tensor:
        """``[rounds, K]`` c, after dividing the logits by ``temperatures``."""
        if self.logits is None:
            raise DSparkError("This drafter has no confidence head.")
        return (self.logits / _floats(temperatures)).sigmoid()

    def calibrated(self, calibration: Calibration) -> Tensor:
        """``[rounds, K]`` c, as the engine would have worked it out with ``calibration``."""
        if self.peaks is None:
            return calibration.apply(self.logits, self.labels.shape).sigmoid()
        sampler = Sampler(self.temperature)
        return calibration.logits(self.logits, self.peaks[..., None], sampler).sigmoid()


def replay_of(drafter: Drafter, rounds: Rounds) -> tuple[np.ndarray, np.ndarray]:
    """What the simulator replays: the drafter's calibrated confidences, and the accepted counts."""
    calibration = drafter.calibration or Calibration.guessed(drafter.block_size)
    return rounds.calibrated(calibration).double().numpy(), rounds.accepted.numpy()


def record_rounds(
    drafter: Drafter,
    prompts: Sequence[Prompt],
    max_new_tokens: int = 128,
    temperature: float = 0.7,
    seed: int = 0,
    progress: bool = False,
    target: Target | None = None,
    at_least: int | None = None,
) -> Rounds:
    """Decode ``prompts`` without calibration. Rounds with less than a whole block are left out.

    ``target`` is needed only for a drafter that has none of its own. It is an error if there are
    not ``at_least`` so many rounds, by default 100.
    """
    if (target := target or drafter.target) is None:
        raise DSparkError("This drafter has no target of its own: give one with target=.")
    original, size = checked_drafter(drafter, target), drafter.block_size
    peaks: dict[tuple[int, ...], list[float]] = {}  # by the sequence and the guesses after it

    def watched(cache: Any, sequences: Mapping[int, list[int]], sampler: Sampler) -> Draft:
        draft = original.draft(cache, sequences, sampler)
        rows = zip(sequences.values(), draft.tokens.tolist(), strict=True)
        keys = [(*sequence, *guesses) for sequence, guesses in rows]
        peaks.update(zip(keys, draft.probs.amax(-1).tolist(), strict=True))
        return draft

    raw, kept = original.calibrated(None), []
    vars(raw)["draft"] = watched
    run = full_block_run(target, raw, prompts, max_new_tokens, temperature, seed, progress)
    for i, completion in enumerate(run):
        end = len(completion.prompt_ids) + 1
        for r in completion.rounds:
            if len(r.guesses) == size:
                kept.append((i, r, peaks[*completion.sequence[:end], *r.guesses]))
            end += r.gained
    if len(kept) < (needed := MIN_ROUNDS if at_least is None else at_least):
        raise DSparkError(f"{len(kept)} rounds are too few: give more prompts, for {needed}.")
    accepted = torch.tensor([r.accepted for _, r, _ in kept])
    found = _floats([r.confidence_logits for _, r, _ in kept])
    logits, index = found if found.numel() else None, torch.tensor([i for i, _, _ in kept])
    largest = _floats([row for _, _, row in kept])
    return Rounds(logits, accepted, survived(accepted, size), index, largest, temperature)


def record_temperatures(
    drafter: Drafter,
    prompts: Sequence[Prompt],
    max_new_tokens: int = 128,
    temperature: float = 0.7,
    seed: int = 0,
    progress: bool = False,
) -> list[Rounds]:
    """Rounds at ``temperature``, and then on a quarter of the prompts at each other usual one."""
    records = [record_rounds(drafter, prompts, max_new_tokens, temperature, seed, progress)]
    for i, other in enumerate(t for t in TEMPERATURES if t != temperature):
        share, settings = prompts[i % 4 :: 4], (max_new_tokens, other, seed + i + 1, progress)
        records.append(record_rounds(drafter, share, *settings, at_least=0))
    return [rounds for rounds in records if len(rounds.accepted)]


def fit_weights(rounds: Rounds) -> Fit:
    """Logistic regression of whether a slot passed, in the rounds that reached it.

    Few rounds reach the late slots. So each slot's weights are shared ones plus a difference, and
    the penalty on differences is the stronger.
    """
    labels, size = rounds.labels.numpy(), rounds.labels.shape[1]
    clues = np.zeros((*labels.shape, 3))
    clues[..., 2] = 1
    if rounds.logits is not None:
        clues[..., 0] = rounds.logits.clamp(-20, 20).numpy()
    if rounds.peaks is not None and rounds.peaks.min() < 1:  # a greedy q's peak is always 1
        clues[..., 1] = sharpness(rounds.peaks).numpy()
    where = np.nonzero(np.arange(size) <= rounds.accepted.numpy()[:, None])
    spread = np.array([0.07, 0.07, 0.15])  # how far a slot's weights are likely to differ
    own = np.eye(size)[where[1], :, None] * (spread * clues[where])[:, None]
    inputs = np.hstack([clues[where], own.reshape(len(own), -1)])
    # Two rows of zeros change nothing, and let it run when every guess fared alike.
    model = LogisticRegression(fit_intercept=False, max_iter=1000)
    [found] = model.fit(np.pad(inputs, [(0, 2), (0, 0)]), [*labels[where], 0, 1]).coef_
    weights = found[:3] + spread * found[3:].reshape(size, 3)
    return Fit(rounds.temperature, *weights.T.round(4).tolist())


def fit_calibration(rounds: Rounds, *others: Rounds) -> Calibration:
    """STS, our own fits, and the statistics that the schedulers start from.

    ``others`` are rounds at other sampling temperatures. Each adds a fit.
    """
    rates = conditional_rates(rounds.labels)
    temperatures = [1.0] * len(rates)
    if rounds.logits is not None:
        temperatures = fit_temperatures(rounds.logits, rounds.labels)
    fits = [fit_weights(r) for r in sorted([rounds, *others], key=lambda r: r.temperature)]
    survival = rounds.calibrated(Calibration(temperatures, rates, [rates], fits)).cumprod(1)
    # 16 quantiles of each slot, interleaved so that any few in a row span the range.
    levels = (_floats(range(16)) * 7 % 16 + 0.5) / 16
    return Calibration(temperatures, rates, survival.quantile(levels, dim=0).tolist(), fits)


def score(confidence: Tensor, labels: Tensor) -> pd.DataFrame:
    """ECE, Brier score and AUC of prefix survival at each position.

    ``excess`` is the mean prediction less the share that survived.
    ``noise`` is the ECE that a perfectly calibrated head would show on as many rounds: the mean
    over labels drawn from the predictions themselves. ``noise_sd`` is its spread.
    """
    rows, generator = [], torch.Generator().manual_seed(0)
    for k, (a, label) in enumerate(zip(confidence.cumprod(1).T, labels.T, strict=True), start=1):
        ideal = torch.bernoulli(a.expand(50, -1), generator=generator)
        noise = _floats([calibration_error(a, drawn) for drawn in ideal])
        both = 0 < label.mean() < 1
        rows.append(
            {
                "position": k,
                "excess": (a - label).mean().item(),
                "ece": calibration_error(a, label),
                "noise": noise.mean().item(),
                "noise_sd": noise.std().item(),
                "brier": brier_score_loss(label, a, pos_label=1),
                "auc": roc_auc_score(label, a) if both else float("nan"),
            }
        )
    return pd.DataFrame(rows)


def before_and_after(rounds: Rounds, calibration: Calibration) -> pd.DataFrame:
    """The scores of a calibration on rounds that it was not fitted to, with a last row of means.

    They are those of STS or, without a head, of each slot's rate. The columns that end in ``_fit``
    are those of the calibration's fits.
    """
    table = score(calibration.apply(rounds.logits, rounds.labels.shape).sigmoid(), rounds.labels)
    if rounds.logits is not None:
        table.insert(1, "ece_before", score(rounds.confidence(), rounds.labels).ece)
        table.insert(1, "sts_temperature", calibration.temperatures)
    if calibration.fits and rounds.peaks is not None:
        fitted = score(rounds.calibrated(calibration), rounds.labels)
        table = table.join(fitted[["excess", "ece", "brier", "auc"]].add_suffix("_fit"))
    means = table.drop(columns="position").mean()
    return pd.DataFrame([*table.to_dict("records"), {"position": "mean", **means}])
