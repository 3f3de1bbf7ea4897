"""The finished drafters side by side: the paper's Table 1, and its Figures 2, 5 and 6."""

from itertools import product

import numpy as np
import pandas as pd
import torch

from dspark_mini.calibration import Calibration, survived
from dspark_mini.evaluation.acceptance import by_domain, by_position, full_block_run
from dspark_mini.evaluation.confidence import Rounds, before_and_after, record_rounds
from dspark_mini.experiments.study import Study, Tables
from dspark_mini.progress import each
from dspark_mini.scheduling.static import StaticThreshold

DRAFTERS = ("ngram", "eagle3", "dflash", "dspark")
TEMPERATURES = (0.0, 0.7, 1.0)


def acceptance(study: Study) -> Tables:
    """Accepted length by drafter, temperature and domain, and acceptance by position."""

    def measure(name: str, temperature: float) -> pd.DataFrame:
        options = study.max_new_tokens, temperature, study.seed
        run = full_block_run(study.target, study.drafter(name), study.prompts, *options)
        parts = [by_domain(study.prompts, run).assign(position=0)]
        for domain in dict.fromkeys(prompt.domain for prompt in study.prompts):
            group = [c for p, c in zip(study.prompts, run, strict=True) if p.domain == domain]
            parts.append(by_position(group).assign(domain=domain))
        return pd.concat(parts).assign(drafter=name, temperature=temperature)

    parts = []
    for name, temperature in each(list(product(DRAFTERS, TEMPERATURES)), "acceptance"):
        study.drafter(name)
        parts.append(study.part([name, temperature], measure, name, temperature))
    table, keys = pd.concat(parts), ["drafter", "temperature", "domain"]
    lengths = ["prompts", "rounds", "accepted_length", "low", "high", "looping"]
    positions = ["position", "survival", "conditional", "low", "high"]
    return {
        "table1": table[table.position == 0][keys + lengths],
        "positions": table[(table.position > 0) & (table.drafter != "ngram")][keys + positions],
    }


def confidence(study: Study) -> Tables:
    """How well DSpark's stored calibration holds, and what a static threshold would have cut."""
    drafter = study.drafter("dspark")

    def record(domain: str) -> pd.DataFrame:
        prompts = [prompt for prompt in study.prompts if prompt.domain == domain]
        seed = study.seed + domains.index(domain)
        rounds = record_rounds(drafter, prompts, study.max_new_tokens, seed=seed)
        assert rounds.logits is not None
        columns = {"logits": rounds.logits.tolist(), "accepted": rounds.accepted.tolist()}
        return pd.DataFrame(columns).assign(domain=domain)

    domains = list(dict.fromkeys(prompt.domain for prompt in study.prompts))
    table = pd.concat(study.part(domain, record, domain) for domain in each(domains, "confidence"))
    logits = torch.tensor(list(table.logits), dtype=torch.float32)
    accepted = torch.tensor(list(table.accepted))
    rounds = Rounds(logits, accepted, survived(accepted, drafter.block_size), accepted * 0)
    calibration = drafter.calibration or Calibration.guessed(drafter.block_size)

    cuts = []
    for threshold in np.arange(10) / 10:
        verified = StaticThreshold(threshold).choose([], rounds.confidence().numpy())
        kept = table.assign(
            gained=1 + table.accepted.clip(upper=verified), sent=np.add(1, verified)
        )
        means = kept.groupby("domain", sort=False)[["gained", "sent"]].mean().reset_index()
        cuts.append(means.assign(threshold=threshold, acceptance_rate=means.gained / means.sent))
    scores = before_and_after(rounds, calibration).assign(rounds=len(table))
    return {"calibration": scores, "thresholds": pd.concat(cuts)}
