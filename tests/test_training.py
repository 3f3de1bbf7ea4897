import json
import math
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from dspark_mini import DSparkError, Engine, load_drafter, load_target
from dspark_mini.drafters.checkpoint import (
    blank_model,
    load_model,
    training_record,
    training_stages,
)
from dspark_mini.drafters.heads import MarkovHead
from dspark_mini.drafters.loading import as_drafter, drafter_folder
from dspark_mini.model.config import ModelConfig
from dspark_mini.model.layer import keys_and_values, rotation_at
from dspark_mini.model.synthetic import random_target
from dspark_mini.prompts import Prompt, shipped_prompts
from dspark_mini.storage import DATA
from dspark_mini.training import features, muon, optimizer, responses
from dspark_mini.training.anchors import label_slots, sample_anchors
from dspark_mini.training.features import (
    FeatureCache,
    cache_bytes,
    collate,
    make_example,
    make_examples,
)
from dspark_mini.training.forward import packed_hidden, target_probs
from dspark_mini.training.loop import batch_losses, draw_slots, eagle_losses, quick_losses, train
from dspark_mini.training.muon import Muon, orthogonalise
from dspark_mini.training.optimizer import batch_indices, seeded
from dspark_mini.training.pipeline import train_drafter
from dspark_mini.training.pretrain import _TEMPLATE, conversation, pretrain_mini
from dspark_mini.training.prompt_writer import write_prompts
from dspark_mini.training.recipe import PAPER, SMALL_BUDGET, Recipe
from dspark_mini.training.responses import Response, respond
from dspark_mini.training.start import draft_config, frequent_tokens, new_model
from tools.pretend_gpu import PretendGPU

QUICK = replace(SMALL_BUDGET, layers=1, batch_size=4, anchors=6, draft_vocabulary=300, rank=16)
YES = torch.tensor([[True]])


@pytest.fixture(scope="module")
def data(mini):
    written = respond(mini, shipped_prompts("train", 4), 40)
    config = draft_config("dspark", mini, QUICK)
    examples = [make_example(mini, r, config.feature_layers, QUICK.temperature) for r in written]
    vocabulary = frequent_tokens(written, QUICK.draft_vocabulary, mini.config.vocab_size)
    return SimpleNamespace(
        responses=written, config=config, examples=examples, vocabulary=vocabulary
    )


def test_labels_previous_tokens_and_weights():
    tokens = torch.arange(10, 16)[None]
    slots = label_slots(tokens, tokens > 0, torch.tensor([[1]]), YES, 3)
    assert slots.labels.flatten().tolist() == [12, 13, 14]
    assert slots.previous.flatten().tolist() == [11, 12, 13]
    assert slots.weights.flatten().tolist() == pytest.approx([1, 0.779, 0.607], abs=1e-3)


@pytest.mark.parametrize("length", [40, 50])
def test_the_loss_mask_is_read_at_the_label(length):
    tokens = torch.arange(length)[None]
    slots = label_slots(tokens, (tokens >= 8) & (tokens <= 39), torch.tensor([[37]]), YES, 4)
    assert (slots.weights > 0).flatten().tolist() == [1, 1, 0, 0]


def test_anchors_are_distinct_and_inside_the_response():
    mask = torch.tensor([[0, 0, 1, 1, 1, 0, 1, 1], [0, 1, 1, 0, 0, 0, 0, 0]]).bool()
    anchors, valid = sample_anchors(mask, 5, seeded(0))
    assert [sorted(a[v].tolist()) for a, v in zip(anchors, valid, strict=True)] == [[2, 3, 6], [1]]


def test_the_mask_covers_exactly_the_generated_ids(data):
    for response, example in zip(data.responses, data.examples, strict=True):
        assert example.tokens[example.loss_mask].tolist() == response.token_ids


def test_a_block_sees_neither_its_anchors_features_nor_other_blocks(mini, data):
    model, batch = load_drafter("dspark", mini).model, collate(data.examples[:1])

    def first_block(features, other_anchor):
        anchors = torch.tensor([[20, other_anchor]])
        slots = label_slots(batch.tokens, batch.loss_mask, anchors, anchors > 0, 7)
        return packed_hidden(model, features, slots)[0, 0]

    def changed_from(position):
        return batch.features + (torch.arange(batch.tokens.shape[1]) >= position)[:, None]

    original = first_block(batch.features, 18)
    assert torch.equal(original, first_block(changed_from(20), 23))
    assert not torch.equal(original, first_block(changed_from(19), 18))


