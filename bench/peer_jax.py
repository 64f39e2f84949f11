"""The peers that run through JAX: XLA's own code, and cuDNN's attention."""

import statistics
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

import peer_checks as checks
from peer_job import FLUSH_BYTES, WARMUPS, Findings, Job, Prepared, seconds_of

Arrays = tuple[jax.Array, ...]

BATCHES = 5


@dataclass(frozen=True)
class Problem:
    function: Callable[..., Arrays]
    inputs: Arrays
    error: Callable[[Arrays], float]


def normal(job: Job, seed: int, shape: tuple[int, ...], scale: float = 1) -> jax.Array:
    dtype = jnp.bfloat16 if job.precision == "bf16" else jnp.float32
    x: jax.Array = jax.jit(lambda key: (scale * jax.random.normal(key, shape)).astype(dtype))(jax.random.key(seed))
    return x


def host(x: jax.Array) -> checks.Array:
    return np.asarray(x).astype(np.float64)


def gated(job: Job) -> Problem:
    m, k, n = job.size["m"], job.size["k"], job.size["n"]
    x, w = normal(job, 1, (m, k)), normal(job, 2, (k, 2 * n), k**-0.5)

    def function(x: jax.Array, w: jax.Array) -> Arrays:
        gate, value = jnp.split(x @ w, 2, axis=1)
        return (jax.nn.gelu(gate, approximate=True) * value,)

    rows = np.array(checks.sample(m))
    return Problem(function, (x, w), lambda out: checks.gated_error(host(out[0][rows]), host(x[rows]), host(w)))


def attention(job: Job) -> Problem:
    s = job.size
    counts = (s["heads"], s["kv_heads"], s["kv_heads"], s["heads"])
    inputs = tuple(normal(job, i, (s["batch"], s["length"], heads, s["dim"])) for i, heads in enumerate(counts))

    def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        return jax.nn.dot_product_attention(
            q,
            k,
            v,
            is_causal=s["right"] == 0,
            local_window_size=(s["left"], s["right"]) if s["left"] >= 0 else None,
            implementation="cudnn" if job.peer == "cudnn" else "xla",
        )

    def function(q: jax.Array, k: jax.Array, v: jax.Array, dy: jax.Array) -> Arrays:
        if not job.train:
            return (attend(q, k, v),)
        y, backward = jax.vjp(attend, q, k, v)
        return (y, *backward(dy))

    def error(out: Arrays) -> float:
        tensors = dict(zip(("q", "k", "v", "dy", "y", "dq", "dk", "dv"), inputs + out, strict=False))
        return checks.attention_error(s, tensors, lambda x, n: host(x[-1, :, -n:]).swapaxes(0, 1))

    return Problem(function, inputs, error)


def time_queued(job: Job, run: Callable[[], Arrays]) -> float:
    """JAX does not let events onto its stream. So this queues batches of a cache
    flush and a run, times them on the host, and subtracts batches of flushes alone.
    """
    flush = jax.jit(lambda x: x + 1, donate_argnums=0)
    cache = jnp.zeros(FLUSH_BYTES // 4, jnp.int32)

    def each(count: int, step: Callable[[], Arrays]) -> float:
        def batch() -> None:
            nonlocal cache
            for _ in range(count):
                cache = flush(cache)
                out = step()
            jax.block_until_ready((cache, out))

        return seconds_of(batch) / count

    each(1, run)
    count = max(job.runs(each(WARMUPS, run)) // BATCHES, 4)
    seconds = statistics.median(each(count, run) - each(count, tuple) for _ in range(BATCHES))
    if seconds <= 0:
        raise RuntimeError("the run is too short to time beside a cache flush")
    return seconds


def prepare(job: Job) -> Prepared:
    jax.config.update("jax_default_matmul_precision", "highest" if job.precision == "native" else "default")
    if job.device == "cuda" and jax.default_backend() != "gpu":
        raise RuntimeError("JAX finds no GPU")
    with job.beside_others():
        problem = {"gated": gated, "attention": attention}[job.family](job)
        jax.block_until_ready(problem.inputs)
    function = jax.jit(problem.function)

    def run() -> Arrays:
        out: Arrays = function(*problem.inputs)
        return out

    with job.alone() if job.peer == "xla" else nullcontext():  # XLA tunes its GEMMs as it compiles
        first_s = seconds_of(lambda: jax.block_until_ready(run()))
    with job.beside_others():
        return Prepared(Findings(first_s, problem.error(run())), lambda: time_queued(job, run))
