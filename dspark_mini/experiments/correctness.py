"""The checks of ``dspark check-cuda``. They run on qwen3-mini, so they need no network."""

import tempfile
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dspark_mini.decode import begin
from dspark_mini.drafters.checkpoint import export_model
from dspark_mini.drafters.loading import TRAINED, load_drafter
from dspark_mini.drafters.protocol import Drafter
from dspark_mini.engine.engine import Engine
from dspark_mini.engine.profile import profile
from dspark_mini.evaluation.acceptance import accepted_length
from dspark_mini.evaluation.exactness import audit
from dspark_mini.model.loading import load_target
from dspark_mini.model.reference import reference_generate, reference_model
from dspark_mini.model.synthetic import random_target
from dspark_mini.model.target import Target
from dspark_mini.prompts import shipped_prompts
from dspark_mini.sampling import Sampler
from dspark_mini.scheduling.prefix import PrefixScheduler
from dspark_mini.storage import DATA
from dspark_mini.training.features import make_example
from dspark_mini.training.lookup import fit_lookup
from dspark_mini.training.loop import train
from dspark_mini.training.muon import Muon
from dspark_mini.training.recipe import named_recipe
from dspark_mini.training.responses import Response, respond
from dspark_mini.training.start import draft_config, new_model

AUDIT_SAMPLES, TRAINING_STEPS, TOKENS = 2000, 30, 32
DRAFTERS = ("ngram", *TRAINED, "dspark-lookup", "classic", "causal")
_STRETCH = (("factor", 4.0), ("original_max_position_embeddings", 256))
_BANDS = (("high_freq_factor", 4.0), ("low_freq_factor", 1.0))
#: What sets other targets' layers apart from those of qwen3-mini.
FAMILIES: dict[str, dict[str, Any]] = {
    "Qwen2.5": {"model_type": "qwen2"},
    "Llama 3.2": {
        "model_type": "llama",
        "rope_scaling": (*_STRETCH, *_BANDS, ("rope_type", "llama3")),
    },
    "YaRN": {"rope_scaling": (*_STRETCH, ("rope_type", "yarn"))},
}
Verdict = tuple[bool, str]  #: Whether a check passed, and what it found.


