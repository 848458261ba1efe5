"""Runs commands a few at a time, each on cores of its own."""

import os
import signal
import subprocess
import time
from pathlib import Path
from typing import NamedTuple


class Job(NamedTuple):
    command: list
    result: Path  # The file that it writes last. Its log goes beside that.
    timeout_s: float

    @property
    def log(self):
        return self.result.with_suffix(".log")


class Running(NamedTuple):
    job: Job
    process: subprocess.Popen
    started: float

    def stop(self):
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()


def core_sets(count, cores):
    allowed = sorted(os.sched_getaffinity(0))
    count = count or max(len(allowed) // cores, 1)
    if count * cores > len(allowed):
        raise SystemExit(
            f"{count} jobs of {cores} cores do not fit in {len(allowed)}. Lower --jobs or --cores."
        )
    return [tuple(allowed[n * cores : (n + 1) * cores]) for n in range(count)]


def start(job, cores):
    job.log.parent.mkdir(parents=True, exist_ok=True)
    with job.log.open("w") as log:
        process = subprocess.Popen(
            list(map(str, job.command)),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            env={**os.environ, "OMP_NUM_THREADS": str(len(cores)), "PYTHONUNBUFFERED": "1"},
            start_new_session=True,
            preexec_fn=lambda: os.sched_setaffinity(0, cores),
        )
    return Running(job, process, time.monotonic())


def ended(running):
    """Whether it is over, which it then says. A job past its timeout is stopped."""
    job, seconds = running.job, time.monotonic() - running.started
    if running.process.poll() is None and seconds < job.timeout_s:
        return False
    running.stop()
    if job.result.exists():
        outcome = job.result.read_text()
    else:
        cause = "timed out" if seconds >= job.timeout_s else f"exit {running.process.returncode}"
        outcome = "\n    ".join(
            [f"FAILED ({cause})", *job.log.read_text(errors="replace").splitlines()[-15:]]
        )
    print(f"{job.result.parent.name}/{job.result.stem}, {seconds:.0f} s: {outcome}", flush=True)
    return True


def run_all(ready, slots):
    """`ready()` gives the jobs that can start now, the most urgent first. Returns those that failed."""
    running, tried = {}, {}
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        while True:
            running = {cores: one for cores, one in running.items() if not ended(one)}
            waiting = [job for job in ready() if job.result not in tried and not job.result.exists()]
            for cores, job in zip([one for one in slots if one not in running], waiting, strict=False):
                running[cores], tried[job.result] = start(job, cores), job
            if not running:
                return [job for job in tried.values() if not job.result.exists()]
            time.sleep(0.2)
    finally:
        for one in running.values():
            one.stop()
