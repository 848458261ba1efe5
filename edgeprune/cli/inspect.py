"""`edgeprune inspect`"""

from edgeprune.cli import options as shared


def command(
    model: shared.Model,
    weights: shared.Weights = None,
    input_size: shared.InputSize = None,
    allow_pickle: shared.AllowPickle = None,
) -> None:
    """Show the layers, the channel groups, and what is frozen and why."""
    from edgeprune.cli.tables import print_lines, print_table
    from edgeprune.pipeline.inspection import inspect

    layers, groups, blocks = inspect(
        model=model, weights=weights, input_size=input_size, allow_pickle=allow_pickle
    )
    total = sum(layer.macs for layer in layers)
    print_table(
        ("Layer", "Op", "In", "Out", "MACs", "Frozen, because it"),
        [
            (one.name, one.op, str(one.inputs), str(one.outputs), f"{one.macs / total:.1%}", one.frozen or "")
            for one in layers
        ],
    )
    print_table(
        ("Group", "Channels", "Removed in", "Outputs of"),
        [
            (str(n), str(one.width), f"{one.unit_width}s", ", ".join(one.layers))
            for n, one in enumerate(groups, 1)
        ],
    )
    frozen = sum(layer.frozen is not None for layer in layers)
    print_lines(
        [
            f"{total:,} MACs in {len(layers)} layers, {frozen} frozen; {len(groups)} groups; {len(blocks)} removable blocks."
        ]
    )