class Checks:
    """Exactness in float32, and everything else in ``dtype``."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.exact = load_target("qwen3-mini", device, "float32")
        self.target = load_target("qwen3-mini", device, dtype)
        self.prompts = [self.exact.encode(prompt.text) for prompt in shipped_prompts("test", 2)]

    def named(self, graphs: bool = False) -> dict[str, Callable[[], Verdict]]:
        """The checks that use graphs, or all the others."""
        groups: dict[str, tuple[Callable[[str], Verdict], Iterable[str]]] = {
            "greedy": (partial(self.greedy, graphs=graphs), ("plain", *DRAFTERS)),
            "audit": (partial(self.audit, graphs=graphs), ("dspark", "dspark-lookup")),
        }
        if not graphs:
            on_gpu = self.device.type == "cuda"
            groups |= {
                "logits": (self.logits, FAMILIES),
                "decoding": (self.decoding, DRAFTERS[1:]),
                "reads": (self.reads, (*TRAINED, "dspark-lookup", "causal") if on_gpu else ()),
                "profile": (self.profile, ["dspark"]),
                "update": (self.muon, ["Muon"]),
                "training": (self.training, TRAINED),
                "lookup head": (self.fitting, ["dspark"]),
            }
        return {
            f"{group}, {name}": partial(check, name)
            for group, (check, names) in groups.items()
            for name in names
        }

    @cached_property
    def expected(self) -> list[list[int]]:
        """The greedy responses of transformers."""
        reference = reference_model(self.exact)
        return [reference_generate(reference, ids, TOKENS, 0) for ids in self.prompts]

    @cached_property
    def responses(self) -> list[Response]:
        """A little to train on."""
        return respond(self.target, shipped_prompts("train", 6), 48)

    def greedy(self, name: str, graphs: bool = False) -> Verdict:
        """Greedy output is that of transformers."""
        drafter = None if name == "plain" else _drafter(name, self.exact)
        run = Engine(self.exact, drafter, "fixed", 4, graphs).generate(self.prompts, TOKENS, 0)
        same = sum(c.token_ids == ids for c, ids in zip(run, self.expected, strict=True))
        return same == len(run), f"{same} of {len(run)} equal those of transformers"

    def audit(self, name: str, graphs: bool = False) -> Verdict:
        """Samples follow the target's distribution."""
        engine = Engine(self.exact, _drafter(name, self.exact), "fixed", 64, graphs)
        result = audit(engine, self.prompts[0], AUDIT_SAMPLES, seed=0)
        return result.passed, f"p-value {result.p_value:.3f}"

    def logits(self, family: str) -> Verdict:
        """A random model of another family gives the logits that it gives on the CPU."""
        config = replace(self.exact.config, num_hidden_layers=2, max_position_embeddings=1024)
        config = replace(config, **FAMILIES[family])
        targets = [random_target(config, where, "float32") for where in (self.device, "cpu")]
        error = _error(*(target.logits(target.read(self.prompts[0]).hidden) for target in targets))
        return error < 1e-3, f"{error:.1e} from the CPU's"

    def decoding(self, name: str) -> Verdict:
        """Guesses pass. An overflow shows as a drafter that is never right."""
        return self._guesses_pass(_drafter(name, self.target))

    def reads(self, name: str) -> Verdict:
        """A round waits for the device twice: for the draft, and for the verdicts."""
        requests = [begin(self.target, ids, TOKENS, []) for ids in self.prompts]
        engine = Engine(self.target, _drafter(name, self.target), "fixed")
        batch = engine.new_batch(requests, Sampler(0.7, 20, 0.9, seed=0, device=self.device))
        batch.admit(list(enumerate(requests)))
        batch.step()  # the first round may fill tables that are kept
        with _Reads() as reads:
            batch.step()
        return reads.count <= 2, f"{reads.count} reads from the device in a round"

    def profile(self, name: str) -> Verdict:
        """The timing is steady enough for its table to be kept, and Algorithm 1 decodes by it."""
        costs, doubt = profile(self.target, drafter := _drafter(name, self.target))
        engine = Engine(self.target, drafter, PrefixScheduler(costs))
        length = accepted_length(engine.generate(self.prompts, TOKENS, seed=0))
        found = f"batches of up to {max(costs.requests)}, and an accepted length of {length:.2f}"
        return not doubt, f"{doubt}; {found}" if doubt else found

    def muon(self, _: str) -> Verdict:
        """Muon's update of a tiny gradient is close to the one that float32 gives."""
        generator, updates = torch.Generator().manual_seed(0), []
        gradient = 1e-6 * torch.randn(256, 768, generator=generator).to(self.device)
        for dtype in (self.dtype, torch.float32):
            updates.append(weight := torch.zeros_like(gradient))
            weight.grad, muon = gradient.clone(), Muon([weight], 0, dtype)
            muon.param_groups[0]["lr"] = 1
            muon.step()
        error = _error(*updates)
        return error < 0.1, f"{error:.1%} from that of float32"

    def training(self, kind: str) -> Verdict:
        """The loss falls."""
        recipe, target = named_recipe("small", kind), self.target
        config = draft_config(kind, target, recipe)
        examples = [make_example(target, r, config.feature_layers, 0.7) for r in self.responses]
        model = new_model(config, target, recipe, examples)
        history = train(model, examples, recipe, TRAINING_STEPS)
        first, last = history[0]["soft_ce"], history[-1]["soft_ce"]
        return last < first, f"cross-entropy from {first:.2f} to {last:.2f}"

    def fitting(self, name: str) -> Verdict:
        """A lookup head can be fitted, and then drafts."""
        base: Any = _drafter(name, self.target)
        return self._guesses_pass(fit_lookup(base, self.responses, TRAINING_STEPS))

    def _guesses_pass(self, drafter: Drafter) -> Verdict:
        engine = Engine(self.target, drafter, "fixed")
        length = accepted_length(engine.generate(self.prompts, TOKENS, seed=0))
        return length > 1.2, f"accepted length {length:.2f}"


def _drafter(name: str, target: Target) -> Drafter:
    """The shipped drafter, whatever the user has of their own.

    ``"classic"`` is the target, drafting for itself. ``"causal"`` is DSpark with causal blocks,
    read from a checkpoint in the format of speculators.
    """
    if name in ("ngram", "classic"):
        return load_drafter(name.replace("classic", target.name), target)
    shipped = DATA / "drafters" / target.name / name.replace("causal", "dspark")
    drafter: Any = load_drafter(shipped, target)
    if name != "causal":
        return drafter
    layers = range(drafter.model.config.stack.num_hidden_layers)
    drafter.model.config = replace(drafter.model.config, causal_layers=tuple(layers))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        export_model(drafter.model, folder, "speculators")
        return load_drafter(folder, target)


def _error(found: Tensor, expected: Tensor) -> float:
    found, expected = found.cpu(), expected.cpu()
    return float((found - expected).norm() / expected.norm())


class _Reads(TorchFunctionMode):
    """Counts the calls that make the host wait for a value on the GPU."""

    NAMES = ("item", "tolist", "numpy", "nonzero", "__bool__", "__int__", "__float__", "__index__")
    count = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if args and isinstance(args[0], Tensor) and args[0].is_cuda:
            moved = isinstance(result, Tensor) and not result.is_cuda
            self.count += moved or getattr(func, "__name__", "") in self.NAMES
        return result
