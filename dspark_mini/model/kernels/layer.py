"""A frozen decoder layer in ten calls. PyTorch's fifty small ones take as long as its products."""

from collections.abc import Callable
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
from numba import prange
from torch import Tensor

from dspark_mini.errors import DSparkError
from dspark_mini.model.kernels.simd import (
    as_array,
    as_tensor,
    exp,
    kernel,
    narrow,
    parallel_kernel,
    widen,
)
from dspark_mini.model.layer import Attend, DecoderLayer, RMSNorm, Rotation


@kernel
def normalised(rows: Any, weight: Any, eps: float) -> Any:
    """RMSNorm of ``rows [N, D]``."""
    out, width = np.empty_like(rows), rows.shape[1]
    for n in range(len(rows)):
        squares = np.float32(0)
        for i in range(width):
            squares += widen(rows[n, i]) * widen(rows[n, i])
        scale = np.float32(1 / np.sqrt(squares / width + eps))
        for i in range(width):
            out[n, i] = narrow(widen(rows[n, i]) * scale * widen(weight[i]), out)
    return out


@kernel
def added(first: Any, second: Any) -> Any:
    """The sum of two ``[N, D]``."""
    out = np.empty_like(first)
    for n in range(len(first)):
        for i in range(first.shape[1]):
            out[n, i] = narrow(widen(first[n, i]) + widen(second[n, i]), out)
    return out


@parallel_kernel
def gated(gate_up: Any) -> Any:
    """silu(gate) * up, for the two side by side in ``[N, 2 F]``."""
    width = gate_up.shape[1] // 2
    out = np.empty((len(gate_up), width), gate_up.dtype)
    for n in prange(len(gate_up)):
        _gate(gate_up[n, :width], gate_up[n, width:], out[n])
    return out


@kernel
def _gate(gates: Any, ups: Any, out: Any) -> None:
    for i in range(len(out)):
        gate = widen(gates[i])
        small = exp(-abs(gate))
        sigmoid = (small if gate < 0 else np.float32(1)) / (np.float32(1) + small)
        out[i] = narrow(gate * sigmoid * widen(ups[i]), out)


@kernel
def _heads(qkv: Any, first: int, count: int, size: int) -> Any:
    out = np.empty((len(qkv), count * size), qkv.dtype)
    for n in range(len(qkv)):
        for i in range(count * size):
            out[n, i] = qkv[n, np.uintp(first * size + i)]
    return out.reshape(len(qkv), count, size)


@kernel
def _rotated(heads: Any, norm: Any, eps: float, cos: Any, signed_sin: Any) -> Any:
    count, each, size = heads.shape
    if len(norm):
        heads = normalised(heads.reshape(-1, size), norm, eps).reshape(heads.shape)
    out, half = np.empty_like(heads), size // 2
    for n in range(count):
        for h in range(each):
            for i in range(half):
                j = np.uintp(half + i)
                a, b = widen(heads[n, h, i]), widen(heads[n, h, j])
                c, s = widen(cos[n, 0, j]), widen(signed_sin[n, 0, j])
                out[n, h, i], out[n, h, j] = narrow(a * c - b * s, out), narrow(b * c + a * s, out)
    return out


@kernel
def split_heads(
    qkv: Any, heads: int, kv_heads: int, q_norm: Any, k_norm: Any, eps: float, cos: Any, sin: Any
) -> Any:
    """Rotated queries and keys, and values, from ``qkv [N, ...]``. Empty norms are skipped."""
    size = cos.shape[2]
    queries = _rotated(_heads(qkv, 0, heads, size), q_norm, eps, cos, sin)
    keys = _rotated(_heads(qkv, heads, kv_heads, size), k_norm, eps, cos, sin)
    return queries, keys, _heads(qkv, heads + kv_heads, kv_heads, size)


