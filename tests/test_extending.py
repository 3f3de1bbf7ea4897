"""The reader's own drafters, heads, losses and verifiers."""

import json
import re
import shutil
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import PARITY
from test_drafters import drafted
from torch import nn

from dspark_mini import DSparkError, Engine, compare, load_drafter, load_target
from dspark_mini.drafters.checkpoint import blank_model, export_model, load_model, save_model
from dspark_mini.drafters.classic import ClassicDrafter
from dspark_mini.drafters.heads import MarkovHead, RNNHead
from dspark_mini.drafters.loading import drafter_folder, trained_folder
from dspark_mini.drafters.ngram import NgramDrafter
from dspark_mini.drafters.protocol import Drafter
from dspark_mini.engine.replay import Replay
from dspark_mini.evaluation.confidence import fit_calibration, record_rounds
from dspark_mini.evaluation.exactness import audit
from dspark_mini.model.synthetic import random_target
from dspark_mini.prompts import Prompt, shipped_prompts
from dspark_mini.sampling import Sampler
from dspark_mini.scheduling.early_exit import EarlyExit
from dspark_mini.storage import DATA
from dspark_mini.training.features import make_example
from dspark_mini.training.loop import batch_losses, train
from dspark_mini.training.recipe import SMALL_BUDGET
from dspark_mini.training.responses import Response
from dspark_mini.verify import Draft
from tools import ROOT


def test_the_manuals_page_runs_with_no_private_name(tmp_path, monkeypatch):
    page = (ROOT / "book/reference/extending.md").read_text(encoding="utf-8")
    code, names = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {}
    assert not re.search(r"[. ]_[a-z]", code)
    monkeypatch.chdir(tmp_path)
    exec(code, names)
    lengths = names["table"].set_index("drafter").accepted_length
    assert lengths["dspark"] > lengths["bigram + lookup"] > lengths["bigram"]


class Loud(MarkovHead):
    def step(self, code, hidden, state):
        return 3 * code @ self.markov_w2.weight.T, None


class Gained(MarkovHead):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.gain, self.fc = nn.Parameter(torch.tensor(2.0)), nn.Linear(sizes[2], sizes[2])

    def step(self, code, hidden, state):
        return self.gain * self.markov_w2(self.fc(code)), None


def head_builder(kind, rank=8):
    def build(model):
        model.markov_head = kind(96, 96, rank, model.config.stack.hidden_size)
        nn.init.normal_(model.markov_head.markov_w2.weight)
        return model

    return build


def q_of(drafter, target):
    return drafted(drafter, target, [5, 9, 2, 7], Sampler(1, seed=0)).probs


@pytest.mark.parametrize("kind", [Loud, Gained])
def test_a_head_of_the_readers_own_loads_as_itself_or_not_at_all(tiny, tmp_path, kind):
    model = head_builder(kind)(load_model(PARITY / "dflash", tiny))
    save_model(model, tmp_path / "mine")
    again = load_drafter(tmp_path / "mine", tiny, head_builder(kind))
    assert torch.equal(q_of(again, tiny), q_of(model.drafter(), tiny))
    for build in (None, head_builder(MarkovHead), head_builder(Gained if kind is Loud else Loud)):
        with pytest.raises(DSparkError, match=rf"markov_head \({kind.__name__}\).*build="):
            load_drafter(tmp_path / "mine", tiny, build)
    with pytest.raises(DSparkError, match="size mismatch"):
        load_drafter(tmp_path / "mine", tiny, head_builder(kind, rank=4))
    with pytest.raises(DSparkError, match=kind.__name__):
        export_model(model, tmp_path / "exported")


def test_the_librarys_heads_can_be_put_on_and_taken_off(tiny, tmp_path):
    patched = head_builder(RNNHead)(load_model(PARITY / "dflash", tiny))
    bare = load_model(PARITY / "dspark_markov", tiny)
    bare.markov_head = bare.confidence_head = None
    for name, model in {"patched": patched, "bare": bare}.items():
        save_model(model.bfloat16().float(), tmp_path / name)
        again = load_drafter(tmp_path / name, tiny)
        assert torch.equal(q_of(again, tiny), q_of(model.drafter(), tiny))


