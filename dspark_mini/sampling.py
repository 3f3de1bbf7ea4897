"""From logits to tokens: temperature, top-k, top-p and the random draw."""

import math
import secrets
from dataclasses import dataclass, field
from numbers import Real

import torch
from torch import Tensor

from dspark_mini.errors import DSparkError, require_integer

GREEDY_BELOW = 1e-5  #: Temperatures under this pick the most likely token.
GROUP = 128  #: Vocabularies are usually padded to a multiple of this.
_BROKEN = "Cannot sample: the logits hold NaN or infinity. Try float32."


def new_seed() -> int:
    """A seed from the operating system, which no other seed or global setting affects."""
    return secrets.randbits(32)


@dataclass
class Sampler:
    """Sampling options, with the meaning they have in transformers, and one stream of randomness.

    Args:
        temperature: Divides the logits. 0 is greedy.
        top_k: Keep the ``top_k`` most likely tokens, and any that tie with the last of them.
            0 keeps all.
        top_p: Then keep the most likely tokens until their probability reaches ``top_p``. Of
            tokens that tie, the lowest id comes first.
        seed: Starts the random stream. Left out, it is independent of every other.
        device: Where the logits will be.
        lazy: Never wait for the device. Broken logits are then reported by :meth:`fetch`.
            The engine turns this on for a GPU.
    """

    temperature: float = 0.7
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    device: torch.device | str = "cpu"
    lazy: bool = False
    generator: torch.Generator = field(init=False, repr=False)
    _healthy: Tensor = field(init=False, repr=False)

    def __post_init__(self) -> None:
        if not (isinstance(self.temperature, Real) and 0 <= self.temperature < math.inf):
            raise DSparkError(f"temperature must be 0 or more, got {self.temperature!r}.")
        if self.top_k is not None:
            require_integer("top_k", self.top_k, 0)
        if self.top_p is not None and not (isinstance(self.top_p, Real) and 0 < self.top_p <= 1):
            raise DSparkError(f"top_p must be above 0 and at most 1, got {self.top_p!r}.")
        self.generator = torch.Generator(self.device)
        self._healthy = torch.ones((), dtype=torch.bool, device=self.device)
        seed = new_seed() if self.seed is None else self.seed
        require_integer("seed", seed, 0, 2**63 - 1)
        self.generator.manual_seed(int(seed))

    @property
    def greedy(self) -> bool:
        """Whether every distribution is a point mass on the most likely token."""
        return self.temperature < GREEDY_BELOW

    def probs(self, logits: Tensor) -> Tensor:
        """The float32 distribution ``[..., V]`` that these options make of ``logits [..., V]``."""
        probs, tokens = self._shortlist(logits)
        if tokens is None:
            return probs
        return probs.new_zeros(logits.shape).scatter_(-1, tokens, probs)

    def sample(self, logits: Tensor) -> Tensor:
        """The same as ``draw(probs(logits))``, without building the filtered-out zeros."""
        probs, tokens = self._shortlist(logits)
        choice = self.draw(probs)
        return choice if tokens is None else tokens.gather(-1, choice[..., None])[..., 0]

    def draw(self, weights: Tensor) -> Tensor:
        """Draw one index ``[...]`` from each row of unnormalised ``weights [..., V]``."""
        width = weights.shape[-1]
        if weights.numel() > 2**15 and width > GROUP and width % GROUP == 0:
            # Draw a group, then a member: the same distribution, without a huge running sum.
            groups = weights.unflatten(-1, (-1, GROUP))
            group = self.draw(groups.sum(-1))
            members = groups.take_along_dim(group[..., None, None], -2)[..., 0, :]
            return GROUP * group + self.draw(members)
        cumulative = weights.cumsum(-1, dtype=torch.float64)
        total = cumulative[..., -1:]
        if self.lazy:
            self._healthy = self._healthy & (total > 0).all()
        elif not (total > 0).all():
            raise DSparkError(_BROKEN)
        point = (1 - self.uniform(total.shape)) * total  # in (0, total], so a zero is never hit
        return torch.searchsorted(cumulative, point)[..., 0].clamp_(max=width - 1)

    def fetch(self, *tensors: Tensor) -> list[Tensor]:
        """Bring ``tensors`` to the host. A lazy sampler does so in one read, and checks itself."""
        if not self.lazy:
            return [tensor.cpu() for tensor in tensors]
        parts = [tensor.to(self.device, torch.float64).flatten() for tensor in tensors]
        flat = torch.from_numpy(torch.cat([*parts, self._healthy[None]]).numpy(force=True))
        *parts, healthy = flat.split([*map(len, parts), 1])
        if not healthy.all():
            raise DSparkError(_BROKEN)
        return [part.view(t.shape).to(t.dtype) for part, t in zip(parts, tensors, strict=True)]

    def uniform(self, shape: tuple[int, ...]) -> Tensor:
        """Fresh random numbers in [0, 1)."""
        return torch.rand(shape, generator=self.generator, device=self.device, dtype=torch.float64)

    def _shortlist(self, logits: Tensor) -> tuple[Tensor, Tensor | None]:
        """Probabilities of the tokens that pass the filters, and their ids (``None`` for all)."""
        tokens = None
        if self.greedy:
            best, tokens = logits.max(-1, keepdim=True)
            return best.float().softmax(-1), tokens  # 1, or NaN if the logits are broken
        if self.top_k and self.top_k < logits.shape[-1]:
            if self.lazy:  # counting the ties would be a read, so keep the whole row
                logits = logits.masked_fill(
                    logits < logits.topk(self.top_k)[0][..., -1:], -math.inf
                )
            else:
                logits, tokens = _top_k_with_ties(logits, self.top_k)
                if self.top_p is not None:  # topk leaves ties in any order
                    tokens, order = tokens.sort(-1)
                    logits = logits.gather(-1, order)
        if self.top_p is not None:
            logits, order = logits.sort(dim=-1, descending=True, stable=True)
            tokens = order if tokens is None else tokens.gather(-1, order)
        # One copy, reused: in a large batch, fresh memory costs more than the arithmetic.
        probs = logits.detach().to(torch.float32, copy=True).contiguous().div_(self.temperature)
        torch.softmax(probs, -1, out=probs)
        if self.top_p is not None and self.top_p < 1:
            probs = probs * (probs.cumsum(-1) - probs < self.top_p)
            probs = probs / probs.sum(-1, keepdim=True)
        return probs, tokens


def _top_k_with_ties(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Sorted leading logits and their ids, with -inf for those below the k-th largest."""
    count = k
    while True:  # 16-bit logits often tie, so look past k until every row has dropped
        count = min(2 * count, logits.shape[-1])
        top, tokens = logits.topk(count)
        below = top < top[..., k - 1 : k]
        if count == logits.shape[-1] or below[..., -1].all():
            return top.masked_fill(below, -math.inf), tokens
