"""What the peers of every framework share."""

import fcntl
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

DROPOUT = 0.1
FLUSH_BYTES = 256 << 20
WARMUPS = 3


@dataclass(frozen=True)
class Job:
    """One peer on one case. The Go program defines the cases, and sends their sizes."""

    case: str
    mode: str  # "forward" or "train"
    peer: str
    family: str
    size: dict[str, int]
    device: str  # "cuda" or "cpu"
    precision: str  # "bf16", "fp8", "tf32" or "native"
    threads: int
    budget_s: float  # for timing
    lock: str

    @property
    def train(self) -> bool:
        return self.mode == "train"

    def runs(self, seconds: float) -> int:
        """The number of timed runs, by the same rule as for fusegraph."""
        return min(max(int(self.budget_s / (seconds + 1e-4)), 5), 200)

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Keeps other jobs from tuning meanwhile: a tuner that shares the card picks poor kernels."""
        with open(self.lock, "w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield


@dataclass(frozen=True)
class Prepared:
    """A peer that has compiled, and whose result is checked."""

    error: float  # relative to float64
    first_s: float  # from the first call to its result
    peak_bytes: int  # 0 if unknown
    time: Callable[[], float]  # the median seconds of a run


def seconds_of(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def median_time(job: Job, times: Callable[[int], list[float]]) -> float:
    """times(n) runs n times, and gives the seconds of each."""
    return statistics.median(times(job.runs(min(times(WARMUPS)))))