def test_dummy_blocks_give_finite_gradients(mini, data):
    short = replace(data.responses[0], token_ids=data.responses[0].token_ids[:3])
    batch = collate([make_example(mini, short, data.config.feature_layers, 0.7), data.examples[1]])
    model = new_model(data.config, mini, PAPER, data.examples, data.vocabulary)
    slots = draw_slots(batch, 8, 7, seeded(0))
    assert (slots.weights[0].sum(-1) == 0).sum() == 6
    sum(batch_losses(model, batch, slots, 0.7).values()).backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


def test_a_draft_vocabulary_keeps_the_targets_full_normalisation(mini, data):
    model = new_model(data.config, mini, QUICK, data.examples, data.vocabulary)
    batch = collate(data.examples[:1])
    slots = draw_slots(batch, 5, 1, seeded(0))
    full = (mini.logits(batch.hidden[0, slots.positions[0]]) / 0.7).softmax(-1)
    probs = target_probs(model, batch, slots, 0.7)[0]
    torch.testing.assert_close(probs, full[..., data.vocabulary], atol=1e-4, rtol=1e-3)
    assert probs.sum(-1).min() < 0.999


@pytest.mark.parametrize("recipe", [QUICK, replace(PAPER, batch_size=4, temperature=0.7)])
def test_training_lowers_every_loss(mini, data, recipe):
    model = new_model(data.config, mini, recipe, data.examples, data.vocabulary)
    history = train(model, data.examples, replace(recipe, anchors=6), 30)
    assert all(history[-1][term] < history[0][term] for term in ("ce", "soft_ce", "l1"))


def test_muon_agrees_with_pytorchs():
    torch.manual_seed(0)
    start, gradients, moves = torch.randn(48, 16), torch.randn(3, 48, 16), []
    ours = partial(Muon, dtype=torch.float32)
    for kind in (ours, partial(torch.optim.Muon, adjust_lr_fn="match_rms_adamw")):
        stepper = kind([weight := start.clone()], weight_decay=0.1)
        stepper.param_groups[0]["lr"] = 0.1
        for weight.grad in gradients:
            stepper.step()
        moves.append(weight - start)
    assert (moves[0] - moves[1]).norm() < 0.3 * moves[1].norm()  # each is a rough orthogonaliser
    assert torch.cosine_similarity(moves[0].flatten(), moves[1].flatten(), 0) > 0.97


@pytest.mark.parametrize("tall", [False, True])
def test_muon_steps_each_strip_as_a_matrix_of_its_own(tall):
    gradient = torch.randn(48, 12, generator=seeded(0))

    def moved(part, strips):
        weight = torch.zeros_like(part if tall else part.T)
        weight.grad, stepper = part if tall else part.T, Muon([weight], 0, torch.float32, strips)
        stepper.param_groups[0]["lr"] = 1
        stepper.step()
        return weight if tall else weight.T

    apart = torch.cat([moved(part, 1) for part in gradient.chunk(3, 1)], 1)
    torch.testing.assert_close(moved(gradient, 3), apart)
    assert not torch.allclose(moved(gradient, 1), apart, atol=0.01)


@pytest.mark.parametrize("kind", ["dspark", "eagle3"])
def test_skipping_the_queries_leaves_the_keys_and_values(mini, kind):
    layer = load_drafter(kind, mini).model.backbone.layers[0]
    rows = torch.randn(2, 5, layer.qkv_proj.in_features, generator=seeded(0))
    rotation = rotation_at(torch.arange(5), mini.config, torch.float32)
    expected = layer.project(rows, rotation)[1:]
    torch.testing.assert_close(keys_and_values(layer, rows, rotation), expected)


def test_runs_side_by_side_share_the_features(mini, data, tmp_path, monkeypatch):
    made, both_began = [], threading.Barrier(2, timeout=30)

    def make(target, shard, *settings):
        made.append(shard)
        if len(made) <= 2:  # each run is in a file of its own
            both_began.wait()
        return data.examples[: len(shard)]

    monkeypatch.setattr(features, "SHARD", 2)
    monkeypatch.setattr(features, "make_examples", make)
    with ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(FeatureCache, mini, data.responses, [0], 0.7, tmp_path) for _ in "ab"]
        assert all(path.exists() for run in runs for path in run.result().paths)
    assert len(made) == len(data.responses) // 2


