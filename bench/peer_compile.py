"""How every PyTorch peer is compiled, tuned and recorded."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, ParamSpec, TypeVar

import torch
from torch._inductor import config as inductor
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.runtime.benchmarking import benchmarker
from torch._inductor.runtime.compile_tasks import _set_triton_ptxas_path

from peer_job import FLUSH_BYTES, Job, seconds_of

P = ParamSpec("P")
R = TypeVar("R")

HEAD_START_CYCLES = 4_000_000  # 2 ms, in which the host queues several runs

waits: list[float] = []  # the seconds of each wait for another job's tuning


def storage_type(job: Job) -> torch.dtype:
    return torch.bfloat16 if job.precision in ("bf16", "fp8") else torch.float32


def synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def configure(job: Job) -> None:
    """Also makes the compiler's own timings take turns with other jobs."""
    torch.manual_seed(1)
    torch.set_num_threads(job.threads)
    torch.set_float32_matmul_precision("high" if job.precision == "tf32" else "highest")
    torch.backends.cudnn.allow_tf32 = job.precision != "native"
    if job.device != "cuda":
        return
    # Or only Inductor's workers use PyTorch's ptxas, and this process compiles each of their kernels again under another key.
    _set_triton_ptxas_path()
    # A cached graph that bundles its kernels forgets what coordinate descent found for them.
    inductor.bundle_triton_into_fx_graph_cache = False
    torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be recorded
    measure, new_events = benchmarker.benchmark_gpu, benchmarker.get_event_pairs

    def in_turn(run: Callable[[], object], *args: object, **options: object) -> object:
        run()  # a first call may take seconds to load a library or a kernel, which no other job should wait for
        torch.cuda.synchronize()
        start = time.perf_counter()
        with job.alone():
            waits.append(time.perf_counter() - start)
            return measure(run, *args, **options)

    def after_head_start(count: int) -> object:
        """The tuner calls it before each timed loop. On a busy host it would otherwise time the launches, not the kernel."""
        pairs = new_events(count)
        torch.cuda._sleep(HEAD_START_CYCLES)
        return pairs

    benchmarker.benchmark_gpu, benchmarker.get_event_pairs = in_turn, after_head_start
    if job.peer == "max-autotune":
        AsyncCompile.wait_pool_ready()  # until then candidates compile in threads, which hold up a tuner's launches


@contextmanager
def on_card(job: Job) -> Iterator[None]:
    """Keeps work that is not timed away from the tuners, and leaves the memory that it has freed to others."""
    with job.beside_others():
        yield
        synchronize()
        torch.cuda.empty_cache()


def compiled(job: Job, function: Callable[P, R], decodes: bool = False) -> Callable[P, R]:
    """The max-autotune mode always has coordinate descent. Neither mode records a CUDA graph, since Recording does."""
    if job.peer == "eager":
        return function
    tunes = job.peer == "max-autotune"
    options: dict[str, str | int | bool] = {"max_autotune": tunes, "coordinate_descent_tuning": tunes or decodes}
    if decodes:
        options["realize_reads_threshold"] = 1  # or each block of a matmul of one row computes the norm and the gate again
    result: Callable[P, R] = torch.compile(function, options=options, fullgraph=True, dynamic=False)
    return result


def first_seconds(run: Callable[[], object]) -> float:
    waits.clear()
    return seconds_of(run) + seconds_of(synchronize) - sum(waits)


class Recording(Generic[R]):
    """A run that is warm already, as a CUDA graph, so that Python's time does not count."""

    def __init__(self, run: Callable[[], R]) -> None:
        self.run = run  # a graph does not keep the tensors that it reads alive
        self.graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        with torch.cuda.graph(self.graph, stream=torch.cuda.current_stream()):
            self.result = run()
        self.peak_bytes: int = torch.cuda.max_memory_allocated()

    def replay(self) -> R:
        self.graph.replay()
        return self.result

    def event_times(self, count: int) -> list[float]:
        """The seconds of each of some runs, with a cold L2 cache."""
        cache = torch.empty(FLUSH_BYTES, dtype=torch.uint8, device="cuda")
        pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
        for start, end in pairs:
            cache.zero_()
            start.record()
            self.graph.replay()
            end.record()
        torch.cuda.synchronize()
        del cache
        torch.cuda.empty_cache()
        return [start.elapsed_time(end) / 1e3 for start, end in pairs]
