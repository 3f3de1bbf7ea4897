"""The same weights run by transformers: the oracle for tests, and the baseline for benchmarks."""

from collections.abc import Sequence
from typing import Any

import torch

from dspark_mini.model.target import Target


def reference_model(target: Target) -> Any:
    """The transformers model with the target's weights, precision and device."""
    from transformers import AutoModelForCausalLM
    from transformers.utils import logging

    bars = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()  # in a notebook its bar is a widget, which a static page lacks
    try:
        model: Any = AutoModelForCausalLM.from_pretrained(
            target.tokenizer.folder,
            dtype=target.dtype,
            use_safetensors=True,
            trust_remote_code=False,
        )
    finally:
        if bars:
            logging.enable_progress_bar()
    return model.to(target.device).eval()


def reference_generate(
    model: Any, prompt_ids: Sequence[int], max_new_tokens: int, temperature: float, **options: Any
) -> list[int]:
    """The new tokens from ``model.generate``, with no filter but the temperature."""
    inputs = torch.tensor([prompt_ids], device=model.device)
    sampling = {"temperature": temperature, "top_k": 0, "top_p": 1.0} if temperature else {}
    output = model.generate(
        inputs,
        attention_mask=torch.ones_like(inputs),
        max_new_tokens=max_new_tokens,
        do_sample=bool(temperature),
        pad_token_id=0,
        **sampling,
        **options,
    )
    return output[0, len(prompt_ids) :].tolist()
