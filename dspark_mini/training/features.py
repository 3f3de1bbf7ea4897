"""Training examples: the hidden states that the target computes while reading its responses."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from itertools import takewhile
from pathlib import Path
from typing import Protocol

import torch
import torch.nn.functional as F
from safetensors import SafetensorError, safe_open
from torch import Tensor

from dspark_mini.errors import DSparkError, WriteError
from dspark_mini.model import kernels
from dspark_mini.model.target import Target
from dspark_mini.progress import progress_bar, say
from dspark_mini.storage import claimed, digest, remove, require_room, write_tensors
from dspark_mini.training.responses import Response, target_key

SHARD = 32  #: Examples per file of the cache.
#: PyTorch compiles a product for each new shape on a CPU, so training rounds its sizes up to this.
SHAPE_STEP = 16
LOGITS_AT_ONCE = {"cpu": 2**18, "cuda": 2**26}  #: A CPU is fastest on what stays in its cache.


@dataclass(frozen=True)
class Example:
    """One prompt with its response, ``T`` tokens in all. A batch adds a leading axis ``B``.

    Attributes:
        tokens: ``[T]`` the token ids.
        loss_mask: ``[T]`` true on the generated tokens.
        features: ``[T, f * D]`` F, the drafter's input.
        hidden: ``[T, D]`` Z, from which the target's output matrix recovers its logits.
        log_normaliser: ``[T]`` log sum exp of those logits over the temperature, where the loss
            mask is true. It gives any token's probability without the rest of the vocabulary.
    """

    tokens: Tensor
    loss_mask: Tensor
    features: Tensor
    hidden: Tensor
    log_normaliser: Tensor


class Examples(Protocol):
    """Examples in a list or on disk."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Example: ...


_FIELDS = [field.name for field in fields(Example)]


def collate(
    examples: Sequence[Example], device: torch.device | str = "cpu", multiple: int = 1
) -> Example:
    """Stack examples into a batch, padded with zeros on the right to a ``multiple`` of tokens."""
    length = math.ceil(max(len(example.tokens) for example in examples) / multiple) * multiple

    def stack(rows: list[Tensor]) -> Tensor:
        padded = rows[0].new_zeros(len(rows), length, *rows[0].shape[1:])
        for place, row in zip(padded, rows, strict=True):
            place[: len(row)] = row
        return padded.to(device)

    return Example(*(stack([getattr(example, name) for example in examples]) for name in _FIELDS))


def make_example(
    target: Target, response: Response, feature_layers: Sequence[int], temperature: float
) -> Example:
    """Let the target read a prompt and its response, and keep what training needs."""
    return make_examples(target, [response], feature_layers, temperature)[0]


def make_examples(
    target: Target, responses: Sequence[Response], feature_layers: Sequence[int], temperature: float
) -> list[Example]:
    """The same for several. An opening that they share, such as a system prompt, is read once."""
    prompts = [target.encode(response.prompt) for response in responses]
    texts = [ids + response.token_ids for ids, response in zip(prompts, responses, strict=True)]
    shared = len([*takewhile(lambda column: len(set(column)) == 1, zip(*prompts, strict=False))])
    cache = target.new_cache(max(map(len, texts)))
    rows = max(1, LOGITS_AT_ONCE[target.device.type] // target.config.vocab_size)
    examples: list[Example] = []
    for start, tokens in zip(map(len, prompts), texts, strict=True):
        cache.rollback(known := shared if examples else 0)
        output = target.read(tokens[known:], cache, feature_layers)
        features, hidden = output.features.cpu(), output.hidden.cpu()
        if known:
            features = torch.cat([examples[0].features[:known], features])
            hidden = torch.cat([examples[0].hidden[:known], hidden])
        parts = target.logits(output.hidden[start - known :]).split(rows)
        sums = torch.cat([part.float().div_(temperature).logsumexp(-1) for part in parts])
        loss_mask = torch.arange(len(tokens)) >= start
        log_normaliser = F.pad(sums.cpu(), (start, 0))
        examples.append(Example(torch.tensor(tokens), loss_mask, features, hidden, log_normaliser))
    return examples


def cache_bytes(tokens: int, vectors: int, width: int, bytes_per_value: int = 2) -> int:
    """The size of a cache with ``vectors`` hidden states, and 13 bytes of the rest, per token."""
    return tokens * (vectors * width * bytes_per_value + 13)


class FeatureCache:
    """Examples on disk, read one at a time. Only the files that are not yet there get computed.

    Runs that start side by side on one machine share that work. F is most of each file, and is only
    an input, so it is kept in 16 bits. Z, which gives the labels, stays in the target's dtype.

    Args:
        target: The model that wrote the responses.
        responses: One for each example.
        feature_layers: The layers to tap.
        temperature: The training temperature, for ``log_normaliser``.
        folder: Where the files go. Each is named by a hash of all that it depends on.
        progress: Whether to announce the size and show a bar.
    """

    def __init__(
        self,
        target: Target,
        responses: Sequence[Response],
        feature_layers: Sequence[int],
        temperature: float,
        folder: Path,
        progress: bool = False,
    ) -> None:
        settings = [target_key(target), list(feature_layers), temperature]
        shards = [responses[i : i + SHARD] for i in range(0, len(responses), SHARD)]
        keys = [
            digest([settings, [(r.prompt.content, r.token_ids) for r in shard]]) for shard in shards
        ]
        self.paths = [folder / f"{key}.safetensors" for key in keys]
        self.count, self.dtype = len(responses), target.dtype
        stored = torch.bfloat16 if target.dtype == torch.float32 else target.dtype

        missing = {p: shard for p, shard in zip(self.paths, shards, strict=True) if not p.exists()}
        todo = [response for shard in missing.values() for response in shard]
        tokens = sum(len(target.encode(r.prompt)) + len(r.token_ids) for r in todo)
        vectors = len(feature_layers) + target.dtype.itemsize // 2  # in float32, Z counts twice
        if size := cache_bytes(tokens, vectors, target.config.hidden_size):
            require_room(folder, size)
            if progress:
                say(f"Writing {size / 1e9:.2f} GB of features to {folder}")
        with progress_bar(
            "features", self.count, "response", progress, self.count - len(todo)
        ) as bar:
            written: list[Path] = []
            for path in claimed(missing):
                if not path.exists():  # or else a run beside this one has made it
                    with kernels.rounded_products(target.device, target.dtype):
                        examples = make_examples(target, missing[path], feature_layers, temperature)
                    examples = [replace(e, features=e.features.to(stored)) for e in examples]
                    named = ((i, name, e) for i, e in enumerate(examples) for name in _FIELDS)
                    try:
                        write_tensors(path, {f"{i}.{n}": getattr(e, n) for i, n, e in named})
                    except WriteError:  # the disk has filled up after all, so give its space back
                        for own in written:
                            remove(own)
                        raise
                    written.append(path)
                bar.update(len(missing[path]))

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Example:
        shard, place = divmod(range(self.count)[index], SHARD)
        try:
            with safe_open(self.paths[shard], "pt") as file:  # copy, so the file leaves memory
                example = Example(*(file.get_tensor(f"{place}.{name}").clone() for name in _FIELDS))
        except SafetensorError:
            message = f"{self.paths[shard]} is damaged. Delete it to have it remade."
            raise DSparkError(message) from None
        return replace(example, features=example.features.to(self.dtype))
