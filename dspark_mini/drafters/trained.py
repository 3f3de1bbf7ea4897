"""What all drafters with weights share: a vocabulary, and a frozen copy to decode with."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from dspark_mini.drafters.config import DraftConfig
from dspark_mini.drafters.protocol import Drafter
from dspark_mini.model.frozen import freeze
from dspark_mini.model.linear import frozen_linear
from dspark_mini.model.target import Target
from dspark_mini.sampling import Sampler
from dspark_mini.verify import Draft

#: Takes the tokens ``[B]`` before the next slot. Gives its logits ``[B, S]`` and state ``[B, D]``.
Step = Callable[[Tensor], tuple[Tensor, Tensor]]


@contextmanager
def seeded_weights(seed: int = 0) -> Iterator[None]:
    """Modules that are made in here get seeded float32 weights, whatever PyTorch's global state."""
    default = torch.get_default_dtype()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        torch.set_default_dtype(torch.float32)
        try:
            yield
        finally:
            torch.set_default_dtype(default)


class DrafterWeights(nn.Module):
    """The trainable part of a drafter. A subclass adds its modules, and says who decodes with it.

    Args:
        config: Its shape.
        target: Lends its embedding and output matrix, which stay frozen and are not saved.
        vocabulary: ``[S]`` the token ids that it can guess. Left out, it can guess any.

    Attributes:
        backbone: If it has one: its layers, with ``fc`` before them and ``norm`` after.
        vocabulary: ``[S]`` the token id of each of its logits.
        index: ``[V]`` the inverse of ``vocabulary``. All other tokens share the index ``S``.
    """

    backbone: Any
    vocabulary: Tensor
    index: Tensor

    def __init__(
        self, config: DraftConfig, target: Target, vocabulary: Tensor | None = None
    ) -> None:
        super().__init__()
        self.config, self.target = config, target
        everything, self.is_restricted = config.stack.vocab_size, vocabulary is not None
        vocabulary = torch.arange(everything) if vocabulary is None else vocabulary.cpu()
        size = len(vocabulary)
        index = torch.full((everything,), size).index_copy_(0, vocabulary, torch.arange(size))
        self.register_buffer("vocabulary", vocabulary, persistent=self.is_restricted)
        self.register_buffer("index", index, persistent=False)

    def output_matrix(self) -> Tensor:
        """``[S, D]`` the target's output rows for the draft vocabulary."""
        head = self.target.head
        return head.index_select(0, self.vocabulary) if self.is_restricted else head

    def drafter(self) -> "TrainedDrafter":
        """The drafter that decodes with these weights."""
        raise NotImplementedError(f"{type(self).__name__} needs a drafter method.")

    def feature_matrix(self) -> Tensor | None:
        """The weight that reads the target's features, which training rescales, if it has one."""
        return dict(self.named_parameters()).get("backbone.fc.weight")

    def inner_matrices(self) -> list[Tensor]:
        """The weights that Muon may train: the backbone's matrices. All others get AdamW."""
        named = self.named_parameters()
        return [w for name, w in named if name.startswith("backbone.") and w.ndim == 2]


class TrainedDrafter[Weights: DrafterWeights](Drafter):
    """Weights behind the drafter protocol. A subclass needs only :meth:`stepper`.

    Attributes:
        model: The model as it was given.
        frozen: The copy that it decodes with. Wrap a changed model again.
        dtype: That copy's precision: the target's, unless float16 may be too narrow for it.
        logits: Maps states ``[..., D]`` to logits ``[..., S]``, by the target's output matrix.
    """

    target: Target

    def __init__(self, model: Weights) -> None:
        self.model, self.target = model, model.target
        self.block_size, self.feature_layers = model.config.block_size, model.config.feature_layers
        too_narrow = self.target.dtype == torch.float16 and not model.config.fits_float16
        self.dtype = dtype = torch.float32 if too_narrow else self.target.dtype
        # Converting as we copy spares a second float32 model.
        copies = {id(w): nn.Parameter(w.to(dtype, copy=True), False) for w in model.parameters()}
        self.frozen = deepcopy(model, copies)
        self.logits: Callable[[Tensor], Tensor] = self.target.logits
        if model.is_restricted:
            self.logits = frozen_linear(model.output_matrix())
        linears = {n: part for n, part in self.frozen.named_modules() if type(part) is nn.Linear}
        freeze(self.frozen)
        if any(map(_foreign, model.modules())):  # the reader's code may use a weight directly
            for name, linear in linears.items():
                self.frozen.get_submodule(name).weight = linear.weight

    def stepper(self, cache: Any, sequences: Mapping[int, list[int]]) -> Step:
        """Begin a block. The result is called once for each slot, first with the anchors."""
        raise NotImplementedError(f"{type(self).__name__} needs a stepper or a draft method.")

    def draft(self, cache: Any, sequences: Mapping[int, list[int]], sampler: Sampler) -> Draft:
        """Draw the slots left to right, each after the guess before it."""
        step, tokens, choices, probs = (
            self.stepper(cache, sequences),
            self.anchors(sequences),
            [],
            [],
        )
        for _ in range(self.block_size):
            probs.append(sampler.probs(step(tokens)[0]))
            choices.append(sampler.draw(probs[-1]))
            tokens = self.frozen.vocabulary[choices[-1]]
        return Draft.sampled(torch.stack(choices, 1), torch.stack(probs, 1), self.frozen.vocabulary)

    def anchors(self, sequences: Mapping[int, list[int]]) -> Tensor:
        """``[B]`` the last token of each sequence."""
        anchors = [tokens[-1] for tokens in sequences.values()]
        return torch.tensor(anchors, device=self.target.device)

    def columns(self, tokens: Tensor) -> Tensor:
        """Each token's place in the draft vocabulary, or ``S`` if it has none."""
        return self.frozen.index[tokens]

    def shapes(self) -> dict[str, Any]:
        """The shape of each weight, and the class of each module that is not the library's."""
        classes = {
            n: type(part).__name__ for n, part in self.model.named_modules() if _foreign(part)
        }
        if self.dtype != self.target.dtype:
            classes["dtype"] = str(self.dtype)
        return classes | {name: tensor.shape for name, tensor in self.model.state_dict().items()}


def _foreign(part: nn.Module) -> bool:
    return not type(part).__module__.startswith(("dspark_mini.", "torch."))
