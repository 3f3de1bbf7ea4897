"""The target: the frozen model whose output speculative decoding must reproduce."""

import hashlib
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dspark_mini.errors import DSparkError
from dspark_mini.model.cache import KVCache
from dspark_mini.model.layout import Layout
from dspark_mini.model.linear import pack_linears
from dspark_mini.model.tokenizer import Tokenizer
from dspark_mini.model.transformer import Transformer, check_feature_layers


@dataclass(frozen=True)
class TargetOutput:
    """What one pass over ``N`` tokens leaves behind.

    Attributes:
        hidden: ``[N, D]`` the final states Z. :meth:`Target.logits` turns them into logits.
        features: ``[N, f * D]`` the features F, for a drafter.
        layout: The request and position of each of the ``N`` rows.
    """

    hidden: Tensor
    features: Tensor
    layout: Layout


class Target:
    """A frozen language model, ready to decode. Make one with :func:`~dspark_mini.load_target`.

    Attributes:
        name: What it was loaded as.
        config: Its sizes.
        tokenizer: Its tokenizer and chat template.
        stop_token_ids: The tokens that end a response.
        embedding: ``[V, D]`` the input embedding, which drafters borrow.
        head: ``[V, D]`` the output matrix, which drafters borrow.
        fingerprint: A hash of some of its weights, by which a drafter knows its target.
    """

    def __init__(
        self,
        name: str,
        network: Transformer,
        tokenizer: Tokenizer,
        stop_token_ids: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.name, self.config, self.dtype, self.device = name, network.config, dtype, device
        self.tokenizer, self.stop_token_ids = tokenizer, tuple(stop_token_ids)
        self.fingerprint = _fingerprint(network)
        self.num_parameters = sum(weight.numel() for weight in network.parameters())
        self.network = network.requires_grad_(False).to(device, dtype)
        self.embedding = network.embed_tokens.weight.detach()
        self.head = network.lm_head.weight.detach()
        pack_linears(network)

    def __repr__(self) -> str:
        return f"Target({self.name!r}, {self.dtype}, {self.device})"

    def __deepcopy__(self, memo: object) -> "Target":
        return self  # it never changes, so copies of a drafter can share it

    def new_cache(self, capacity: int, rows: int = 1) -> KVCache:
        """An empty cache for ``rows`` requests of up to ``capacity`` tokens."""
        return KVCache(self.config, rows, capacity, self.dtype, self.device)

    @torch.no_grad()
    def read(
        self,
        tokens: Sequence[int] | Mapping[int, Sequence[int]],
        cache: KVCache | None = None,
        feature_layers: Sequence[int] = (),
    ) -> TargetOutput:
        """Run one forward pass, and add its tokens to the cache.

        Args:
            tokens: New token ids for cache row 0, or for several rows as ``{row: ids}``.
                Rows may bring different numbers of tokens.
            cache: What each row has read so far. Without one, the tokens start a sequence.
            feature_layers: Which layers to tap. Layer j is transformers' ``hidden_states[j + 1]``.
        """
        check_feature_layers(feature_layers, self.config.num_hidden_layers)
        by_row = tokens if isinstance(tokens, Mapping) else {0: tokens}
        counts = {row: len(ids) for row, ids in by_row.items()}
        cache = cache or self.new_cache(max(counts.values()), rows=max(counts) + 1)
        layout = cache.append(counts)
        flat = torch.tensor([i for ids in by_row.values() for i in ids], device=self.device)

        def forward(layout: Layout, flat: Tensor) -> tuple[Tensor, Tensor]:
            return self.network(flat, layout.positions, cache.attends(layout), feature_layers)

        hidden, features = cache.run(tuple(feature_layers), forward, layout, flat)
        return TargetOutput(hidden, features, layout)

    def logits(self, hidden: Tensor) -> Tensor:
        """Next-token logits ``[..., V]`` from final states ``[..., D]``."""
        return self.network.lm_head(hidden)

    def encode(self, prompt: str | Sequence[int]) -> list[int]:
        """A prompt as checked token ids. Text gets the chat template; ids are used as given."""
        if isinstance(prompt, str):
            token_ids = self.tokenizer.encode_chat(prompt) if prompt.strip() else []
        else:
            token_ids = self.check_token_ids(prompt, "A prompt that is not text")
        if not token_ids:
            raise DSparkError("The prompt is empty.")
        return token_ids

    def check_token_ids(self, token_ids: Sequence[int], what: str) -> list[int]:
        """``token_ids`` as a list of integers within the vocabulary."""
        last = self.config.vocab_size - 1
        try:
            checked = [operator.index(token) for token in token_ids]
        except TypeError:
            checked = [-1]
        if any(not 0 <= token <= last for token in checked):
            raise DSparkError(f"{what} must be a list of token ids from 0 to {last}.")
        return checked


def _fingerprint(network: Transformer) -> str:
    """Hash a corner of every tensor, as bfloat16, so that the precision does not matter."""
    corners = [weight.flatten()[:64].bfloat16() for weight in network.state_dict().values()]
    bits = torch.cat(corners).cpu().view(torch.uint8)
    return hashlib.sha256(bits.numpy().tobytes()).hexdigest()[:16]