@pytest.mark.parametrize("tall", [False, True])
@pytest.mark.parametrize("size", [1e-6, 1e4])
def test_orthogonalising_is_more_exact_in_float16_than_in_bfloat16(tall, size):
    left, _, right = torch.linalg.svd(torch.randn(64, 192, generator=seeded(0)), False)
    matrix = size * left * torch.logspace(0, -2, 64) @ right
    matrix = matrix.T if tall else matrix
    exact, half, brain = (
        orthogonalise(matrix, dtype).float()
        for dtype in (torch.float32, torch.float16, torch.bfloat16)
    )
    values = torch.linalg.svdvals(exact)
    assert values.min() > 0.72 and values.max() < 1.28
    assert (half - exact).norm() < min(0.02 * exact.norm(), (brain - exact).norm())


@pytest.mark.parametrize("shape", [(64, 512), (512, 64), (64, 64)])
@pytest.mark.parametrize("rank", [1, 8, 64])
def test_the_shortcut_in_float32_gives_what_the_steps_give(shape, rank):
    left = torch.randn(shape[0], rank, generator=seeded(0)) * torch.logspace(0, -4, rank)
    matrix = left @ torch.randn(rank, shape[1], generator=seeded(1))
    exact = orthogonalise(matrix.double(), torch.float64)
    assert (orthogonalise(matrix, torch.float32) - exact).norm() < 0.005 * exact.norm()


def test_muon_multiplies_in_float16_on_a_gpu_only(monkeypatch):
    used = []
    monkeypatch.setattr(muon, "orthogonalise", lambda m, dtype: used.append(dtype) or m)
    with PretendGPU():
        for device in ("cuda", "cpu"):
            weight = torch.ones(2, 2).to(device)
            weight.grad = torch.ones(2, 2).to(device)
            Muon([weight], 0, torch.float16).step()
    assert used == [torch.float16, torch.float32]


@pytest.mark.parametrize("kind", ["dspark", "eagle3"])
@pytest.mark.parametrize("restricted", [True, False])
def test_the_quick_losses_are_the_plain_ones(mini, data, kind, restricted):
    model = load_drafter(kind, mini).model  # trained, so that no gradient is trivially zero
    if restricted:
        weights = {k: w for k, w in model.state_dict().items() if k.startswith("backbone")}
        model = blank_model(model.config, mini, data.vocabulary)
        model.load_state_dict(weights, strict=False)
    batch = collate(make_examples(mini, data.responses[:3], model.config.feature_layers, 0.7))
    slots = draw_slots(batch, 6, 7, seeded(0))
    plain = batch_losses if kind == "dspark" else eagle_losses
    factors = {"ce": 0.3, "soft_ce": 0.5, "warm_ce": 2, "l1": 0.9, "confidence": 0.7}
    expected = plain(model, batch, slots, 0.7)
    expected["loss"] = sum(factors[name] * term for name, term in expected.items())
    found = quick_losses(model, batch, slots, 0.7, factors)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    slopes = [
        torch.autograd.grad(t["loss"] / 4, list(model.parameters())) for t in (found, expected)
    ]
    assert all((a - b).norm() <= 2e-3 * b.norm() for a, b in zip(*slopes, strict=True))


def test_losses_without_the_warm_term_train_on_the_soft_one(mini, data):
    def only_soft(*inputs):
        return {"soft_ce": batch_losses(*inputs)["soft_ce"]}

    model = new_model(data.config, mini, QUICK, data.examples, data.vocabulary)
    [report] = train(model, data.examples, QUICK, 1, losses=only_soft)
    assert report["loss"] == pytest.approx(report["soft_ce"])


def test_the_informed_start_is_mild_under_a_tied_output_matrix(mini, data):
    wide = ModelConfig("qwen3", 4200, 512, 8, 4, 2, 1, 16, 2048, tie_word_embeddings=True)
    target = random_target(wide, "cpu", "float32", mini.tokenizer)
    config = draft_config("dflash", target, QUICK, block_size=1)
    examples = make_examples(target, data.responses[:4], config.feature_layers, 0.7)
    [report] = train(new_model(config, target, QUICK, examples), examples, QUICK, 1)
    assert report["ce"] < math.log(4200) + 1


