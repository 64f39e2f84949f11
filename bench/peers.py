"""Times the peers of fusegraph's benchmark.

The Go program in this folder runs it. It reads a JSON list of jobs on standard
input, and prints one JSON line for each. Every job has its own process, so a
crash or a hang costs only that job. Jobs compile side by side, and are then
timed one at a time on an otherwise idle machine.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import cast

from peer_job import Job, Prepared

Findings = dict[str, float | str]

TIMING_LIMIT_S = {"cuda": 20.0, "cpu": 180.0}
# A prepared job holds gigabytes on the host and on the card until it is timed.
MOST_ALIVE = 20


def prepare(job: Job) -> Prepared:
    # Each process imports only its own framework.
    if job.peer in ("xla", "cudnn"):
        import peer_jax

        return peer_jax.prepare(job)
    import peer_torch

    return peer_torch.prepare(job)


def work(job: Job, pipe: Connection, folder: str) -> None:
    """Prepares a job, reports, and times it when told to."""
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # standard output is for results
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp(dir=folder)  # a first result starts from an empty cache
    if job.family != "transformer" and job.peer != "max-autotune":
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # a pool takes longer to start than these few kernels do
    try:
        peer = prepare(job)
        pipe.send({"error": peer.error, "first_s": peer.first_s, "peak_bytes": peer.peak_bytes})
        pipe.recv()
        pipe.send({"us": peer.time() * 1e6})
        pipe.recv()  # freeing a context would disturb the next job's timing
    except EOFError:
        pass
    except Exception as failure:  # noqa: BLE001 - whatever it is, the table names it
        traceback.print_exc()
        pipe.send({"failure": f"{type(failure).__name__}: {failure}".splitlines()[0][:200]})


@dataclass
class Worker:
    job: Job
    process: BaseProcess
    pipe: Connection
    findings: Findings = field(default_factory=dict)

    @classmethod
    def start(cls, job: Job, folder: str) -> "Worker":
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        process = context.Process(target=work, args=(job, theirs, folder))
        process.start()
        theirs.close()
        return cls(job, process, ours)

    def hear(self, seconds: float) -> bool:
        """Takes the worker's next report, and says whether it is still sound."""
        try:
            self.findings.update(self.pipe.recv() if self.pipe.poll(seconds) else {"failure": "timed out"})
        except (EOFError, OSError):
            self.findings["failure"] = "its process died"
        if "failure" in self.findings:
            self.process.kill()
            report(self.job, self.findings)
        return "failure" not in self.findings


def report(job: Job, findings: Findings) -> None:
    print(json.dumps({"case": job.case, "mode": job.mode, "by": job.peer, **findings}), flush=True)


def prepare_all(jobs: list[Job], at_once: int, limit_s: float, folder: str) -> list[Worker]:
    """Returns the workers that are ready within the limit."""
    deadline = time.monotonic() + limit_s
    waiting = list(jobs)
    busy: dict[Connection, Worker] = {}
    ready = []
    while (waiting or busy) and time.monotonic() < deadline:
        while waiting and len(busy) < at_once:
            worker = Worker.start(waiting.pop(0), folder)
            busy[worker.pipe] = worker
        for pipe in wait(list(busy), deadline - time.monotonic()):
            worker = busy.pop(cast(Connection, pipe))
            if worker.hear(0):
                ready.append(worker)
    ready += [worker for worker in busy.values() if worker.hear(0)]
    for job in waiting:
        report(job, {"failure": "not started within the time limit"})
    return ready


def run_all(jobs: list[Job], at_once: int, limit_s: float, folder: str) -> float:
    """Prepares the jobs and then times each. Returns the seconds that preparing took."""
    start = time.monotonic()
    try:
        ready = prepare_all(jobs, at_once, limit_s, folder)
        took = time.monotonic() - start
        print(f"{len(ready)} of {len(jobs)} peers ready after {took:.0f} s", file=sys.stderr)
        for worker in ready:
            with contextlib.suppress(OSError):  # hear reports a dead worker
                worker.pipe.send("time")
            if worker.hear(TIMING_LIMIT_S[worker.job.device]):
                report(worker.job, worker.findings)
        return took
    finally:
        for child in multiprocessing.active_children():
            child.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="how many jobs compile at once")
    parser.add_argument("--limit", type=float, default=600, help="seconds allowed for compiling them all")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        jobs = [Job(**fields, lock=os.path.join(folder, "lock")) for fields in json.load(sys.stdin)]
        # Slow compilations go together, so that few cores wait for them.
        jobs.sort(key=lambda job: (job.family != "transformer", job.peer not in ("max-autotune", "flex"), job.mode != "train"))
        left_s = options.limit
        for first in range(0, len(jobs), MOST_ALIVE):
            left_s -= run_all(jobs[first : first + MOST_ALIVE], options.jobs, left_s, folder)


if __name__ == "__main__":
    main()
