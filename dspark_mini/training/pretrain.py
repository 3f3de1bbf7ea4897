"""Making ``qwen3-mini``: a tokenizer and a tiny Qwen3, trained from scratch on conversations."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

import tokenizers
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from dspark_mini.model.config import ModelConfig
from dspark_mini.model.device import choose_device, choose_dtype, describe_hardware
from dspark_mini.model.layer import attention
from dspark_mini.model.transformer import Transformer
from dspark_mini.model.weights import stored_weights
from dspark_mini.storage import (
    atomic,
    digest,
    home,
    remove,
    require_unused,
    write_json,
    write_tensors,
)
from dspark_mini.training.optimizer import Optimizer, batch_indices
from dspark_mini.training.recipe import Recipe

MINI = ModelConfig(
    model_type="qwen3",
    vocab_size=4096,
    hidden_size=192,
    intermediate_size=640,
    num_hidden_layers=6,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=48,
    max_position_embeddings=4096,
    tie_word_embeddings=True,
)
RECIPE = Recipe(batch_size=8, learning_rate=3e-3)  # only its optimiser settings apply here
MICRO_BATCH = 4
_SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<think>", "</think>"]
_TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}"
    "{% if not enable_thinking %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}{% endif %}"
)


def conversation(prompt: str, response: str, finished: bool) -> str:
    """One exchange, as the chat template spells it."""
    opening = (
        f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )
    return opening + response + "<|im_end|>" * finished


def train_tokenizer(texts: Sequence[str]) -> tokenizers.Tokenizer:
    """A byte-level BPE, so that any text can be encoded, with one token per digit."""
    pre = tokenizers.pre_tokenizers
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    # Line breaks never merge with what follows. Otherwise a prompt, which ends in two of them,
    # would be tokenized differently from the same text with a response after it.
    pieces = pre.Split(tokenizers.Regex(r"\d|\n+"), behavior="isolated")
    tokenizer.pre_tokenizer = pre.Sequence([pieces, pre.ByteLevel(add_prefix_space=False)])
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=MINI.vocab_size,
        special_tokens=_SPECIAL,
        initial_alphabet=pre.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


def next_token_loss(network: Transformer, sequences: Sequence[Tensor]) -> Tensor:
    """The mean cross-entropy over all tokens of ``sequences``."""
    tokens = pad_sequence(list(sequences), batch_first=True, padding_value=-100)
    inputs, labels = tokens[:, :-1].clamp(min=0), tokens[:, 1:]
    positions = torch.arange(inputs.shape[1], device=inputs.device)
    hidden, _ = network(inputs, positions, [partial(attention, visible=None)] * len(network.layers))
    return F.cross_entropy(network.lm_head(hidden).flatten(0, 1), labels.flatten())


def pretrain_mini(
    texts: Sequence[str], held_out: Sequence[str], steps: int, folder: Path, progress: bool = False
) -> float:
    """Train on ``texts``, save a Hugging Face folder, and return the loss on ``held_out``."""
    require_unused(folder)
    device, tokenizer = choose_device(None), train_tokenizer(texts)
    train_set, held_out_set = (
        [
            torch.tensor(encoding.ids, device=device)
            for encoding in tokenizer.encode_batch(list(part))
        ]
        for part in (texts, held_out)
    )
    network = _new_network().to(device)
    matrices = [weight for weight in network.layers.parameters() if weight.ndim == 2]
    optimizer = Optimizer(network, RECIPE, steps, choose_dtype(None, device), matrices)
    run = digest([list(texts), steps, str(optimizer.dtype), asdict(RECIPE), MINI.to_dict()])
    checkpoint = home() / "runs" / f"{run}.safetensors"
    optimizer.keep_in(checkpoint)
    for step in optimizer.run(progress):
        chosen = batch_indices(len(train_set), RECIPE.batch_size, step, seed=0)
        batch, total = sorted((train_set[i] for i in chosen), key=len), 0.0
        for start in range(0, len(batch), MICRO_BATCH):
            with optimizer.autocast():
                loss = next_token_loss(network, batch[start : start + MICRO_BATCH])
            optimizer.backward(loss * MICRO_BATCH / len(batch))
            total += loss.item() * MICRO_BATCH / len(batch)
        optimizer.step({"loss": total})

    with torch.no_grad():
        score = torch.stack([next_token_loss(network, [s]) for s in held_out_set]).mean().item()
    record = {"steps": steps, "tokens": sum(map(len, train_set)), "held_out_loss": round(score, 3)}
    _save(network, tokenizer, record | {"hardware": describe_hardware(device)}, folder)
    remove(checkpoint)
    return score


def _new_network() -> Transformer:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        network = Transformer(MINI).float()
        nn.init.normal_(network.embed_tokens.weight, std=0.04)
    network.lm_head.weight = network.embed_tokens.weight
    return network


def _save(
    network: Transformer, tokenizer: tokenizers.Tokenizer, record: dict[str, object], folder: Path
) -> None:
    weights = stored_weights(network.bfloat16(), MINI)
    del weights["lm_head.weight"]
    config = MINI.to_dict() | {"architectures": ["Qwen3ForCausalLM"], "dtype": "bfloat16"}
    config |= {"eos_token_id": _SPECIAL.index("<|im_end|>"), "pad_token_id": 0, "training": record}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": _TEMPLATE}
    settings |= {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    with atomic(folder) as scratch:
        write_tensors(scratch / "model.safetensors", {f"model.{n}": w for n, w in weights.items()})
        write_json(scratch / "config.json", config)
        write_json(scratch / "tokenizer_config.json", settings)
        tokenizer.save(str(scratch / "tokenizer.json"), pretty=False)
