"""Short training runs that differ in one thing: the paper's Figures 3 and 4, and our controls."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from dspark_mini.drafters.checkpoint import blank_model, load_model, training_stages
from dspark_mini.drafters.loading import TRAINED, drafter_folder
from dspark_mini.drafters.model import DraftModel
from dspark_mini.engine.replay import Replay
from dspark_mini.evaluation.compare import paired, scored
from dspark_mini.experiments.study import Study, Tables
from dspark_mini.progress import each
from dspark_mini.prompts import shipped_prompts
from dspark_mini.storage import home
from dspark_mini.training.features import SHARD, Examples, FeatureCache
from dspark_mini.training.loop import train
from dspark_mini.training.pipeline import train_drafter
from dspark_mini.training.recipe import Recipe, named_recipe
from dspark_mini.training.responses import Response, gather_responses
from dspark_mini.training.start import draft_config, frequent_tokens, new_model

SHORT = Recipe(layers=1, batch_size=8, draft_vocabulary=4096)
STEPS, TUNING_STEPS = 500, 48  #: For a run from scratch, and for one from a finished drafter.
EPOCHS = 2  #: How often a run from scratch sees each response.
SIZES = (3, 7, 11, 15)
RESPONSES = 768  #: The least data for a short run.
DATA_RUNS = list(product(("dspark", "eagle3"), (RESPONSES // 4, RESPONSES)))
LOSSES: dict[str, dict[str, Any]] = {
    "ce": {"soft_share": 0, "l1_weight": 0},  # the paper's DFlash
    "ce+l1": {"soft_share": 0},  # the paper's DSpark
    "ours": {},
}


@dataclass(frozen=True)
class Run:
    """One short run."""

    head: str = "vanilla"
    layers: int = 1
    loss: str = "ours"
    run_seed: int = 0


RUNS = [
    *(Run(head, layers) for layers in (1, 2, 5) for head in ("none", "vanilla")),
    *(Run(head, loss=loss) for loss in ("ce", "ce+l1") for head in ("none", "vanilla")),
    *(Run(run_seed=seed) for seed in (1, 2)),
]


def summarise(scores: pd.DataFrame, baseline: pd.DataFrame | None = None) -> pd.DataFrame:
    """One row: accepted length in all and by domain, and the gain over ``baseline``."""
    groups = scores.groupby("domain", sort=False)
    row = {k: x for k, x in paired(scores, baseline).items() if not k.startswith("difference")}
    return pd.DataFrame([row | dict(groups.tokens.sum() / groups.rounds.sum())])


def ablations(study: Study) -> Tables:
    """Depth, head against loss, and seeds, each from scratch. Gains are over no head."""
    target, steps = study.target, study.steps or STEPS
    layers = draft_config("dspark", target, SHORT).feature_layers
    responses, examples = _training_data(study, layers, steps * SHORT.batch_size // EPOCHS)
    score = _scorer(study, layers)

    def measure(run: Run) -> pd.DataFrame:
        recipe = replace(SHORT, layers=run.layers, **LOSSES[run.loss])
        kind, seed = "dflash" if run.head == "none" else "dspark", study.seed + run.run_seed
        config = draft_config(kind, target, recipe, head=run.head)
        vocabulary = frequent_tokens(responses, recipe.draft_vocabulary, target.config.vocab_size)
        model = new_model(config, target, recipe, examples, vocabulary, seed)
        train(model, examples, recipe, steps, seed)
        return score(model)

    scores = {run: study.part(asdict(run), measure, run) for run in each(RUNS, "ablations")}
    rows = []
    for run in RUNS:
        baseline = None if run.head == "none" else scores.get(replace(run, head="none"))
        rows.append(summarise(scores[run], baseline).assign(**asdict(run)))
    tokens = sum(len(response.token_ids) for response in responses)
    return {"ablations": pd.concat(rows).assign(steps=steps, response_tokens=tokens)}


def blocks(study: Study) -> Tables:
    """Blocks of 3 to 15 with each head. Every run tunes a finished drafter on as many slots."""
    dflash, dspark = (study.drafter(name).model for name in ("dflash", "dspark"))
    steps, layers = study.steps or TUNING_STEPS, dspark.config.feature_layers
    _, examples = _training_data(study, layers, steps * SHORT.batch_size)
    score, tuning = _scorer(study, layers), replace(SHORT, learning_rate=3e-4, short_share=0)

    def measure(size: int, head: str) -> pd.DataFrame:
        model = reshaped(dflash if head == "none" else dspark, size, head == "rnn")
        recipe = replace(tuning, anchors=round(32 * 7 / size), soft_share=0)
        train(model, examples, recipe, steps, study.seed)
        return score(model)

    runs = list(product(SIZES, ("none", "vanilla", "rnn")))
    scores = {run: study.part(run, measure, *run) for run in each(runs, "blocks")}
    rows = [
        summarise(scores[size, head], None if head == "none" else scores[size, "none"]).assign(
            block_size=size, head=head, steps=steps
        )
        for size, head in runs
    ]
    return {"blocks": pd.concat(rows)}


def data(study: Study) -> Tables:
    """The default recipe on growing parts of the corpus, and then each finished drafter."""
    target = study.target
    finished = {name: study.drafter(name).model for name in TRAINED}
    score = _scorer(study, finished["dspark"].config.feature_layers)

    def measure(kind: str, count: int) -> pd.DataFrame:
        folder, prompts = study.folder / f"{kind}-{count}", shipped_prompts("train")[:count]
        if not folder.exists():
            options: dict[str, Any] = {"seed": study.seed, "progress": True}
            config, recipe = finished[kind].config, named_recipe("small", kind)
            train_drafter(target, config, prompts, recipe, folder, study.steps, **options)
        return row(load_model(folder, target), folder).assign(drafter=kind, finished=False)

    def row(model: Any, folder: Path) -> pd.DataFrame:
        stages = training_stages(folder)
        sizes = {key: stages[-1][key] for key in ("responses", "response_tokens")}
        return summarise(score(model)).assign(**sizes, steps=sum(s["steps"] for s in stages))

    rows = [study.part(run, measure, *run) for run in each(DATA_RUNS, "data")]
    for name, model in finished.items():
        rows.append(row(model, drafter_folder(name, target)).assign(drafter=name, finished=True))
    return {"data": pd.concat(rows)}


@torch.no_grad()
def reshaped(model: DraftModel, block_size: int, rnn: bool = False) -> DraftModel:
    """A copy with another block size and, if ``rnn``, an RNN head that starts as the Markov one."""
    config = replace(model.config, block_size=block_size, head="rnn" if rnn else model.config.head)
    copy = blank_model(config, model.target, model.vocabulary if model.is_restricted else None)
    copy.load_state_dict(model.state_dict(), strict=not rnn)
    if rnn:  # tanh(e / 4) is close to e / 4, and W2 undoes the quarter
        head, rank = copy.markov_head, config.rank
        head.joint_proj.weight[2 * rank :] = 0
        head.joint_proj.bias[2 * rank :] = 0
        head.joint_proj.weight[2 * rank :, rank : 2 * rank].fill_diagonal_(1 / 4)
        head.markov_w2.weight *= 4
    return copy


def _training_data(
    study: Study, feature_layers: Sequence[int], count: int
) -> tuple[list[Response], Examples]:
    """At least ``count`` responses, in whole files of the feature cache that training shares."""
    chosen = shipped_prompts("train")[: max(RESPONSES, -(-count // SHARD) * SHARD)]
    responses, folder = gather_responses(study.target, chosen, progress=True), home() / "features"
    examples = FeatureCache(
        study.target, responses, feature_layers, SHORT.temperature, folder, True
    )
    return responses, examples


def _scorer(study: Study, layers: Sequence[int]) -> Callable[[DraftModel], pd.DataFrame]:
    """Scores models on one set of responses, which is written when it is first needed."""
    settings = study.target, study.prompts, layers, study.max_new_tokens
    replay = cache(partial(Replay.record, *settings, seed=study.seed))
    return lambda model: scored(replay(), model.drafter())
