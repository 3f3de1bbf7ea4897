"""Eagle3, the autoregressive baseline: one small layer, run once for every guess."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from dspark_mini.drafters.config import DraftConfig
from dspark_mini.drafters.trained import DrafterWeights, Step, TrainedDrafter
from dspark_mini.model import kernels
from dspark_mini.model.cache import KVCache
from dspark_mini.model.config import ModelConfig
from dspark_mini.model.layer import (
    Attend,
    DecoderLayer,
    RMSNorm,
    Rotation,
    keys_and_values,
    rotation_at,
)
from dspark_mini.model.layout import Layout, Span
from dspark_mini.model.target import Target, TargetOutput


class EagleLayer(DecoderLayer):
    """A decoder layer whose attention reads a state and the token after it, side by side."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.hidden_norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.qkv_proj = nn.Linear(2 * config.hidden_size, self.qkv_proj.out_features, bias=False)

    def join(self, state: Tensor, embedded: Tensor) -> Tensor:
        """The attention's input ``[..., 2 D]``."""
        return torch.cat([self.input_layernorm(embedded), self.hidden_norm(state)], -1)

    def advance(
        self, state: Tensor, embedded: Tensor, rotation: Rotation, attend: Attend
    ) -> Tensor:
        """The state ``[..., D]`` one position on. Only the old state is in the residual stream."""
        queries, keys, values = self.project(self.join(state, embedded), rotation)
        return self.update(state, attend(queries, keys, values))


class EagleModel(DrafterWeights):
    """A trainable Eagle3.

    Row i pairs a state for position i with the token at i + 1, and predicts the token at i + 2.
    """

    def __init__(
        self, config: DraftConfig, target: Target, vocabulary: Tensor | None = None
    ) -> None:
        super().__init__(config, target, vocabulary)
        stack, width = config.stack, config.stack.hidden_size
        fc = nn.Linear(len(config.feature_layers) * width, width, bias=False)
        layers, norm = nn.ModuleList([EagleLayer(stack)]), RMSNorm(width, stack.rms_norm_eps)
        self.backbone = nn.ModuleDict({"fc": fc, "layers": layers, "norm": norm})
        self.to(target.device)

    def states(self, features: Tensor) -> Tensor:
        """Real states ``[..., D]``, from the target's ``features [..., f * D]``."""
        # Shrinking before the product and clamping after it stop float16 from overflowing.
        size = (features.abs().amax(-1, keepdim=True) / 64).clamp(min=1)
        return (self.backbone.fc(features / size) * size).clamp(-3e4, 3e4)

    def inject(self, states: Tensor, tokens: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The keys and values of rows. With one layer, they do not depend on any other row."""
        layer, embedded = self.backbone.layers[0], self.target.embedding[tokens]
        rotation = rotation_at(positions, self.config.stack, states.dtype)
        return keys_and_values(layer, layer.join(states, embedded), rotation)

    def forward(self, states: Tensor, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """The output ``[..., D]`` of rows, which stands in for the next position's real state."""
        rotation = rotation_at(positions, self.config.stack, states.dtype)
        embedded = self.target.embedding[tokens]
        return self.backbone.layers[0].advance(states, embedded, rotation, attend)

    def drafter(self) -> "EagleDrafter":
        """The drafter that decodes with these weights."""
        return EagleDrafter(self)


class EagleCache(KVCache):
    """Keys and values, and the real ``states`` of rows that still wait for their next token."""

    def __init__(self, model: EagleModel, rows: int, capacity: int) -> None:
        stack, target = model.config.stack, model.target
        super().__init__(stack, rows, capacity, target.dtype, target.device, model.config.window)
        self.states = self.keys[0].new_zeros(rows, capacity, stack.hidden_size)


class EagleDrafter(TrainedDrafter[EagleModel]):
    """Decodes with an :class:`EagleModel`, one pass for each guess."""

    ends_at_stop = True  #: As in DeepSpec, nothing after a drafted stop token is submitted.

    def __init__(self, model: EagleModel) -> None:
        super().__init__(model)
        layer = self.frozen.backbone.layers[0]
        if type(layer) is EagleLayer and kernels.usable(self.target.device, self.dtype):
            from dspark_mini.drafters.eagle_fused import FusedEagleLayer

            if FusedEagleLayer.suits(layer):
                layer.__class__ = FusedEagleLayer

    def new_cache(self, capacity: int, rows: int) -> EagleCache:
        """Room for one layer's keys and values, and for the states."""
        return EagleCache(self.model, rows, capacity)

    def observe(self, cache: EagleCache, output: TargetOutput) -> None:
        """Keep the real states of a target pass. Their rows need tokens that are not known yet."""
        cache.states[output.layout.rows, output.layout.positions] = self.frozen.states(
            output.features
        )
        for row, start, _ in output.layout.spans:
            cache.rollback(min(start, cache.lengths[row]), row)

    def stepper(self, cache: EagleCache, sequences: Mapping[int, list[int]]) -> Step:
        """Feed each guess, and the layer's own output, back in to get the next."""
        self._catch_up(cache, sequences)
        layouts = [
            Layout([Span(row, len(ids) - 2 + k, 1) for row, ids in sequences.items()], cache.device)
            for k in range(self.block_size)
        ]
        model, states = self.frozen, cache.states[layouts[0].rows, layouts[0].positions]

        def forward(layout: Layout, states: Tensor, tokens: Tensor) -> tuple[Tensor]:
            return (model(states, tokens, layout.positions, *cache.attends(layout)),)

        def step(previous: Tensor) -> tuple[Tensor, Tensor]:
            nonlocal states
            [states] = cache.run("guess", forward, layouts.pop(0), states, previous)
            hidden = model.backbone.norm(states)
            return self.logits(hidden), hidden

        return step

    def _catch_up(self, cache: EagleCache, sequences: Mapping[int, list[int]]) -> None:
        """Add a row for each newly committed token, over whatever the last draft left there."""
        new = {row: ids[cache.lengths[row] + 1 :] for row, ids in sequences.items()}
        if counts := {row: len(ids) for row, ids in new.items() if ids}:
            layout = cache.append(counts)
            tokens = torch.tensor([i for ids in new.values() for i in ids], device=cache.device)
            states = cache.states[layout.rows, layout.positions]
            cache.write(0, layout, *self.frozen.inject(states, tokens, layout.positions))
