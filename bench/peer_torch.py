"""The peers that run through PyTorch: eager, compiled, max-autotune and FlexAttention."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import ParamSpec, TypeVar, cast

import torch
from torch import Tensor
from torch._inductor.runtime.benchmarking import benchmarker
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import peer_checks as checks
import peer_models as models
from peer_job import DROPOUT, FLUSH_BYTES, WARMUPS, Job, Prepared, median_time, seconds_of

Tensors = tuple[Tensor, ...]
P = ParamSpec("P")
R = TypeVar("R")

LEARN_RATE = 1e-4
E4M3_MAX = 448.0
CODE_DEVIATION = 64.0
GATED_SCALE = 16.0


@dataclass(frozen=True)
class Problem:
    run: Callable[[], Tensors]
    error: Callable[[Tensors], float]


def normal(job: Job, *shape: int, scale: float = 1, mean: float = 0) -> Tensor:
    dtype = torch.bfloat16 if job.precision in ("bf16", "fp8") else torch.float32
    return torch.empty(shape, device=job.device, dtype=dtype).normal_(mean, scale)


def host(x: Tensor) -> checks.Array:
    array: checks.Array = x.detach().cpu().double().numpy()
    return array


def compiled(job: Job, function: Callable[P, R]) -> Callable[P, R]:
    if job.peer == "eager":
        return function
    mode = "max-autotune-no-cudagraphs" if job.peer == "max-autotune" else None  # prepare records the CUDA graph
    result: Callable[P, R] = torch.compile(function, mode=mode, fullgraph=True, dynamic=False)
    return result


def with_gradients(job: Job, forward: Callable[[], Tensor], inputs: Tensors, dy: Tensor) -> Callable[[], Tensors]:
    """The result, and in training the gradients of the inputs after it."""
    for x in inputs:
        x.requires_grad_(job.train)

    def run() -> Tensors:
        y = forward()
        return (y.detach(), *torch.autograd.grad(y, inputs, dy)) if job.train else (y,)

    return run


def residual(job: Job) -> Problem:
    shape = job.size["rows"], job.size["cols"]
    x, r, dy, bias = normal(job, *shape), normal(job, *shape), normal(job, *shape), normal(job, shape[1])
    function = compiled(job, lambda x, bias, r: r + torch.nn.functional.dropout(x + bias, DROPOUT))

    def error(out: Tensors) -> float:
        rows, cols, factor = checks.sample(shape[0]), checks.sample(shape[1]), 1 / (1 - DROPOUT)
        base = host(r[rows])
        errors = [checks.dropout_error(host(out[0][rows]), base, base + factor * (host(x[rows]) + host(bias)))]
        if job.train:
            errors.append(checks.dropout_error(host(out[1][rows]), 0 * base, factor * host(dy[rows])))
            kept = host(dy[:, cols]) * (host(out[1][:, cols]) != 0)
            errors.append(checks.relative_error(host(out[2][cols]), factor * kept.sum(0)))
        return max(errors)

    return Problem(with_gradients(job, lambda: function(x, bias, r), (x, bias), dy), error)


def gated(job: Job) -> Problem:
    m, k, n = job.size["m"], job.size["k"], job.size["n"]
    x, w, rows = normal(job, m, k), normal(job, 2 * n, k, scale=k**-0.5), checks.sample(m)
    function = compiled(job, lambda x, w: models.geglu(torch.nn.functional.linear(x, w)))
    return Problem(lambda: (function(x, w),), lambda out: checks.gated_error(host(out[0][rows]), host(x[rows]), host(w).T))


def gated_fp8(job: Job) -> Problem:
    """Codes in and codes out, with cuBLAS's two-level accumulation. The scales are those of fp8.go."""
    m, k, n, e4m3 = job.size["m"], job.size["k"], job.size["n"], torch.float8_e4m3fn
    x, w = (normal(job, rows, k, scale=CODE_DEVIATION).clamp(-E4M3_MAX, E4M3_MAX).to(e4m3) for rows in (m, 2 * n))
    factors = (1 / CODE_DEVIATION, k**-0.5 / CODE_DEVIATION, GATED_SCALE)
    scales, rows = [torch.tensor(f, device=job.device, dtype=torch.float32) for f in factors], checks.sample(m)

    def forward(x: Tensor, w: Tensor, descale_x: Tensor, descale_w: Tensor, scale: Tensor) -> Tensor:
        y = torch._scaled_mm(x, w.t(), descale_x, descale_w, out_dtype=torch.bfloat16, use_fast_accum=False)
        return (models.geglu(y.float()) * scale).clamp(-E4M3_MAX, E4M3_MAX).to(e4m3)

    def error(out: Tensors) -> float:
        got, left, right = (host(codes.bfloat16()[picked]) for codes, picked in ((out[0], rows), (x, rows), (w, slice(None))))
        return checks.gated_error(got / GATED_SCALE, left * factors[0], right.T * factors[1])

    function = compiled(job, forward)
    return Problem(lambda: (function(x, w, *scales),), error)


def flex(job: Job) -> models.Attend:
    length = job.size["length"]
    mask = create_block_mask(models.window(job.size), None, None, length, length, device=job.device)
    torch.cuda.empty_cache()  # the mask was dense for a moment
    return lambda q, k, v: cast(Tensor, flex_attention(q, k, v, block_mask=mask, enable_gqa=q.shape[1] != k.shape[1]))


