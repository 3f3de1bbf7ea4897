"""The target: the frozen model whose output speculative decoding must reproduce."""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from dspark_mini.errors import DSparkError
from dspark_mini.model.cache import KVCache
from dspark_mini.model.frozen import freeze
from dspark_mini.model.identity import fingerprint, identity
from dspark_mini.model.layout import Layout
from dspark_mini.model.tokenizer import Tokenizer
from dspark_mini.model.transformer import Transformer, check_feature_layers
from dspark_mini.prompts import Content, Prompt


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
        identity: A hash of all its weights and of every setting that changes its logits. Its name,
            device and precision make no difference. Caches and drafters are matched by it.
        fingerprint: A hash of a few of its weights, for the files that record no ``identity``.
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
        self.identity, self.fingerprint = identity(network), fingerprint(network)
        self.num_parameters = sum(weight.numel() for weight in network.parameters())
        self.network = network.requires_grad_(False).to(device, dtype)
        self.embedding = network.embed_tokens.weight.detach()
        self.head = network.lm_head.weight.detach()
        freeze(network)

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

    def encode(self, prompt: Prompt | Content | Sequence[int]) -> list[int]:
        """A prompt as checked token ids.

        Text and conversations get the chat template. Token ids are used as given.
        """
        match prompt:
            case Prompt():
                return self.encode(prompt.content)
            case str():
                token_ids = self.tokenizer.encode_chat(prompt) if prompt.strip() else []
            case [Mapping(), *_]:
                token_ids = self.tokenizer.encode_chat(cast(Content, prompt))
            case set() | frozenset():
                raise DSparkError("A prompt cannot be a set, which has no order.")
            case _:
                token_ids = self.check_token_ids(prompt, "A prompt that is not text or messages")
        return self._checked_prompt(token_ids)

    def encode_raw(self, text: str) -> list[int]:
        """Text to be continued as checked token ids: no template, but any BOS token."""
        if not isinstance(text, str):
            raise DSparkError(f"A raw prompt must be text, not {type(text).__name__}.")
        return self._checked_prompt(self.tokenizer.encode_raw(text) if text else [])

    def _checked_prompt(self, token_ids: list[int]) -> list[int]:
        if not token_ids:
            raise DSparkError("The prompt is empty.")
        if max(token_ids) >= self.config.vocab_size:
            raise DSparkError(
                f"The tokenizer gave token {max(token_ids)}, which {self.name} lacks."
            )
        return token_ids

    def check_token_ids(self, token_ids: Any, what: str) -> list[int]:
        """``token_ids`` as a list of integers within the vocabulary."""
        last = self.config.vocab_size - 1
        rule = f"{what} must be a list of token ids from 0 to {last}"
        if hasattr(token_ids, "tolist"):  # an array or a tensor
            token_ids = token_ids.tolist()
        if not isinstance(token_ids, list | tuple | range | set | frozenset):
            raise DSparkError(f"{rule}, not {type(token_ids).__name__}.")
        for token in token_ids:
            value = token.tolist() if hasattr(token, "tolist") else token
            if type(value) is not int or not 0 <= value <= last:
                raise DSparkError(f"{rule}, but it holds {reprlib.repr(value)}.")
        return [int(token) for token in token_ids]
