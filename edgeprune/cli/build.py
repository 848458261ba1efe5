"""`edgeprune build`"""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from edgeprune.cli import options as shared
from edgeprune.cli.options import option

if TYPE_CHECKING:
    from edgeprune.records import Report


def command(
    recipe: Annotated[
        str | None, Argument(help="Options as TOML keys.", show_default="edgeprune.toml")
    ] = None,
    model: shared.Model = None,
    data: shared.Data = None,
    target: shared.Target = None,
    host: shared.Host = None,
    out: Annotated[str | None, option("DIR", "Where the results go.", "edgeprune-build")] = None,
    max_drop: Annotated[
        float | None,
        option(
            "POINTS",
            "Goal: the fastest model within this. With another goal, a check.",
            "1, or 10 as a check",
        ),
    ] = None,
    speedup: Annotated[
        float | None, option("X", "Goal: over the unpruned model at the same precision.")
    ] = None,
    latency_ms: Annotated[float | None, option("MS", "Goal: the median latency on the target.")] = None,
    ratio: Annotated[
        float | None, option("FRACTION", "Goal: remove this fraction of channels; 0 only quantizes.")
    ] = None,
    time_budget: shared.TimeBudget = None,
    epochs: Annotated[float | None, option("N", "Fine-tune this long instead; 0 skips it.")] = None,
    plan: Annotated[str | None, option("FILE", "Repeat the build that wrote this plan.json.")] = None,
    allow_missing_classes: Annotated[
        bool | None,
        Option("--allow-missing-classes", help="Let pruning lose the classes that the data lack."),
    ] = None,
    allow_gain: Annotated[
        bool | None, Option("--allow-gain", help="Accept a result that scores far above the baseline.")
    ] = None,
    precision: Annotated[str | None, option("NAME", "auto, int8, fp16 or fp32.", "auto")] = None,
    keep_float: Annotated[list[str] | None, option("PATTERN", "Layers not to quantize. Repeatable.")] = None,
    batch_size: Annotated[int | None, option("N", "The deployed model's batch size.", "1")] = None,
    previews: Annotated[
        bool | None, Option(help="Put four images of val, and samples' names, in the report.")
    ] = None,
    weights: shared.Weights = None,
    input_size: shared.InputSize = None,
    mean: shared.Mean = None,
    std: shared.Std = None,
    resize_mode: shared.ResizeMode = None,
    crop_fraction: shared.CropFraction = None,
    interpolation: shared.Interpolation = None,
    colour: shared.Colour = None,
    preprocess: shared.Preprocess = None,
    classes: shared.Classes = None,
    task: shared.Task = None,
    ignore_index: shared.IgnoreIndex = None,
    metric: shared.Metric = None,
    loss: shared.Loss = None,
    allow_pickle: shared.AllowPickle = None,
    seed: shared.Seed = None,
    distributed: shared.Distributed = None,
    exclude: Annotated[list[str] | None, option("PATTERN", "Layers not to prune. Repeatable.")] = None,
    cap: Annotated[
        list[str] | None, option("PATTERN=FRACTION", "The most that layers may lose. Repeatable.")
    ] = None,
    resize: Annotated[bool | None, Option(help="Let a search shrink the image inside the model.")] = None,
    importance: Annotated[str | None, option("NAME", "obs, taylor, l1, l2, bn or random.", "obs")] = None,
    bn_sparsity_epochs: Annotated[
        float | None, option("N", "First train BatchNorm scales towards zero.")
    ] = None,
    scope: Annotated[
        str | None, option("NAME", "local (each layer) or global (one threshold).", "local")
    ] = None,
    rounds: Annotated[int | None, option("N", "Reach the ratio or sparsity in steps.", "1")] = None,
    repair: Annotated[str | None, option("NAME", "Before training: refit, bn or none.", "refit")] = None,
    distill_weight: Annotated[
        float | None, option("FRACTION", "Labels get the rest of the loss.", "0.4")
    ] = None,
    unlabelled: Annotated[str | None, option("DIR", "Further images, with no labels, to distil on.")] = None,
    temperature: Annotated[float | None, option("T", "Softens class scores in distillation.", "2")] = None,
    sparsity: Annotated[str | None, option("FRACTION", "Zero this fraction of the weights, or 2:4.")] = None,
) -> None:
    """Prune, fine-tune, quantize and measure a model for a target."""
    options = dict(locals())
    from edgeprune import progress
    from edgeprune.pipeline import launch
    from edgeprune.pipeline.verbs import build

    with progress.showing():
        report = build(**options)
    if not launch.helps(report.recipe["distributed"]):
        finish(report)


def finish(report: "Report") -> None:
    """Print the summary, and exit with the verdict."""
    from edgeprune.cli.tables import print_lines, print_table
    from edgeprune.report import summary

    print_lines(report.notes)
    print_table(*summary.table(report))
    print_lines([*summary.verdict(report), f"The results are in {report.folder}."])
    raise Exit(0 if report.passed else 1)
