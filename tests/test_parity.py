"""Our DFlash, DSpark and Eagle3 compute what DeepSeek's released code computes."""

from functools import partial

import pytest
import torch
from conftest import PARITY
from safetensors.torch import load_file

from dspark_mini import Engine, load_drafter
from dspark_mini.decode import speculative_decode
from dspark_mini.drafters.heads import teacher_forced_bias
from dspark_mini.sampling import Sampler
from dspark_mini.scheduling.static import StaticThreshold
from dspark_mini.training.anchors import Slots, at, label_slots
from dspark_mini.training.features import Example
from dspark_mini.training.forward import draft_logits, packed_hidden, target_probs
from dspark_mini.training.losses import draft_losses
from dspark_mini.training.recipe import named_recipe
from dspark_mini.training.unroll import unrolled_hidden
from dspark_mini.verify import verify

DSPARKS = ["dspark_markov", "dspark_rnn", "dspark_gated"]
every_folder = pytest.mark.parametrize("name", ["dflash", *DSPARKS])
close = partial(torch.testing.assert_close, atol=1e-4, rtol=1e-4)


def load(name, target):
    return load_drafter(PARITY / name, target), load_file(PARITY / name / "expected.safetensors")


@pytest.mark.parametrize("name", ["eagle3", "dflash", *DSPARKS])
def test_prompt_features_and_logits(name, tiny):
    drafter, expected = load(name, tiny)
    output = tiny.read(expected["prompt"].tolist(), feature_layers=drafter.feature_layers)
    close(output.features, expected["prompt_features"])
    close(tiny.logits(output.hidden), expected["prompt_logits"])


@every_folder
@pytest.mark.parametrize("round_name", ["round1", "round2"])
def test_inside_a_round(name, round_name, tiny):
    drafter, everything = load(name, tiny)
    expected = {k.split(".")[1]: v for k, v in everything.items() if k.startswith(round_name)}
    tokens, greedy = expected["tokens"].tolist(), Sampler(0)
    cache, draft_cache = tiny.new_cache(64), drafter.new_cache(64, rows=1)
    drafter.observe(draft_cache, tiny.read(tokens[:-1], cache, drafter.feature_layers))

    hidden, logits = drafter.propose(draft_cache, {0: tokens})
    close(hidden[0], expected["hidden"])
    close(logits[0], expected["base_logits"])
    draft = drafter.draft(draft_cache, {0: tokens}, greedy)
    assert draft.tokens[0].tolist() == expected["draft_tokens"].tolist()
    if head := drafter.model.markov_head:
        logits = logits + teacher_forced_bias(head, head.embed(expected["prev_tokens"]), hidden[0])
        close(draft.confidence_logits[0], expected["confidence_logits"])
    close(logits[0], expected["logits"])

    target_logits = tiny.logits(tiny.read([tokens[-1], *draft.tokens[0].tolist()], cache).hidden)
    close(target_logits, expected["target_logits"])
    assert int(verify(draft, greedy.probs(target_logits), greedy)[0]) == int(expected["accepted"])


def assert_same_decode(completion, expected, prefix):
    assert completion.token_ids == expected[f"{prefix}.tokens"].tolist()
    assert completion.round_lengths == expected[f"{prefix}.round_lengths"].tolist()
    assert completion.verified_lengths == expected[f"{prefix}.proposal_lengths"].tolist()


def assert_same_greedy(completion, loop, expected):
    assert_same_decode(completion, expected, "greedy")
    assert [r.guesses for r in completion.rounds] == expected["greedy.draft_tokens"].tolist()
    assert loop.token_ids == completion.token_ids  # the loop runs no round past the limit
    assert loop.rounds in (completion.rounds, completion.rounds[:-1])


@every_folder
def test_whole_decodes(name, tiny):
    drafter, expected = load(name, tiny)
    prompt, limit = expected["prompt"].tolist(), int(expected["greedy.max_new_tokens"])
    run = partial(
        Engine(tiny, drafter, "fixed", overrun=True).generate, [prompt], limit, temperature=0
    )

    assert_same_greedy(
        run()[0], speculative_decode(tiny, drafter, prompt, Sampler(0), limit), expected
    )
    assert_same_decode(run(stop_token_ids=[int(expected["stop.token"])])[0], expected, "stop")


def test_eagle_decodes(tiny):
    drafter, expected = load("eagle3", tiny)
    prompt, stop = expected["prompt"].tolist(), int(expected["stop.token"])
    run = partial(
        Engine(tiny, drafter, "fixed", overrun=True).generate, [prompt], 40, temperature=0
    )
    assert_same_greedy(
        run()[0], speculative_decode(tiny, drafter, prompt, Sampler(0), 40), expected
    )
    assert_same_decode(run(stop_token_ids=[stop])[0], expected, "stop")


