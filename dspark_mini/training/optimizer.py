"""Muon and AdamW side by side, with state that can be saved as safetensors and resumed."""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from dspark_mini.errors import DSparkError
from dspark_mini.progress import progress_bar
from dspark_mini.storage import caching, digest, read_tensors, write_tensors
from dspark_mini.training.muon import Muon
from dspark_mini.training.recipe import Recipe

SAVE_SECONDS = 30  #: The most training that a killed run loses, unless saving is slow.


class Optimizer:
    """Updates a model's trainable weights as a recipe says, and keeps the run's history.

    Args:
        model: Its weights are float32.
        recipe: The optimisers and the learning rate.
        steps: The length of the run.
        dtype: The precision of the forward pass. float16 turns on loss scaling.
        matrices: The weights that get Muon, if the recipe uses it.

    Attributes:
        history: The numbers reported at each step so far, and the ``seconds`` that it took.
    """

    def __init__(
        self,
        model: nn.Module,
        recipe: Recipe,
        steps: int,
        dtype: torch.dtype,
        matrices: Sequence[Tensor],
    ) -> None:
        self.model, self.recipe, self.steps, self.dtype = model, recipe, steps, dtype
        self.history: list[dict[str, float]] = []
        self.weights = {name: w for name, w in model.named_parameters() if w.requires_grad}
        self.device = next(model.parameters()).device
        self.scaler = torch.GradScaler(self.device.type, enabled=dtype == torch.float16)

        inner = {id(weight) for weight in matrices if recipe.muon}
        matrices = [weight for weight in self.weights.values() if id(weight) in inner]
        others = [weight for weight in self.weights.values() if id(weight) not in inner]
        self.parts: list[torch.optim.Optimizer] = []
        if matrices:
            self.parts.append(Muon(matrices, recipe.weight_decay, dtype))
        if others:
            self.parts.append(torch.optim.AdamW(others, weight_decay=0, fused=True))

    def run(self, checkpoint: Path | None, progress: bool) -> Iterator[int]:
        """Yield the steps still to do, resuming from ``checkpoint`` and saving to it as they go."""
        if checkpoint is not None and checkpoint.exists():
            self._load(read_tensors(checkpoint))
        due_at = time.monotonic() + SAVE_SECONDS
        with progress_bar("training", self.steps, "step", progress, len(self.history)) as bar:
            for step in range(len(self.history), self.steps):
                started = time.monotonic()
                yield step
                self.history[-1]["seconds"] = time.monotonic() - started
                bar.set_postfix_str(f"loss {self.history[-1]['loss']:.3f}", refresh=False)
                bar.update()
                now = time.monotonic()
                if checkpoint is not None and (now >= due_at or step + 1 == self.steps):
                    with caching():
                        write_tensors(checkpoint, self._state())
                    slowness = max(1, time.monotonic() - now)  # as on a network drive
                    due_at = time.monotonic() + SAVE_SECONDS * slowness

    def autocast(self) -> torch.autocast:
        """The context for the forward pass."""
        mixed = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype if mixed else None, enabled=mixed)

    def backward(self, loss: Tensor) -> None:
        """Add the gradient of ``loss`` to this step's."""
        if not loss.isfinite():
            raise DSparkError(
                f"The loss is {loss.item()} at step {len(self.history)}. Try float32."
            )
        self.scaler.scale(loss).backward()

    def step(self, report: dict[str, float]) -> None:
        """Clip the gradient at 1, update the weights, and add ``report`` to the history."""
        for part in self.parts:
            self.scaler.unscale_(part)
            part.param_groups[0]["lr"] = self.recipe.rate_at(len(self.history), self.steps)
        # Clipping is joint, so an overflow in one part spoils all: they step or wait together.
        finite = bool(nn.utils.clip_grad_norm_(self.weights.values(), 1.0).isfinite())
        if not finite and not self.scaler.is_enabled():
            raise DSparkError(f"The gradient is NaN or infinite at step {len(self.history)}.")
        for part in self.parts:
            if finite:
                part.step()
            part.zero_grad()
        self.scaler.update()
        self.history.append(report)

    def _state(self) -> dict[str, Tensor]:
        state: dict[str, Tensor] = {f"weight/{name}": w for name, w in self.weights.items()}
        for number, part in enumerate(self.parts):
            for index, moments in part.state_dict()["state"].items():
                state |= {f"part/{number}/{index}/{key}": value for key, value in moments.items()}
        for key in self.history[0]:
            column = [report[key] for report in self.history]
            state[f"history/{key}"] = torch.tensor(column, dtype=torch.float64)
        for key, value in self.scaler.state_dict().items():
            dtype = torch.float64 if isinstance(value, float) else torch.int64
            state[f"scaler/{key}"] = torch.tensor(value, dtype=dtype)
        return state

    @torch.no_grad()
    def _load(self, state: dict[str, Tensor]) -> None:
        def under(prefix: str) -> dict[str, Tensor]:
            found = (name for name in state if name.startswith(prefix))
            return {name.removeprefix(prefix): state[name].clone() for name in found}

        for name, weight in under("weight/").items():
            self.weights[name].copy_(weight)
        for number, part in enumerate(self.parts):
            empty = part.state_dict()
            moments = {i: under(f"part/{number}/{i}/") for i in empty["param_groups"][0]["params"]}
            part.load_state_dict(empty | {"state": moments})
        columns = {key: column.tolist() for key, column in under("history/").items()}
        rows = zip(*columns.values(), strict=True)
        self.history = [dict(zip(columns, row, strict=True)) for row in rows]
        self.scaler.load_state_dict({key: value.item() for key, value in under("scaler/").items()})


def batch_indices(count: int, batch_size: int, step: int, seed: int) -> list[int]:
    """Which of ``count`` examples a step trains on. Each epoch visits them in a new order."""
    first, last = step * batch_size, (step + 1) * batch_size
    epochs = range(first // count, (last - 1) // count + 1)
    orders = [torch.randperm(count, generator=seeded(seed, "epoch", epoch)) for epoch in epochs]
    return torch.cat(orders)[first % count :][:batch_size].tolist()


def seeded(*key: object) -> torch.Generator:
    """A generator that depends on ``key`` alone, and so is the same after resuming."""
    return torch.Generator().manual_seed(int(digest(key), 16))