@pytest.mark.parametrize("folder, most", [("MyDrive", 3), ("disk", 120)])
def test_few_checkpoints_are_replaced_on_drive(tmp_path, monkeypatch, folder, most):
    model, saves = torch.nn.Linear(4, 4), []
    hour = optimizer.Optimizer(model, QUICK, 120, torch.float32, [])
    monkeypatch.setattr(time, "monotonic", lambda: 30.0 * len(hour.history))
    monkeypatch.setattr(optimizer, "write_tensors", lambda *args: saves.append(time.monotonic()))
    hour.keep_in(tmp_path / folder / "run.safetensors")
    for _ in hour.run(progress=False):
        hour.backward(model(torch.ones(4)).sum())
        hour.step({"loss": 0})
    assert len(saves) == most and saves[0] <= 300


def test_released_recipes_still_read():
    folders = [*DATA.glob("drafters/*/*"), *Path(__file__).parent.glob("released/*/drafters/*/*/")]
    records = [stage for folder in folders for stage in training_stages(folder)]
    assert all(Recipe(**record["recipe"]).steps_for(16) for record in records if "recipe" in record)


@pytest.mark.parametrize("kind", ["dspark", "eagle3"])
def test_float16_training_survives_activations_of_ten_thousand(data, kind):
    half, recipe = load_target("qwen3-mini", "cpu", "float16"), replace(QUICK, batch_size=2)
    examples = [make_example(half, r, data.config.feature_layers, 0.7) for r in data.responses[:2]]
    for example in examples:
        example.features[0, ::7] = 1e4
    model = new_model(draft_config(kind, half, recipe), half, recipe, examples, data.vocabulary)
    history = train(model, examples, replace(recipe, short_share=0), 12)
    assert history[-1]["soft_ce"] < history[0]["soft_ce"]
    assert all(weight.isfinite().all() for weight in model.parameters())
    engine = Engine(half, as_drafter(model), "fixed")
    assert len(engine.generate(["Hi"], 6, seed=0, stop_token_ids=[])[0].token_ids) == 6


def test_a_drafter_can_be_trained_further(mini, tmp_path):
    start, prompts = drafter_folder("dspark", mini), shipped_prompts("train", 2)
    config, recipe = draft_config("dflash", mini, QUICK), replace(QUICK, learning_rate=1e-4)
    train_drafter(mini, config, prompts, recipe, tmp_path / "more", 1, 16, start_from=start)
    before, after = (load_model(folder, mini) for folder in (start, tmp_path / "more"))
    assert after.config == before.config
    assert 0 < (after.backbone.fc.weight - before.backbone.fc.weight).abs().max() < 0.01
    first, second = training_stages(tmp_path / "more")
    assert first == training_record(start) and second["steps"] == 1
    shape = [(r["layers"], r["rank"]) for r in (first["recipe"], second["recipe"])]
    assert shape[0] == shape[1] != (QUICK.layers, QUICK.rank)


def test_each_epoch_visits_every_example_once():
    visits = [i for step in range(7) for i in batch_indices(7, 3, step, seed=0)]
    assert [sorted(visits[i : i + 7]) for i in (0, 7, 14)] == [list(range(7))] * 3
    assert visits[:7] != visits[7:14]


def interrupt(monkeypatch, owner, name, after):
    """Make ``owner.name`` raise KeyboardInterrupt on one call, and count all its calls."""
    original, calls = getattr(owner, name), []

    def wrapper(*args, **options):
        calls.append(1)
        if len(calls) == after + 1:
            raise KeyboardInterrupt
        return original(*args, **options)

    monkeypatch.setattr(owner, name, wrapper)
    return calls


