"""Finding a target by name, folder or hub id, and loading it."""

import os
import posixpath
from pathlib import Path

import torch
from torch import Tensor

from dspark_mini.errors import DSparkError
from dspark_mini.model.config import ModelConfig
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


def load_target(
    name: str | Path | None = None,
    device: torch.device | str | None = None,
    dtype: torch.dtype | str | None = None,
) -> Target:
    """Load a model with Qwen3 or Llama layers.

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
    for architecture in raw.get("architectures") or []:
        if architecture not in ("Qwen3ForCausalLM", "LlamaForCausalLM"):
            raise DSparkError(f"The architecture {architecture} cannot be a target.")

    stored = _read_shards(folder)
    tied = "lm_head.weight" not in stored and config.tie_word_embeddings
    if tied and "embed_tokens.weight" in stored:
        stored["lm_head.weight"] = stored["embed_tokens.weight"]
    with torch.device("meta"):
        network = Transformer(config)
    load_weights(network, stored, folder, device)
    if tied:
        network.lm_head.weight = network.embed_tokens.weight

    generation = folder / "generation_config.json"
    stops = (raw | (read_json(generation) if generation.exists() else {})).get("eos_token_id")
    stops = [stops] if isinstance(stops, int) else stops or []
    return Target(name, network, Tokenizer(folder), stops, dtype, device)


def find_folder(source: str, kind: str, names: list[str], inside: str = "") -> Path:
    """A local folder as it is, or a hub repository after downloading what is not yet cached.

    With ``inside``, it is that subfolder, which need not exist.
    """
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder / inside
    if source.count("/") != 1 or source.startswith(("/", ".", "~")):
        raise DSparkError(
            f"There is no {kind} {source!r}. Give {', '.join([*names, 'a folder'])} or a hub id."
        )
    from huggingface_hub import snapshot_download

    patterns = ["*config.json", "tokenizer*.json", "model*.safetensors*", "*.jinja"]
    patterns = [posixpath.join(inside, p) for p in [*patterns, "calibration.json", "history.csv"]]
    try:
        folder = Path(snapshot_download(source, allow_patterns=patterns, tqdm_class=PatientBar))
    except Exception as error:  # the hub client's errors share no base class across versions
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise DSparkError(
            f"The {kind} {source} is not a folder and could not be downloaded ({reason}). "
            "The target qwen3-mini and its drafters work without a network."
        ) from None
    return folder / inside


def _read_shards(folder: Path) -> dict[str, Tensor]:
    index = folder / "model.safetensors.index.json"
    files = read_json(index)["weight_map"].values() if index.exists() else ["model.safetensors"]
    return {
        name.removeprefix("model."): tensor
        for file in sorted(set(files))
        for name, tensor in read_tensors(folder / file).items()
        if not name.endswith("rotary_emb.inv_freq")  # old Llama files store this derived table
    }
