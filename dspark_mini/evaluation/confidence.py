"""Fitting and scoring a drafter's confidence on held-out rounds."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import brier_score_loss, roc_auc_score
from torch import Tensor

from dspark_mini.calibration import (
    Calibration,
    calibration_error,
    conditional_rates,
    fit_temperatures,
    survived,
)
from dspark_mini.drafters.protocol import Drafter, checked_drafter
from dspark_mini.errors import DSparkError
from dspark_mini.evaluation.acceptance import full_block_run
from dspark_mini.model.target import Target
from dspark_mini.prompts import Prompt

MIN_ROUNDS = 100
_floats = partial(torch.tensor, dtype=torch.float32)


@dataclass(frozen=True)
class Rounds:
    """Rounds in which the whole block was verified, so that every slot has a label.

    Attributes:
        logits: ``[rounds, K]`` the confidence head's raw output, or ``None`` without a head.
        accepted: ``[rounds]`` the number of guesses accepted.
        labels: ``[rounds, K]`` whether each prefix was accepted.
        prompt: ``[rounds]`` the index of the prompt that each round belongs to.
    """

    logits: Tensor | None
    accepted: Tensor
    labels: Tensor
    prompt: Tensor

    def confidence(self, temperatures: Sequence[float] | float = 1) -> Tensor:
        """``[rounds, K]`` c, after dividing the logits by ``temperatures``."""
        if self.logits is None:
            raise DSparkError("This drafter has no confidence head.")
        return (self.logits / _floats(temperatures)).sigmoid()


def replay_of(drafter: Drafter, rounds: Rounds) -> tuple[np.ndarray, np.ndarray]:
    """What the simulator replays: the drafter's calibrated confidences, and the accepted counts."""
    calibration = drafter.calibration or Calibration.guessed(drafter.block_size)
    if rounds.logits is None:
        return np.broadcast_to(calibration.rates, rounds.labels.shape), rounds.accepted.numpy()
    return rounds.confidence(calibration.temperatures).double().numpy(), rounds.accepted.numpy()


def record_rounds(
    drafter: Drafter,
    prompts: Sequence[Prompt],
    max_new_tokens: int = 128,
    temperature: float = 0.7,
    seed: int = 0,
    progress: bool = False,
    target: Target | None = None,
) -> Rounds:
    """Decode ``prompts`` without calibration. Rounds with less than a whole block are left out.

    ``target`` is needed only for a drafter that has none of its own.
    """
    if (target := target or drafter.target) is None:
        raise DSparkError("This drafter has no target of its own: give one with target=.")
    raw, size = checked_drafter(drafter, target).calibrated(None), drafter.block_size
    run = full_block_run(target, raw, prompts, max_new_tokens, temperature, seed, progress)
    kept = [(i, r) for i, c in enumerate(run) for r in c.rounds if len(r.guesses) == size]
    if len(kept) < MIN_ROUNDS:
        raise DSparkError(f"{len(kept)} rounds are too few: give more prompts, for {MIN_ROUNDS}.")
    accepted = torch.tensor([r.accepted for _, r in kept])
    found = _floats([r.confidence_logits for _, r in kept])
    logits = found if found.numel() else None
    return Rounds(logits, accepted, survived(accepted, size), torch.tensor([i for i, _ in kept]))


def fit_calibration(rounds: Rounds) -> Calibration:
    """STS temperatures, with the statistics that the schedulers start from."""
    rates = conditional_rates(rounds.labels)
    if rounds.logits is None:
        return Calibration([1.0] * len(rates), rates, [_floats(rates).cumprod(0).tolist()])
    temperatures = fit_temperatures(rounds.logits, rounds.labels)
    survival = rounds.confidence(temperatures).cumprod(1)
    # 16 quantiles of each slot, interleaved so that any few in a row span the range.
    levels = (_floats(range(16)) * 7 % 16 + 0.5) / 16
    return Calibration(temperatures, rates, survival.quantile(levels, dim=0).tolist())


def score(confidence: Tensor, labels: Tensor) -> pd.DataFrame:
    """ECE, Brier score and AUC of prefix survival at each position.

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
                "ece": calibration_error(a, label),
                "noise": noise.mean().item(),
                "noise_sd": noise.std().item(),
                "brier": brier_score_loss(label, a, pos_label=1),
                "auc": roc_auc_score(label, a) if both else float("nan"),
            }
        )
    return pd.DataFrame(rows)


def before_and_after(rounds: Rounds, calibration: Calibration) -> pd.DataFrame:
    """The scores of a calibration on rounds that it was not fitted to, with a last row of means."""
    if rounds.logits is None:
        table = score(_floats(calibration.rates).expand_as(rounds.labels), rounds.labels)
    else:
        table = score(rounds.confidence(calibration.temperatures), rounds.labels)
        table.insert(1, "ece_before", score(rounds.confidence(), rounds.labels).ece)
        table.insert(1, "sts_temperature", calibration.temperatures)
    means = table.drop(columns="position").mean()
    return pd.DataFrame([*table.to_dict("records"), {"position": "mean", **means}])
