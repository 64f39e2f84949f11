"""Float64 references on sampled rows, the same samples in kind as fusegraph's own checks take."""

import math
from collections.abc import Callable, Mapping
from typing import TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from peer_job import DROPOUT

Array: TypeAlias = NDArray[np.float64]
T = TypeVar("T")

SAMPLES = 8
TAIL_KEYS = 32


def sample(rows: int) -> list[int]:
    return sorted({0, rows - 1, *np.random.default_rng(rows).integers(0, rows, SAMPLES).tolist()})


def relative_error(got: Array, want: Array) -> float:
    error = float(np.linalg.norm(got - want) / np.linalg.norm(want))
    if not math.isfinite(error):
        raise ValueError("the result is not finite")
    return error


def dropout_error(got: Array, dropped: Array, kept: Array) -> float:
    """A peer's mask is unknown, so each element is judged against the nearer of its two values."""
    keeps = np.abs(got - kept) <= np.abs(got - dropped)
    if abs(1 - keeps.mean() - DROPOUT) > 0.01 + 2 / math.sqrt(got.size):
        raise ValueError(f"dropout kept {keeps.mean():.3f} of the elements")
    return relative_error(got, np.where(keeps, kept, dropped))


def gated_error(got: Array, x: Array, w: Array) -> float:
    gate, value = np.split(x @ w, 2, axis=1)
    gelu = gate / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3)))
    return relative_error(got, gelu * value)


def attention_error(size: dict[str, int], tensors: Mapping[str, T], last_heads: Callable[[T, int], Array]) -> float:
    """Checks the last KV head of the last batch entry, with its query heads.

    tensors holds q, k, v, dy and y, and in training dq, dk and dv. last_heads(x, n) gives
    x's last n heads, as [head, position, column]. dk and dv are checked on the last keys,
    which few queries see.
    """
    length, left, right = size["length"], size["left"], size["right"]
    tail = max(length - TAIL_KEYS, 0)
    rows = np.array(sorted({*sample(length), *range(max(tail - right, 0), length)}))

    def queries(name: str) -> Array:
        return last_heads(tensors[name], size["heads"] // size["kv_heads"])[:, rows]

    def keys(name: str) -> Array:
        return last_heads(tensors[name], 1).reshape(length, -1)

    q, k, v, dy, scale = queries("q"), keys("k"), keys("v"), queries("dy"), size["dim"] ** -0.5
    ahead = np.arange(length) - rows[:, None]
    scores = np.where((ahead <= right) & ((left < 0) | (ahead >= -left)), scale * q @ k.T, -np.inf)
    p = np.exp(scores - scores.max(-1, keepdims=True))
    p /= p.sum(-1, keepdims=True)
    y = p @ v
    if "dq" not in tensors:
        return relative_error(queries("y"), y)
    ds = scale * p * (dy @ v.T - (dy * y).sum(-1, keepdims=True))
    return max(
        relative_error(queries("y"), y),
        relative_error(queries("dq"), ds @ k),
        relative_error(keys("dk")[tail:], np.einsum("hqk,hqd->kd", ds[..., tail:], q)),
        relative_error(keys("dv")[tail:], np.einsum("hqk,hqd->kd", p[..., tail:], dy)),
    )