def test_muon_trains_the_backbone_whatever_a_heads_layers_are_called(tiny):
    model = head_builder(Gained)(load_model(PARITY / "dflash", tiny))
    expected = {id(w) for w in model.backbone.parameters() if w.ndim == 2}
    assert set(map(id, model.inner_matrices())) == expected


def test_an_extra_loss_is_trained_on(mini):
    start = load_drafter("dspark", mini).model
    response = Response(Prompt("Hi", "chat"), list(range(30, 50)))
    examples = [make_example(mini, response, start.config.feature_layers, 0.7)]

    def size_after(losses):
        model = deepcopy(start)
        train(model, examples, replace(SMALL_BUDGET, batch_size=1, anchors=2), 2, losses=losses)
        return model.markov_head.markov_w2.weight.norm()

    def shrinking(model, *rest):
        size = model.markov_head.markov_w2.weight.norm()
        return batch_losses(model, *rest) | {"size": 100 * size, "noted": torch.tensor(1.0)}

    assert size_after(shrinking) < 0.99 * size_after(None)
    with pytest.raises(DSparkError, match="Nothing to train on"):
        size_after(lambda *inputs: {"l1": batch_losses(*inputs)["l1"]})


def test_the_engine_runs_the_verifier_that_it_is_given(tiny, tiny_dspark):
    def run(extra):
        def accept_all(draft, target_probs, sampler):
            lengths = torch.tensor(draft.lengths)
            return lengths + extra, lengths * 0

        engine = Engine(tiny, tiny_dspark, "fixed", verifier=accept_all)
        return engine.generate([[1, 2]], 12, seed=0, stop_token_ids=[])[0]

    assert set(run(0).round_lengths) == {tiny_dspark.block_size + 1}
    with pytest.raises(DSparkError, match="verifier accepted"):
        run(1)


def test_returning_confidence_is_enough_to_be_scheduled_and_calibrated(mini):
    class Sure(Drafter):
        block_size = 2

        def draft(self, cache, sequences, sampler):
            draft = Draft.certain([s[-1:] * self.block_size for s in sequences.values()])
            return replace(draft, confidence_logits=torch.ones(draft.tokens.shape))

    assert isinstance(Engine(mini, Sure()).scheduler, EarlyExit)
    assert not isinstance(Engine(mini, NgramDrafter()).scheduler, EarlyExit)
    rounds = record_rounds(Sure(), shipped_prompts("test", 2), 24, target=mini)
    assert rounds.logits.unique().tolist() == [1]


def test_a_shortened_drafter_can_be_scheduled(mini):
    [completion] = Engine(mini, load_drafter("dspark", mini).shortened(3)).generate(["Hi"], 12)
    assert max(completion.verified_lengths) <= 3


def test_a_model_drafting_for_itself_is_always_right_as_rows_are_reused(tiny):
    drafter = load_drafter(PARITY / "target", tiny)
    prompts = [[1, 2, 3, 4, 5, 6], [7], [8, 9], [3, 3, 3]]
    run = Engine(tiny, drafter, max_batch=2).generate(prompts, 16, 1, seed=0, stop_token_ids=[])
    assert {length for c in run for length in c.round_lengths} == {drafter.block_size + 1}


def test_classic_drafting_is_exact(tiny, mini):
    drafter = ClassicDrafter(random_target(tiny.config, "cpu", "float32"), tiny, 2)
    assert audit(Engine(tiny, drafter, max_batch=200), [5, 9], 400, top_k=3, seed=0).passed
    plain, ours = (Engine(tiny, d).generate([[1, 2], [3]], 12, 0) for d in (None, drafter))
    assert [c.token_ids for c in ours] == [c.token_ids for c in plain]
    with pytest.raises(DSparkError, match="same vocabulary"):
        ClassicDrafter(mini, tiny)


@pytest.mark.parametrize("name", ["ngram", "dflash", "eagle3", "dspark-lookup", "qwen3-mini"])
def test_replay_counts_the_rounds_of_greedy_decoding(mini, name):
    drafter, prompts = load_drafter(name, mini), shipped_prompts("test", 1)
    run = Engine(mini, drafter, "fixed").generate([p.content for p in prompts], 24, 0)
    scores = Replay.record(mini, prompts, drafter.feature_layers, 24, 0).score(drafter)
    assert [rounds for *_, rounds in scores] == [len(c.rounds) for c in run]


