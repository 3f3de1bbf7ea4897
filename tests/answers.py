"""For each assignment: a right answer unlike the library's, a constant, and plausible mistakes.

The right answers use loops, lists and arrays, and draw their random numbers in their own way. A
mistake is an edit of the right answer's source.
"""

import inspect
import sys
from functools import partial

import numpy as np
import torch
from torch import nn

from dspark_mini.calibration import GRID, calibration_error
from dspark_mini.coursework import TASKS
from dspark_mini.decode import begin, finish
from dspark_mini.drafters import backbone
from dspark_mini.model.layer import rotation_at
from dspark_mini.scheduling import asynchronous
from dspark_mini.scheduling.costs import steps_per_second
from dspark_mini.training.losses import weighted_mean


def accept_prefix(p, q, u):
    passed = (u < p / q).tolist()
    return [[*row, False].index(False) for row in passed]


def residual(p, q, support):
    p, full = p.numpy(), np.zeros(p.shape)
    np.put_along_axis(full, support.numpy(), q.numpy(), -1)
    owed = np.maximum(p - full, 0)
    return [row if row.sum() > 1e-8 else spare for row, spare in zip(owed, p, strict=True)]


def verify(draft, target_probs, sampler):
    rng = np.random.default_rng(int(sampler.uniform(()) * 2**31))
    counts, weights, first, all_p = [], [], 0, target_probs.numpy()
    probs, support, tokens = draft.probs.numpy(), draft.support.numpy(), draft.tokens.numpy()
    for b, length in enumerate(draft.lengths):
        n, shared = 0, rng.random()  # noqa: F841
        while n < length:
            p, x = all_p[first + n], tokens[b, n]
            q = np.bincount(support[b, n], probs[b, n], len(p))
            if rng.random() * q[x] >= p[x]:
                weights.append(np.maximum(p - q, 0))
                break
            n += 1
        else:
            weights.append(all_p[first + length])
        counts.append(n)
        first += length + 1
    return counts, torch.multinomial(torch.tensor(np.array(weights)), 1)[:, 0].numpy()


def speculative_decode(target, drafter, prompt, sampler, max_new_tokens=128):
    done, layers = begin(target, prompt, max_new_tokens), drafter.feature_layers
    room = len(done.prompt_ids) + max_new_tokens + drafter.block_size + 5
    cache, memory = target.new_cache(room), drafter.new_cache(room, rows=1)
    output = target.read(done.prompt_ids, cache, layers)
    drafter.observe(memory, output)
    done.commit([], 0, sampler.draw(sampler.probs(target.logits(output.hidden[-1]))).item())
    while done.finish_reason is None:
        cache.rollback(len(done.sequence) - 1)
        draft = drafter.draft(memory, {0: done.sequence}, sampler)
        guesses = draft.tokens[0].tolist()[: draft.lengths[0]]
        checked = target.read(done.sequence[-1:] + guesses, cache, layers)
        drafter.observe(memory, checked)
        counts, tokens = verify(draft, sampler.probs(target.logits(checked.hidden)), sampler)
        done.commit(guesses, int(counts[0]), int(tokens[0]))
    return finish(target, done)


class Backbone(backbone.Backbone):
    def inject(self, features, positions):
        context, found = self.hidden_norm(self.fc(features)), []
        for layer in self.layers:
            turn = rotation_at(positions, self.stack, features.dtype)
            queries, keys, values = layer.project(context, turn)
            found.append([keys.tolist(), values.float().numpy()])
        return tuple(found)


def packing_mask(anchors, length, block_size):
    size = anchors.shape[1] * block_size
    mask = np.zeros((len(anchors), size, length + size))
    for (b, a), anchor in np.ndenumerate(anchors.numpy()):
        rows = mask[b, a * block_size : (a + 1) * block_size]
        rows[:, :anchor] = 1
        rows[:, length + a * block_size : length + (a + 1) * block_size] = 1
    return mask


def draft_losses(logits, p, labels, z, weights):
    log_q = logits - logits.logsumexp(-1, keepdim=True)
    one_hot = labels[..., None] == torch.arange(p.shape[-1])
    l1 = 2 - 2 * torch.minimum(p, log_q.exp()).sum(-1)
    terms = {"l1": l1, "ce": -(one_hot * log_q).sum(-1), "soft_ce": -(p * log_q).sum(-1)}
    if z is not None:
        terms["confidence"] = nn.functional.softplus(z) - z * (1 - l1.detach() / 2)
    return {name: weighted_mean(term, weights) for name, term in terms.items()}


class MarkovHead(nn.Module):
    def __init__(self, inputs, outputs, rank, width):
        super().__init__()
        self.markov_w2 = nn.Linear(rank, outputs, bias=False)
        self.markov_w1 = nn.Embedding(inputs, rank)
        self.markov_w2.weight.data *= 0

    def embed(self, previous):
        return self.markov_w1.weight[previous]

    def step(self, code, hidden, state):
        return self.markov_w2.forward(code), None


