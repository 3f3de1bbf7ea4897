"""Finding a target by name, folder or hub id, and loading it."""

import os
import posixpath
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dspark_mini.errors import DSparkError
from dspark_mini.model.config import ARCHITECTURES, ModelConfig
from dspark_mini.model.device import choose_device, choose_dtype
from dspark_mini.model.target import Target
from dspark_mini.model.tokenizer import Tokenizer
from dspark_mini.model.transformer import Transformer
from dspark_mini.model.weights import load_weights
from dspark_mini.progress import PatientBar
from dspark_mini.storage import DATA, read_json, read_tensors

#: Short names, and the folder or hub id that each stands for.
TARGETS = {
    "smollm2-135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "qwen3-mini": str(DATA / "qwen3-mini"),
    "qwen3-0.6b": "Qwen/Qwen3-0.6B",
    "qwen3-4b": "Qwen/Qwen3-4B",
}
DEFAULT_TARGETS = {"cpu": "smollm2-135m", "cuda": "qwen3-0.6b"}
#: The commits that have been run here. Any other hub id means its ``main``, or ``id@revision``.
REVISIONS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "12fd25f77366fa6b3b4b768ec3050bf629380bac",
    "HuggingFaceTB/SmolLM2-360M-Instruct": "a10cc1512eabd3dde888204e902eca88bddb4951",
}
#: All that is ever downloaded.
_FILES = ["config.json", "generation_config.json", "tokenizer*.json", "*.jinja"]
_FILES += ["model*.safetensors*", "lookup*", "calibration.json", "history.csv"]


def load_target(
    name: str | Path | None = None,
    device: torch.device | str | None = None,
    dtype: torch.dtype | str | None = None,
) -> Target:
    """Load a model with Qwen3, Qwen2 or Llama layers.

    Args:
        name: ``"smollm2-135m"``, ``"qwen3-mini"``, ``"qwen3-0.6b"``, ``"qwen3-4b"``, a folder or
            a hub id. Left out, it is ``DSPARK_TARGET``, or else ``"qwen3-0.6b"`` on CUDA and
            ``"smollm2-135m"`` on a CPU.
        device: ``"cpu"`` or ``"cuda"``. Left out, CUDA is used when there is one.
        dtype: ``"float32"``, ``"bfloat16"`` or ``"float16"``. Left out, it is the fastest that
            the device runs natively.
    """
    device = choose_device(device)
    name = str(name or os.environ.get("DSPARK_TARGET") or DEFAULT_TARGETS[device.type])
    dtype = choose_dtype(dtype, device)
    folder = find_folder(TARGETS.get(name, name), "target", list(TARGETS))
    raw = read_json(folder / "config.json")
    config = ModelConfig.from_dict(raw)
    if (raw.get("architectures") or None) not in (None, [ARCHITECTURES[config.model_type]]):
        raise DSparkError(f"The architecture {raw['architectures']!r} cannot be a target.")
    network, stops = _read_network(folder, config, device), _stop_tokens(folder, raw, config)
    return Target(name, network, Tokenizer(folder), stops, dtype, device)


def _read_network(folder: Path, config: ModelConfig, device: torch.device) -> Transformer:
    """As in transformers, tied matrices may be stored under either name or both.

    If they are stored twice and differ, they are not tied, whatever the config says.
    """
    stored = _read_shards(folder)
    ends = [stored[name] for name in ("embed_tokens.weight", "lm_head.weight") if name in stored]
    tied = config.tie_word_embeddings and (
        len(ends) == 1 or (len(ends) == 2 and torch.equal(*ends))
    )
    with torch.device("meta"):
        network = Transformer(replace(config, tie_word_embeddings=tied))
    if tied:
        stored.pop("lm_head.weight", None)
        stored["embed_tokens.weight"] = ends[0]
        del network.lm_head.weight
    load_weights(network, stored, folder, device)
    if tied:
        network.lm_head.weight = network.embed_tokens.weight
    return network


def _stop_tokens(folder: Path, raw: dict[str, Any], config: ModelConfig) -> list[int]:
    """``eos_token_id`` is all that is read from ``generation_config.json``."""
    generation = folder / "generation_config.json"
    stops = (raw | (read_json(generation) if generation.exists() else {})).get("eos_token_id")
    stops = stops if isinstance(stops, list) else [] if stops is None else [stops]
    if any(type(token) is not int for token in stops):
        raise DSparkError(f"eos_token_id in {folder} must be token ids, got {stops!r}.")
    return [token for token in stops if 0 <= token < config.vocab_size]  # others never come up


def find_folder(source: str, kind: str, names: list[str], inside: str = "") -> Path:
    """A local folder as it is, or a hub repository after downloading what is not yet cached.

    With ``inside``, it is that subfolder, which need not exist.
    """
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder / inside
    repository, revision = split_revision(source)
    if repository.count("/") != 1 or source.startswith(("/", ".", "~")):
        raise DSparkError(
            f"There is no {kind} {source!r}. Give {', '.join([*names, 'a folder'])} or a hub id."
        )
    from huggingface_hub import snapshot_download

    options = {"allow_patterns": [posixpath.join(inside, p) for p in _FILES], "revision": revision}
    try:
        folder = Path(snapshot_download(repository, tqdm_class=PatientBar, **options))
    except Exception as error:  # the hub client's errors share no base class across versions
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise DSparkError(
            f"The {kind} {source} is not a folder and could not be downloaded ({reason}). "
            "The target qwen3-mini and its drafters work without a network."
        ) from None
    return folder / inside


def split_revision(hub_id: str) -> tuple[str, str | None]:
    """The repository, and the commit, branch or tag: the one after an ``@``, or the pinned one."""
    repository, _, revision = hub_id.partition("@")
    return repository, revision or REVISIONS.get(repository)


def _read_shards(folder: Path) -> dict[str, Tensor]:
    index = folder / "model.safetensors.index.json"
    files = ["model.safetensors"]
    if index.exists() and not (folder / files[0]).exists():
        shards = read_json(index).get("weight_map")
        files = [str(file) for file in shards.values()] if isinstance(shards, dict) else []
        if not files or any(Path(file).name != file for file in files):
            raise DSparkError(f"{index} needs a weight_map that names files in its own folder.")
    return {
        name.removeprefix("model."): tensor
        for file in sorted(set(files))
        for name, tensor in read_tensors(folder / file).items()
        if not name.endswith("rotary_emb.inv_freq")  # old Llama files store this derived table
    }