def test_compare_pairs_the_drafters(mini):
    dspark = load_drafter("dspark", mini)
    drafters = {"dspark": dspark, "again": dspark, "short": dspark.shortened(1)}
    table = compare(mini, drafters, ["Hi", "Why?", "Add 2 and 3."], 24, seed=0)
    assert table.high[0] > table.low[0]
    assert table.loc[1, ["difference", "difference_low", "difference_high"]].tolist() == [0, 0, 0]
    assert table.difference_high[2] < 0 and table.accepted_length[2] < 2


def test_replay_follows_a_drafter_that_draws_row_by_row_and_refuses_one_with_its_own_dice(mini):
    class Uniform(Drafter):
        block_size = 3

        def draft(self, cache, sequences, sampler):
            probs = torch.full((len(sequences), 3, 4096), 1 / 4096)
            return Draft.sampled(self.choose(probs, sampler), probs)

        def choose(self, probs, sampler):
            return sampler.draw(probs)

    class RowByRow(Uniform):
        def choose(self, probs, sampler):
            return torch.tensor([[sampler.draw(q) for q in row] for row in probs])

    class OwnDice(Uniform):
        def choose(self, probs, sampler):
            return Sampler(seed=0).draw(probs)

    replay = Replay.record(mini, shipped_prompts("test", 1), (), 6, seed=0)
    assert np.array_equal(replay.pass_chances(RowByRow()), replay.pass_chances(Uniform()))
    with pytest.raises(DSparkError, match="sampler.draw"):
        replay.score(OwnDice())


def test_the_users_drafter_comes_before_the_shipped_one(mini, tmp_path, monkeypatch):
    shipped = drafter_folder("dspark", mini)
    assert shipped.is_relative_to(DATA)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DSPARK_DRAFTERS", str(tmp_path / "shared"))
    shutil.copytree(PARITY / "dspark_markov", tmp_path / "shared" / "dspark")  # another target's
    assert drafter_folder("dspark", mini) == shipped
    assert shutil.copytree(shipped, trained_folder("dspark", mini)) == drafter_folder(
        "dspark", mini
    )
    assert shutil.copytree(shipped, tmp_path / "dspark") == drafter_folder("dspark", mini)


@pytest.mark.parametrize("released", [False, True])
def test_a_target_with_another_rope_base_is_another_target(mini, tmp_path, released):
    drafter = shutil.copytree(drafter_folder("dspark", mini), tmp_path / "drafter")
    if released:
        config = json.loads((drafter / "config.json").read_text())
        del config["dspark_mini"]["target_identity"]
        (drafter / "config.json").write_text(json.dumps(config))
    load_drafter(drafter, mini)
    twin = shutil.copytree(DATA / "qwen3-mini", tmp_path / "twin")
    config = json.loads((twin / "config.json").read_text())
    config["rope_parameters"]["rope_theta"] *= 2
    (twin / "config.json").write_text(json.dumps(config))
    for name in (drafter, "dspark"):
        with pytest.raises(DSparkError, match="another target|no dspark drafter"):
            load_drafter(name, load_target(twin))


def test_pytorchs_default_precision_changes_nothing(mini):
    def outcomes():
        names, prompts = ("ngram", "dflash", "dspark-lookup"), shipped_prompts("test", 2)
        engines = [Engine(mini, load_drafter(name, mini), "fixed") for name in names]
        runs = [engine.generate(["a b a b a"], 12, seed=0)[0].rounds for engine in engines]
        logits = [[r.confidence_logits for r in rounds] for rounds in runs]
        fresh = blank_model(engines[1].drafter.model.config, mini).backbone.fc.weight[0].tolist()
        return runs, logits, fresh, fit_calibration(record_rounds(engines[2].drafter, prompts, 64))

    expected = outcomes()
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert outcomes() == expected
    finally:
        torch.set_default_dtype(torch.float32)