def sample_in_order(head, base_logits, hidden, anchor, sampler):
    choices, probs = np.zeros(hidden.shape[:2], dtype=int), np.zeros(base_logits.shape)
    previous, state = anchor, None
    for k in range(hidden.shape[1]):
        bias, state = head.step(head.embed(previous), hidden[:, k], state)
        q = sampler.probs(base_logits[:, k] + bias)
        drawn = (q / -sampler.uniform(q.shape).log()).argmax(-1)
        choices[:, k], probs[:, k], previous = drawn.numpy(), q.numpy(), drawn
    return choices.tolist(), probs


def fit_temperatures(logits, labels):
    def error(found, last):
        k = len(found)
        survival = (logits[:, : k + 1] / torch.tensor([*found, last])).sigmoid().prod(1)
        return calibration_error(survival, labels[:, k])

    found = []
    for _ in range(logits.shape[1]):
        found.append(min(reversed(GRID.tolist()), key=partial(error, found)))
    return torch.tensor(found)


def rank(ids, confidence):
    survival = np.cumprod(confidence, axis=1)
    order = sorted((-a, k, ids[row], row) for (row, k), a in np.ndenumerate(survival))
    return [-entry[0] for entry in order], torch.tensor([entry[3] for entry in order])


def throughput(survival, requests, costs):
    rates = steps_per_second(costs, requests, len(survival) // requests)
    return [(requests + sum(survival[:n])) * rate for n, rate in enumerate(rates)]


class PrefixScheduler:
    def __init__(self, costs):
        self.costs = costs

    def choose(self, ids, confidence):
        survival, rows = rank(ids, confidence)
        theta, lengths = throughput(survival, len(ids), self.costs), torch.zeros(len(ids))
        for n, row in enumerate(rows):
            if theta[n + 1] <= theta[n]:
                break
            lengths[row] += 1
        return lengths


def best_budget(confidence, costs):
    survival, _ = rank(range(len(confidence)), confidence)
    theta = list(throughput(survival, len(confidence), costs))
    return torch.tensor(theta.index(max(theta)))


class AsyncScheduler(asynchronous.AsyncScheduler):
    def choose(self, ids, confidence):
        past, slots = self.history[0], confidence.shape[1]
        known = [past.get(i, []) for row, i in enumerate(ids)]
        old = np.array([[*row, *self.prior[len(row) :]][:slots] for row in known])
        self.history.append({i: confidence[row].copy() for row, i in enumerate(ids)})
        budget = int(best_budget(old, self.costs))
        chosen = rank(ids, confidence)[1].tolist()[:budget]
        return np.array([chosen.count(row) for row in range(len(ids))])


#: The first edit of each makes it return a constant.
MISTAKES = {
    "accept_prefix": [
        ("[*row, False].index(False)", "1"),
        ("[*row, False].index(False)", "sum(row)"),
        ("p / q", "q / p"),
        ("u < p / q", "u <= p / q"),
        ("u < p / q", "u < p"),
    ],
    "residual": [
        ("    owed =", "    return np.ones(p.shape)\n    owed ="),
        ("np.maximum(p - full, 0)", "abs(p - full)"),
        ("p - full", "full - p"),
        ("else spare", "else row"),
        ("support.numpy()", "np.sort(support.numpy())"),
        ("    return [", "    p[:] = [a if a.any() else b for a, b in zip(owed, p)]\n    return ["),
    ],
    "verify": [
        ("    return counts,", "    return [0] * len(counts), [0] * len(counts)\n    return 0,"),
        ("rng.random() * q[x] >= p[x]", "False"),
        ("rng.random() * q[x]", "shared * q[x]"),
        ("np.maximum(p - q, 0)", "p"),
        ("all_p[first + length]", "all_p[first]"),
        ("first += length + 1", "first += length"),
        ("support[b, n], probs", "np.sort(support[b, n]), probs"),
        (
            "torch.multinomial(torch.tensor(np.array(weights)), 1)",
            "torch.tensor(np.array(weights)).argmax(1)[:, None]",
        ),
    ],
    "speculative_decode": [
        ("guesses, int(counts[0]), int(tokens[0])", "[], 0, 1"),
        ("cache.rollback(len(done.sequence) - 1)", "pass"),
        ("drafter.observe(memory, checked)", "pass"),
        ("done.commit(guesses, int(counts[0]), int(tokens[0]))", "pass"),
        ("int(counts[0])", "len(guesses)"),
        (
            "sampler.probs(target.logits(checked.hidden))",
            "target.logits(checked.hidden).softmax(-1)",
        ),
        (
            "sampler.draw(sampler.probs(target.logits(output.hidden[-1])))",
            "target.logits(output.hidden[-1]).argmax()",
        ),
        (
            "draft = drafter.draft(memory, {0: done.sequence}, sampler)",
            "draft = drafter.draft(memory, {0: done.sequence}, sampler).cut([0])",
        ),
    ],
    "Backbone": [
        ("keys.tolist(), values.float().numpy()", "0 * keys, 0 * values"),
        ("self.hidden_norm(self.fc(features))", "self.fc(features)"),
        ("project(context", "project(layer.input_layernorm(context)"),
        ("rotation_at(positions", "rotation_at(positions - positions.min()"),
        ("queries, keys, values =", "queries, values, keys ="),
        ("layer.project", "self.layers[0].project"),
    ],
    "packing_mask": [
        ("return mask", "return mask * 0 + 1"),
        (":anchor]", ": anchor + 1]"),
        ("length + a * block_size :", "length :"),
        ("(a + 1) * block_size] = 1", "(a + 1) * block_size] = np.tri(block_size)"),
        ("anchors.numpy()", "np.sort(anchors.numpy())"),
    ],
    "draft_losses": [
        ("weighted_mean(term, weights)", "0 * term.sum() + 1"),
        ("weighted_mean(term, weights)", "(term * weights).mean()"),
        ("l1.detach()", "l1"),
        ("2 - 2 * torch.minimum(p, log_q.exp()).sum(-1)", "(p - log_q.exp()).abs().sum(-1)"),
        ("labels[..., None]", "labels.clamp(max=p.shape[-1] - 1)[..., None]"),
        ("weighted_mean(term, weights)", "weighted_mean(term, weights).item()"),
    ],
    "MarkovHead": [
        ("forward(code)", "forward(code) * 0"),
        ("self.markov_w2.weight.data *= 0", "pass"),
        ("*= 0", "*= 0; self.markov_w1.weight.data *= 0"),
        ("bias=False", "bias=True"),
        ("(code), None", "(code)"),
        ("forward(code)", "forward(code).softmax(-1)"),
        ("weight[previous]", "weight.data[previous]"),
    ],
    "sample_in_order": [
        ("return choices.tolist(), probs", "return 0 * choices, 0 * probs + 1 / probs.shape[-1]"),
        ("q.numpy(), drawn", "q.numpy(), anchor"),
        ("hidden[:, k], state", "hidden[:, k], None"),
        ("hidden[:, k]", "hidden[:, 0]"),
        ("sampler.probs(base_logits[:, k] + bias)", "(base_logits[:, k] + bias).softmax(-1)"),
        ("(q / -", "(sampler.probs(base_logits[:, k]) / -"),
        ("(q / -sampler.uniform(q.shape).log())", "q"),
    ],
    "fit_temperatures": [
        ("return torch.tensor(found)", "return torch.ones(len(found))"),
        (".prod(1)", "[:, k]"),
        ("[*found, last]", "[1.0] * k + [last]"),
        ("] / torch", "] * torch"),
        ("calibration_error(survival, labels[:, k])", "(survival - labels[:, k]).square().mean()"),
    ],
    "rank": [
        ("[-entry[0] for", "[1 for"),
        ("np.cumprod(confidence, axis=1)", "confidence"),
        ("-a, k,", "-a, -k,"),
        ("k, ids[row]", "k, row"),
        ("k, ids[row]", "ids[row], k"),
        ("entry[3]", "entry[2]"),
    ],
    "throughput": [
        ("(requests + sum(survival[:n])) * rate", "100"),
        ("(requests + sum", "(1 + sum"),
        ("[:n]", "[: n + 1]"),
        ("* rate for", "/ rate for"),
        ("enumerate(rates)]", "enumerate(rates)][1:]"),
    ],
    "PrefixScheduler": [
        ("return lengths", "return [1] * len(ids)"),
        ("break", "continue"),
        ("<= theta[n]", "< theta[n]"),
        ("<= theta[n]", "<= theta[0]"),
        ("theta[n + 1] <= theta[n]", "n >= np.argmax(theta)"),
        ("rank(ids,", "rank(range(len(ids)),"),
    ],
    "best_budget": [
        ("theta.index(max(theta))", "2"),
        ("theta.index(max(theta))", "len(theta) - 1 - theta[::-1].index(max(theta))"),
        ("theta.index(max(theta))", "int(np.cumprod(np.diff(theta) > 0).sum())"),
        ("theta.index(max(theta))", "theta.index(max(theta)) + len(confidence)"),
    ],
    "AsyncScheduler": [
        ("chosen.count(row)", "1"),
        ("best_budget(old", "best_budget(confidence"),
        ("past.get(i, [])", "past.get(i, confidence[row])"),
        ("past.get(i, [])", "past.get(row, [])"),
        ("self.history[0]", "self.history[-1]"),
        ("rank(ids, confidence)", "rank(ids, old)"),
        (
            "[:budget]",
            "[: min(budget, (confidence.cumprod(1) > 0).sum())]",
        ),
    ],
}


def built(name, source, module=sys.modules[__name__]):
    """What ``source`` defines, among the names of ``module``."""
    scope = dict(vars(module))
    exec(source, scope)
    return scope[name]


def edited(code, old, new):
    """A copy of ``code`` with one edit."""
    source = inspect.getsource(code)
    assert source.count(old) == 1
    return built(code.__name__, source.replace(old, new), sys.modules[code.__module__])


def stub(name):
    """A task's stub, as a notebook would define it."""
    return built(name, TASKS[name].stub, sys.modules[TASKS[name].reference.__module__])