@pytest.mark.parametrize("round_name", ["round1", "round2"])
def test_inside_an_eagle_round(round_name, tiny):
    drafter, expected = load("eagle3", tiny)
    tokens, cache = expected[f"{round_name}.tokens"].tolist(), drafter.new_cache(64, rows=1)
    drafter.observe(cache, tiny.read(tokens[:-1], feature_layers=drafter.feature_layers))
    states, logits, greedy = [], [], Sampler(0)
    drafter.frozen.register_forward_hook(lambda _, inputs, output: states.append(output))
    greedy.probs = lambda row: logits.append(row) or Sampler(0).probs(row)
    draft = drafter.draft(cache, {0: tokens}, greedy)
    assert draft.tokens[0].tolist() == expected[f"{round_name}.draft_tokens"].tolist()
    close(torch.cat(states), expected[f"{round_name}.hidden"])
    close(torch.cat(logits), expected[f"{round_name}.logits"])


def test_training_time_test(tiny):
    """DeepSpec starts a chain at every row, so every position from 1 on is an anchor here."""
    drafter, everything = load("eagle3", tiny)
    expected = {k.removeprefix("train."): v for k, v in everything.items()}
    model, tokens = drafter.model, expected["input_ids"]
    batch = Example(tokens, None, expected["features"], expected["final_hidden"], None)
    positions = (torch.arange(1, 19)[:, None] + torch.arange(5)).expand(2, -1, -1)
    counted = expected["supervised"].bool().permute(1, 2, 0)
    slots = Slots(positions, at(tokens, positions), at(tokens, positions + 1), counted)

    logits = unrolled_hidden(model, batch, slots) @ tiny.head.T
    close(logits[counted], expected["logits"].permute(1, 2, 0, 3)[counted])
    probs, passes = target_probs(model, batch, slots, temperature=1), []
    for only in torch.eye(5):
        mean = draft_losses(logits, probs, slots.labels, None, counted * only)["soft_ce"]
        passes.append(mean * (counted * only).sum() / tokens.numel())
    close(torch.stack(passes), expected["step_losses"])
    loss = torch.stack(passes) @ 0.8 ** torch.arange(5.0)
    close(loss, expected["loss"].squeeze())
    loss.backward()
    close(model.backbone.fc.weight.grad, expected["grad_fc"])


@pytest.mark.parametrize("name", DSPARKS)
def test_static_threshold(name, tiny):
    drafter, expected = load(name, tiny)
    engine = Engine(
        tiny, drafter, StaticThreshold(float(expected["threshold.value"])), overrun=True
    )
    [completion] = engine.generate([expected["prompt"].tolist()], 40, temperature=0)
    assert_same_decode(completion, expected, "threshold")


@every_folder
def test_training_step(name, tiny):
    drafter, everything = load(name, tiny)
    expected = {k.removeprefix("train."): v for k, v in everything.items()}
    model, tokens, mask = drafter.model, expected["input_ids"], expected["loss_mask"].bool()
    batch = Example(tokens, mask, expected["features"], expected["final_hidden"], None)
    slots = label_slots(tokens, mask, expected["anchors"], expected["anchor_valid"].bool(), 5)
    counted = expected["supervised"].bool()
    assert torch.equal(slots.weights > 0, counted)
    assert torch.equal(slots.labels[counted], expected["labels"][counted])

    hidden = packed_hidden(model, batch.features, slots)
    logits, confidence_logits = draft_logits(model, hidden, slots)
    probs = target_probs(model, batch, slots, temperature=1)
    close(hidden[counted], expected["hidden"][counted])
    close(logits[counted], expected["logits"][counted])
    close(probs[counted], expected["target_logits"][counted].softmax(-1))

    terms = draft_losses(logits, probs, slots.labels, confidence_logits, slots.weights)
    close(terms["ce"], expected["loss_ce"].squeeze())
    if name in DSPARKS:
        close(confidence_logits[counted], expected["confidence_logits"][counted])
        close(terms["l1"], expected["loss_l1"].squeeze())
        close(terms["confidence"], expected["loss_conf"].squeeze())
    weights = named_recipe("paper", name.split("_")[0]).loss_weights_at(0, 1)
    loss = sum(weights.get(term, 0) * value for term, value in terms.items())
    close(loss, expected["loss"].squeeze())
    loss.backward()
    close(model.backbone.fc.weight.grad, expected["grad_fc"])