def test_a_run_killed_at_every_stage_ends_with_the_same_weights(mini, tmp_path, monkeypatch):
    monkeypatch.setattr(responses, "BATCH", 4)
    monkeypatch.setattr(features, "SHARD", 4)
    monkeypatch.setattr(optimizer, "SAVE_SECONDS", 0)
    config, prompts = draft_config("dspark", mini, QUICK), shipped_prompts("train", 4)

    def run(name):
        monkeypatch.setenv("DSPARK_HOME", str(tmp_path / f"{name}-home"))
        history = train_drafter(mini, config, prompts, QUICK, tmp_path / name, 10, 16)
        return [report["loss"] for report in history]

    unbroken = run("unbroken")
    generating = interrupt(monkeypatch, responses, "respond", after=2)
    caching = interrupt(monkeypatch, features, "make_examples", after=2)
    stepping = interrupt(monkeypatch, optimizer.Optimizer, "step", after=6)
    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            run("broken")
        assert not (tmp_path / "broken").exists()

    assert run("broken") == unbroken
    assert [len(generating), len(caching), len(stepping)] == [3 + 1, 3 + 1, 10 + 1]
    saved = [
        (tmp_path / name / "model.safetensors").read_bytes() for name in ("broken", "unbroken")
    ]
    assert saved[0] == saved[1]


def test_held_out_prompts_are_never_trained_on(mini, tmp_path):
    config = draft_config("dflash", mini, QUICK)
    with pytest.raises(DSparkError, match="held-out"):
        train_drafter(mini, config, shipped_prompts("test", 2), QUICK, tmp_path / "out")


def test_the_cache_is_announced_and_checked_before_writing(
    mini, data, tmp_path, monkeypatch, capsys
):
    assert round(cache_bytes(10**6, 6, 1024) / 1e9, 1) == 12.3
    cache = FeatureCache(mini, data.responses, data.config.feature_layers, 0.7, tmp_path, True)
    assert "GB of features" in capsys.readouterr().err
    torch.testing.assert_close(vars(cache[5]), vars(data.examples[5]), atol=0.02, rtol=0.01)
    tokens, width = sum(len(e.tokens) for e in data.examples), mini.config.hidden_size
    expected = tokens * width * (2 * len(data.config.feature_layers) + mini.dtype.itemsize)
    assert sum(path.stat().st_size for path in cache.paths) == pytest.approx(expected, rel=0.02)

    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(DSparkError, match="GB free"):
        FeatureCache(mini, data.responses, [0], 0.7, tmp_path / "full")
    assert not (tmp_path / "full").exists()


def test_a_response_file_belongs_to_one_target(mini, tmp_path):
    path, written = tmp_path / "r.jsonl.gz", [Response(Prompt("Hi", "chat"), [1, 2])]
    responses.write_responses(path, mini, written)
    assert responses.read_responses(path, mini.fingerprint) == written
    assert responses.read_responses(path, "another") == []


def test_a_model_writes_prompts(mini):
    prompts = write_prompts(mini, seed=1)
    assert len({p.text for p in prompts}) > 50 and not any("<|im" in p.text for p in prompts)


def test_pretraining_makes_a_target_that_loads(tmp_path):
    texts = [conversation(f"Count to {i}.", "one two three", True) for i in range(20)]
    loss = pretrain_mini(texts, texts[:2], 12, tmp_path / "mini")
    target = load_target(tmp_path / "mini")
    prompt = target.encode("Count to 0.")
    assert loss < 5 and target.tokenizer.encode(texts[0])[: len(prompt)] == prompt


def test_the_default_dtype_does_not_reach_the_feature_cache(mini):
    [response] = respond(mini, shipped_prompts("train")[:1], 8)
    usual = make_example(mini, response, [0], 0.7)
    torch.set_default_dtype(torch.bfloat16)
    try:
        example = make_example(mini, response, [0], 0.7)
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(vars(example), vars(usual))


TALK = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Name a fruit."}]
FEW = [Prompt("Name a fruit.", "chat"), Prompt.of(TALK, "chat"), Prompt("Count to ten.", "math")]


def losses_of(target, folder, **options):
    config = draft_config("dspark", target, QUICK)
    return [
        step["loss"] for step in train_drafter(target, config, FEW, QUICK, folder, 3, 8, **options)
    ]


