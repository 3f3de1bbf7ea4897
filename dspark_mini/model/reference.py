"""The same weights run by transformers: the oracle for tests, and the baseline for benchmarks."""

from collections.abc import Sequence
from typing import Any

import torch

from dspark_mini.completion import Completion
from dspark_mini.model.target import Target


def reference_model(target: Target) -> Any:
    """The transformers model with the target's weights, precision, device and stop tokens."""
    from transformers import AutoModelForCausalLM, GenerationConfig
    from transformers.utils import logging

    bars = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()  # in a notebook its bar is a widget, which a static page lacks
    try:
        model: Any = AutoModelForCausalLM.from_pretrained(
            target.tokenizer.folder,
            dtype=target.dtype,
            use_safetensors=True,
            trust_remote_code=False,
            attn_implementation="sdpa",  # left open, a config could name a kernel to download
        )
    finally:
        if bars:
            logging.enable_progress_bar()
    # Our side reads no other generation setting from the folder, so neither does this one.
    model.generation_config = GenerationConfig(eos_token_id=list(target.stop_token_ids) or None)
    return model.to(target.device).eval()


def random_reference(target: Target) -> Any:
    """A transformers model of the target's shape, with random weights and no stop token."""
    from transformers import AutoModelForCausalLM

    config = target.config.to_transformers()
    config.eos_token_id = None
    return AutoModelForCausalLM.from_config(config, dtype=target.dtype).to(target.device).eval()


def reference_generate(
    model: Any, prompt_ids: Sequence[int], max_new_tokens: int, temperature: float, **options: Any
) -> list[int]:
    """The new tokens from ``model.generate``, with no filter but the temperature."""
    return reference_batch(model, [prompt_ids], max_new_tokens, temperature, (), **options)[0]


def reference_batch(
    model: Any,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    temperature: float,
    stop_token_ids: Sequence[int],
    **options: Any,
) -> list[list[int]]:
    """The same for a left-padded batch. Padding after a response's stop token is dropped."""
    width = max(map(len, prompts))
    padded = torch.tensor([[-1] * (width - len(ids)) + list(ids) for ids in prompts])
    sampling = {"temperature": temperature, "top_k": 0, "top_p": 1.0} if temperature else {}
    output = model.generate(
        padded.clamp(min=0).to(model.device),
        attention_mask=(padded >= 0).long().to(model.device),
        max_new_tokens=max_new_tokens,
        do_sample=bool(temperature),
        pad_token_id=0,
        **sampling,
        **options,
    )
    ending = Completion([], max_new_tokens, stop_token_ids)
    return [tokens[: ending.up_to_stop(tokens)] for tokens in output[:, width:].tolist()]