def attention(job: Job) -> Problem:
    s = job.size
    counts = (s["heads"], s["kv_heads"], s["kv_heads"], s["heads"])
    q, k, v, dy = (normal(job, s["batch"], heads, s["length"], s["dim"]) for heads in counts)
    function = compiled(job, flex(job) if job.peer == "flex" else models.masked_attention(s, job.device))

    def error(out: Tensors) -> float:
        tensors = dict(zip(("q", "k", "v", "dy", "y", "dq", "dk", "dv"), (q, k, v, dy, *out), strict=False))
        return checks.attention_error(s, tensors, lambda x, n: host(x[-1, -n:]))

    return Problem(with_gradients(job, lambda: function(q, k, v), (q, k, v), dy), error)


def whole_model(job: Job) -> Problem:
    model = {"transformer": models.transformer, "convnet": models.convnet}[job.family](job.size)
    x = normal(job, *model.input)
    weights = [normal(job, *shape, scale=scale, mean=mean) for shape, mean, scale in model.weights]
    attend = flex(job) if job.peer != "eager" and job.family == "transformer" else models.masked_attention(job.size, job.device)
    if job.train:
        return training(job, model, x, [w.float().requires_grad_() for w in weights], attend)
    function = compiled(job, lambda x, weights: model.forward(x, weights, False, attend))

    def error(out: Tensors) -> float:
        plain = models.masked_attention(job.size, job.device)
        want = model.forward(x[-1:].double(), [w.double() for w in weights], False, plain)
        return checks.relative_error(host(out[0][-1:]), host(want))

    return Problem(lambda: (function(x, weights),), error)


def training(job: Job, model: models.Model, x: Tensor, weights: list[Tensor], attend: models.Attend) -> Problem:
    def loss(x: Tensor, weights: list[Tensor], drop: bool, attend: models.Attend) -> Tensor:
        with torch.autocast(job.device, torch.bfloat16, enabled=x.dtype == torch.bfloat16, cache_enabled=False):
            y = model.forward(x, weights, drop, attend)
        return y.to(weights[0].dtype).square().mean()

    function = compiled(job, lambda x, weights: loss(x, weights, True, attend))
    adam = torch.optim.Adam(weights, LEARN_RATE, fused=True, capturable=job.device == "cuda")
    first_loss: list[float] = []

    def run() -> Tensors:
        adam.zero_grad()
        cost = function(x, weights)
        torch.autograd.backward(cost)
        adam.step()
        if not first_loss:
            first_loss.append(float(cost.detach()))
        return (cost.detach(),)

    def error(out: Tensors) -> float:
        """The timed step's mask is unknown, so its loss must only fall. The error is that
        of the same arithmetic run eagerly without dropout, on a short part of the input.
        """
        part = x[:1, :512] if job.family == "transformer" else x
        plain = models.masked_attention(job.size | {"length": part.shape[1]} if "length" in job.size else {}, job.device)
        exact = [w.detach().double().requires_grad_() for w in weights]
        if not float(out[0]) < first_loss[0]:
            raise ValueError(f"the loss went from {first_loss[0]} to {float(out[0])}")
        got = torch.autograd.grad(loss(part, weights, False, plain), weights)
        want = torch.autograd.grad(loss(part.double(), exact, False, plain), exact)
        return max(float((g - w).norm() / w.norm()) for g, w in zip(got, want, strict=True))

    return Problem(run, error)


def event_times(graph: torch.cuda.CUDAGraph, count: int) -> list[float]:
    cache = torch.empty(FLUSH_BYTES, dtype=torch.uint8, device="cuda")
    pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
    for start, end in pairs:
        cache.zero_()
        start.record()
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    del cache
    torch.cuda.empty_cache()
    return [start.elapsed_time(end) / 1e3 for start, end in pairs]


def tune_alone(job: Job) -> Callable[[], float]:
    """Makes the compiler's own timings take turns with other jobs. The result gives the seconds spent waiting."""
    measure, waited = benchmarker.benchmark_gpu, [0.0]

    def in_turn(*args: object, **options: object) -> object:
        start = time.perf_counter()
        with job.alone():
            waited[0] += time.perf_counter() - start
            return measure(*args, **options)

    benchmarker.benchmark_gpu = in_turn
    return lambda: waited[0]


def prepare_on_gpu(job: Job, build: Callable[[Job], Problem]) -> Prepared:
    """Records a run as a CUDA graph, so that Python's time does not count."""
    stream, graph, waited = torch.cuda.Stream(), torch.cuda.CUDAGraph(), tune_alone(job)
    with torch.cuda.stream(stream):
        problem = build(job)
        first_s = seconds_of(lambda: (problem.run(), torch.cuda.synchronize())) - waited()
        for _ in range(WARMUPS):
            problem.run()
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        with torch.cuda.graph(graph, stream=stream):
            out = problem.run()
        peak_bytes = torch.cuda.max_memory_allocated()
        graph.replay()
        error = problem.error(out)
    torch.cuda.synchronize()
    torch.cuda.empty_cache()

    # A graph does not keep the tensors that it reads alive.
    def timed(_operands: Problem = problem) -> float:
        return median_time(job, lambda count: event_times(graph, count))

    return Prepared(error, first_s, peak_bytes, timed)


def prepare(job: Job) -> Prepared:
    torch.manual_seed(1)
    torch.set_num_threads(job.threads)
    torch.set_float32_matmul_precision("high" if job.precision == "tf32" else "highest")
    build = {"residual": residual, "gated": gated, "gated_fp8": gated_fp8, "attention": attention}.get(job.family, whole_model)
    if job.device == "cuda":
        return prepare_on_gpu(job, build)
    problem = build(job)
    first_s = seconds_of(problem.run)
    error = problem.error([problem.run() for _ in range(WARMUPS)][-1])
    return Prepared(error, first_s, 0, lambda: median_time(job, lambda count: [seconds_of(problem.run) for _ in range(count)]))
