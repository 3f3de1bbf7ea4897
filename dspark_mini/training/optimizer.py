"""Muon and AdamW side by side, with state that can be saved as safetensors and resumed."""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from dspark_mini.errors import DSparkError
from dspark_mini.model.device import synchronize
from dspark_mini.progress import progress_bar
from dspark_mini.storage import caching, digest, read_tensors, remove, write_tensors
from dspark_mini.training.muon import Muon
from dspark_mini.training.recipe import Recipe

SAVE_SECONDS = 30  #: The most training that a killed run loses, unless saving is slow.
#: Google Drive may keep each replaced file in its trash. So there the first wait is this long, and
#: each is twice the last.
DRIVE_SAVE_SECONDS = 300
DRIVE_FOLDERS = {"MyDrive", "My Drive", "Shareddrives", "Shared drives"}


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
        skipped: Whether the last step overflowed in float16, and so updated nothing.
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
        self.skipped = False
        self.checkpoint: Path | None = None
        self._resumed: dict[str, Tensor] = {}
        self._started, self._wait, self._on_drive = time.monotonic(), 0.0, False

        inner = {id(weight) for weight in matrices if recipe.muon}
        matrices = [weight for weight in self.weights.values() if id(weight) in inner]
        others = [weight for weight in self.weights.values() if id(weight) not in inner]
        self.parts: list[torch.optim.Optimizer] = []
        if matrices:
            strips = recipe.muon_strips if self.device.type == "cpu" else 1
            self.parts.append(Muon(matrices, recipe.weight_decay, dtype, strips))
        if others:
            self.parts.append(torch.optim.AdamW(others, weight_decay=0, fused=True))

    def keep_in(self, checkpoint: Path, runs: int = 1) -> None:
        """Resume from ``checkpoint``, and save to it. ``runs`` that take turns share the saving."""
        self.checkpoint = checkpoint
        self._on_drive = not DRIVE_FOLDERS.isdisjoint(checkpoint.resolve().parts)
        self._wait = DRIVE_SAVE_SECONDS if self._on_drive else SAVE_SECONDS * runs
        if checkpoint.exists():
            self._load(read_tensors(checkpoint))

    def discard_checkpoint(self) -> None:
        """Remove the checkpoint, once the result is safe."""
        if self.checkpoint is not None:
            remove(self.checkpoint)

    def run(self, progress: bool) -> Iterator[int]:
        """Yield the steps still to do, and save now and then."""
        with torch.no_grad():  # only now, since a caller may hold its weights in another scale
            while self._resumed:
                name, weight = self._resumed.popitem()
                self.weights[name].copy_(weight)
        due_at = time.monotonic() + self._wait
        with progress_bar("training", self.steps, "step", progress, len(self.history)) as bar:
            while len(self.history) < self.steps:
                self._started = time.monotonic()
                yield len(self.history)
                bar.set_postfix_str(f"loss {self.history[-1]['loss']:.3f}", refresh=False)
                bar.update()
                now, last = time.monotonic(), len(self.history) == self.steps and not self._on_drive
                if self.checkpoint is not None and (now >= due_at or last):
                    with caching():
                        write_tensors(self.checkpoint, self._state())
                    self._wait *= 2 if self._on_drive else 1
                    slowness = 1 if self._on_drive else max(1, time.monotonic() - now)
                    due_at = time.monotonic() + self._wait * slowness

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
        self.skipped = not finite
        synchronize(self.device)
        self.history.append(report | {"seconds": time.monotonic() - self._started})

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

        self._resumed = under("weight/")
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