def on_arrays(function: Any) -> Callable[..., np.ndarray]:
    """A function of tensors as one of arrays. Our own kernels have such a form already."""

    def converted(*arrays: np.ndarray) -> np.ndarray:
        return as_array(function(*map(as_tensor, arrays)))

    return getattr(function, "on_arrays", converted)


class FusedNorm(RMSNorm):
    """A frozen :class:`.RMSNorm`."""

    def forward(self, hidden: Tensor) -> Tensor:
        """Normalise the last axis."""
        if not _suits(hidden, self.weight):
            return super().forward(hidden)
        rows = as_array(hidden).reshape(-1, hidden.shape[-1])
        return as_tensor(normalised(rows, as_array(self.weight), self.eps).reshape(hidden.shape))


class FusedLayer(DecoderLayer):
    """A frozen :class:`.DecoderLayer`: the same steps, on kernels."""

    @staticmethod
    def suits(layer: DecoderLayer) -> bool:
        """Whether the layer's norms are all the library's, and alike."""
        norms = [part for name, part in layer.named_children() if name.endswith("norm")]
        return all(type(part) is FusedNorm and part.eps == norms[0].eps for part in norms)

    @cached_property
    def arrays(self) -> SimpleNamespace:
        """Its norms' weights and its products, under their modules' names. Modules are slow."""
        empty = as_array(self.input_layernorm.weight)[:0]
        parts = {
            name: as_array(part.weight) if isinstance(part, RMSNorm) else on_arrays(part)
            for name, part in self.named_children()
        }
        settings = {"like": self.input_layernorm.weight, "eps": self.input_layernorm.eps}
        return SimpleNamespace(**{"q_norm": empty, "k_norm": empty} | parts | settings)

    def project(self, normed: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values of ``normed [..., D]``, each ``[..., its heads, head_dim]``."""
        if not self._takes(normed, rotation):
            return super().project(normed, rotation)
        queries, keys, values = map(as_tensor, self._heads(as_array(normed), rotation))
        return queries, keys, values

    def forward(self, hidden: Tensor, rotation: Rotation, attend: Attend) -> Tensor:
        """Update the residual stream ``hidden [..., D]``."""
        if not self._takes(hidden, rotation):
            return super().forward(hidden, rotation, attend)
        stream, parts = as_array(hidden), self.arrays
        normed = normalised(stream, parts.input_layernorm, parts.eps)
        return self._update(stream, on_arrays(attend)(*self._heads(normed, rotation)))

    def _takes(self, hidden: Tensor, rotation: Rotation) -> bool:
        flat = hidden.ndim == 2 and rotation[0].shape == (hidden.shape[0], 1, self.head_dim)
        return flat and _suits(hidden, self.arrays.like) and rotation[0].dtype is hidden.dtype

    def _heads(self, normed: np.ndarray, rotation: Rotation) -> tuple[np.ndarray, ...]:
        parts, (cos, sin) = self.arrays, map(as_array, rotation)
        norms = parts.q_norm, parts.k_norm, parts.eps
        return split_heads(parts.qkv_proj(normed), self.heads, self.kv_heads, *norms, cos, sin)

    def _update(self, stream: np.ndarray, attended: np.ndarray) -> Tensor:
        parts, shape = self.arrays, (len(stream), self.heads * self.head_dim)
        if attended.shape != shape or attended.dtype != stream.dtype:
            raise DSparkError(f"Attention must give {shape}, in the precision of its queries.")
        stream = added(stream, parts.o_proj(attended))
        normed = normalised(stream, parts.post_attention_layernorm, parts.eps)
        return as_tensor(added(stream, parts.down_proj(gated(parts.gate_up_proj(normed)))))


def _suits(hidden: Tensor, weight: Tensor) -> bool:
    """A kernel checks nothing, and gives no gradient."""
    alike = hidden.dtype is weight.dtype and hidden.shape[-1] == weight.shape[0]
    return alike and not hidden.requires_grad
