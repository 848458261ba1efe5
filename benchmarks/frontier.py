"""Accuracy against latency: edgeprune beside the tuned peer, with equal time and cores for each build.

    python benchmarks/frontier.py DATA_ROOT OUT [WORKLOAD ...] [--seconds S] [--jobs N] [--cores C] [--only STAGE,...]

DATA_ROOT holds imagenette, cifar10 and cifar100 as class folders, and bccd. What OUT already holds is not repeated.
Needs `pip install torch-pruning ultralytics`. The stages, of which all but the first need the first:

    baselines  trains the dense models that have no published weights, and scores every dense model
    rates      tunes the peer's learning rate, and whether BatchNorm is frozen, by short trials
    peer       bisects the peer's ladder of settings for the accuracy goal; needs rates
    ours       runs `edgeprune build`
    untrained  the peer with no pruning or training, at each of a few resolutions
    report     times each workload's files side by side; needs only OUT/*/*.json and OUT/*/*.onnx
"""

import argparse
import json
import math
import os
import sys
from pathlib import Path

import job_queue
from frontier_workloads import MAX_DROP, WORKLOADS, point_name

STAGES = ("baselines", "rates", "peer", "ours", "untrained", "report")
SLACK_SECONDS = 240  # For starting and scoring, before a job is taken to hang.


def next_rung(rungs, folder, builds):
    """The first rung of the bisection that is not built yet, or None after that many builds."""
    goal = json.loads((folder / "dense.json").read_text())["score"] - MAX_DROP
    low, high = 0, len(rungs)
    for _ in range(builds):
        if low == high:
            break
        middle = (low + high) // 2
        path = folder / f"{point_name(*rungs[middle])}.json"
        if not path.exists():
            return middle
        holds = max(json.loads(path.read_text())["scores"].values()) >= goal
        low, high = (middle + 1, high) if holds else (low, middle)
    return None


def steps(name, args):
    """Each step of a workload whose inputs exist, as its stage, its result's name, its seconds and its argument."""
    workload, folder = WORKLOADS[name], args.out / name
    if not (folder / "dense.json").exists():
        yield "baselines", "dense", args.baseline_seconds, 0
        return
    yield "ours", "ours", args.seconds, 0
    for size in workload.untrained:
        yield "untrained", point_name(size), 0, size
    rungs = workload.rungs[: args.rungs]
    if workload.rates and not (folder / "rates.json").exists():
        yield "rates", "rates", args.trial_seconds, len(rungs) // 2
    elif workload.rates and (rung := next_rung(rungs, folder, args.peer_builds)) is not None:
        yield "peer", point_name(*rungs[rung]), args.seconds, rung


def ready(args):
    """In the order of the stages, which puts the longest chains of jobs first."""
    found = [(name, *step) for name in args.workloads for step in steps(name, args) if step[0] in args.only]
    for name, stage, stem, seconds, argument in sorted(found, key=lambda step: STAGES.index(step[1])):
        result, script = args.out / name / f"{stem}.json", Path(__file__).with_name("frontier_jobs.py")
        command = [sys.executable, script, stage, name, args.data_root, result, seconds, argument]
        repeats = 2 * len(WORKLOADS[name].rates) if stage == "rates" else 1
        yield job_queue.Job(command, result, 1.25 * repeats * seconds + SLACK_SECONDS)


def arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data_root", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--seconds", type=float, default=180, help="for each build, ours or the peer's")
    parser.add_argument("--jobs", type=int, help="at a time; by default as many as the cores allow")
    parser.add_argument("--cores", type=int, default=2, help="for each job")
    parser.add_argument("--only", type=lambda text: text.split(","), default=STAGES, metavar="STAGE,...")
    parser.add_argument("--peer-builds", type=int, default=3, help="for each workload, with those in OUT")
    parser.add_argument(
        "--rungs", type=int, help="of the peer's ladder; a CPU can train only the mildest few"
    )
    parser.add_argument("--trial-seconds", type=float, default=12, help="for each of the peer's rates")
    parser.add_argument(
        "--baseline-seconds", type=float, default=math.inf, help="shortens a baseline's schedule to fit"
    )
    args = parser.parse_intermixed_args()
    if unknown := {*args.workloads} - {*WORKLOADS} | {*args.only} - {*STAGES}:
        parser.error(f"no such workload or stage: {', '.join(sorted(unknown))}")
    args.workloads = args.workloads or list(WORKLOADS)
    return args


def main(args):
    os.environ["YOLO_OFFLINE"] = "true"
    failed = []
    if {*args.only} - {"report"}:
        failed = job_queue.run_all(lambda: ready(args), job_queue.core_sets(args.jobs, args.cores))
        for name in args.workloads:
            for stage, *_ in steps(name, args):
                if stage in ("baselines", "rates") and (stage == "baselines" or "peer" in args.only):
                    print(f"{name} waits for the stage '{stage}'.")
    if "report" in args.only:
        from frontier_report import report

        report(args.out, args.workloads)
    if failed:
        sys.exit(f"Failed: {', '.join(str(job.log) for job in failed)}")


if __name__ == "__main__":
    main(arguments())