@pytest.mark.parametrize("change", ["template", "rope", "stops"])
def test_a_changed_target_gets_nothing_from_the_caches(tmp_path, monkeypatch, change):
    folder = shutil.copytree(DATA / "qwen3-mini", tmp_path / "target")
    monkeypatch.setattr(responses, "corpus_path", lambda target: tmp_path / "corpus.jsonl.xz")
    target = load_target(folder, "cpu", "float32")
    before = losses_of(target, tmp_path / "before")
    responses.write_responses(tmp_path / "corpus.jsonl.xz", target, [Response(FEW[1], [1, 2])])
    assert responses.shipped_responses(target) == [Response(FEW[1], [1, 2])]

    stop = responses.gather_responses(target, FEW, 8)[0].token_ids[4]
    file, changes = {
        "template": ("tokenizer_config.json", {"chat_template": "Hi" + _TEMPLATE}),
        "rope": ("config.json", {"rope_parameters": {"rope_type": "default", "rope_theta": 50}}),
        "stops": ("config.json", {"eos_token_id": stop}),
    }[change]
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))
    target = load_target(folder, "cpu", "float32")
    after = losses_of(target, tmp_path / "after")
    monkeypatch.setenv("DSPARK_HOME", str(tmp_path / "empty"))
    assert before != after == losses_of(target, tmp_path / "afresh")
    assert responses.shipped_responses(target) == []


@pytest.mark.download
def test_the_shipped_corpus_is_read():
    assert len(responses.shipped_responses(load_target("smollm2-135m", "cpu"))) > 17_000


def test_a_conversation_is_trained_on_whole(mini, tmp_path):
    written = responses.gather_responses(mini, FEW, 8)
    assert responses.gather_responses(mini, FEW, 8) == written  # from the file this time
    for response, has_system in zip(written, [False, True, False], strict=True):
        [example] = FeatureCache(mini, [replace(response, token_ids=[5, 6])], [0], 0.7, tmp_path)
        assert ("Be brief." in mini.tokenizer.decode(example.tokens.tolist())) == has_system


def test_responses_that_only_stop_are_refused(mini, tmp_path, monkeypatch):
    monkeypatch.setattr(mini, "stop_token_ids", range(mini.config.vocab_size))
    with pytest.raises(DSparkError, match="nothing to learn"):
        losses_of(mini, tmp_path / "out")
    assert not (tmp_path / "out").exists()


class OwnHead(MarkovHead):
    pass


def with_own_head(model):
    model.markov_head.__class__ = OwnHead
    return model


def test_own_parts_are_trained_saved_and_trained_further(mini, tmp_path):
    losses_of(mini, tmp_path / "stock")
    for name, start in [("new", None), ("added", tmp_path / "stock"), ("more", tmp_path / "new")]:
        losses_of(mini, tmp_path / name, build=with_own_head, start_from=start)
        assert type(load_model(tmp_path / name, mini, with_own_head).markov_head) is OwnHead


def test_own_code_never_resumes_the_run_of_other_code(mini, tmp_path, monkeypatch):
    def scaled(factor):
        return lambda *args: {name: factor * term for name, term in batch_losses(*args).items()}

    monkeypatch.setattr(optimizer, "SAVE_SECONDS", 0)
    expected = losses_of(mini, tmp_path / "unbroken", losses=scaled(3))
    for other in (None, scaled(2)):
        interrupt(monkeypatch, optimizer.Optimizer, "step", after=2)
        with pytest.raises(KeyboardInterrupt):
            losses_of(mini, tmp_path / "out", losses=other)
    assert losses_of(mini, tmp_path / "out", losses=scaled(3)) == expected
    assert expected[0] == pytest.approx(3 * losses_of(mini, tmp_path / "stock")[0])


@pytest.mark.parametrize("spoilt", ["weight", "bias"])
def test_one_overflow_makes_both_optimisers_wait(spoilt):
    model = torch.nn.Linear(4, 4)
    start, both = (
        deepcopy(model.state_dict()),
        optimizer.Optimizer(model, QUICK, 9, torch.float16, [model.weight]),
    )
    scale = both.scaler.get_scale()
    both.backward(model(torch.ones(4)).sum())
    getattr(model, spoilt).grad.view(-1)[0] = torch.nan
    both.step({})
    torch.testing.assert_close(model.state_dict(), start, atol=0, rtol=0)
    assert both.scaler.get_scale() == scale / 2
    both.backward(model(torch.ones(4)).sum())
    both.step({})
    assert all((weight - start[name]).abs().min() > 0 for name, weight in model.named_parameters())
