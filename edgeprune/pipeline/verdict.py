"""Whether a build met its goal, and if not what would."""

import math

from edgeprune.recipe import Recipe
from edgeprune.records import Check, Stage

CLEARLY_SLOWER = 1.1


def checks(recipe: Recipe, stages: list[Stage]) -> list[Check]:
    baseline, quantized, final = stages[0], stages[1], stages[-1]
    found = []
    if (allowed := recipe.allowed_drop) is not None:
        drop = baseline.accuracy.value - final.accuracy.value
        detail = f"{drop:.2f} points of {final.accuracy.metric} lost, with {allowed:g} allowed."
        if not (passed := drop <= allowed + 1e-9):
            quantizing = baseline.accuracy.value - quantized.accuracy.value > allowed
            remedy = "a wider --precision" if quantizing else "more training or a milder goal"
            detail += f" --max-drop {math.ceil(drop * 10) / 10:g} would pass; else try {remedy}."
        found.append(Check(name="accuracy", passed=passed, detail=detail))
    if final.latency is None or quantized.latency is None:
        return found
    measured = final.latency.basis == "measured"
    speedup, ms = quantized.latency.ms / final.latency.ms, final.latency.ms
    if recipe.speedup is not None:
        unlike = f" (in {quantized.precision.upper()})" if quantized.precision != final.precision else ""
        reached = f"{speedup:.2f}x the unpruned speed{unlike}, with {recipe.speedup:g}x asked"
        found.append(
            _speed_check(
                speedup >= recipe.speedup, measured, reached, f"--speedup {math.floor(speedup * 98) / 100:g}"
            )
        )
    if recipe.latency_ms is not None:
        reached = f"{ms:.3g} ms, with {recipe.latency_ms:g} allowed"
        found.append(
            _speed_check(ms <= recipe.latency_ms, measured, reached, f"--latency-ms {ms * 1.02:.3g}")
        )
    if recipe.ratio and (final.latency.low_ms or 0) > CLEARLY_SLOWER * (
        quantized.latency.high_ms or math.inf
    ):
        detail = f"Pruning made it slower: {ms:.3g} ms against {quantized.latency.ms:.3g}. --speedup times the widths."
        found.append(Check(name="speed", passed=False, detail=detail))
    return found


def _speed_check(met: bool, measured: bool, reached: str, option: str) -> Check:
    if not measured:
        return Check(name="speed", passed=None, detail=f"Estimated at {reached}. Measure it with --host.")
    return Check(name="speed", passed=met, detail=f"{reached}." + ("" if met else f" {option} would pass."))
