"""`edgeprune targets`"""


def command() -> None:
    """List the devices that a model can be built for."""
    from edgeprune.target import targets

    rows = [("NAME", "RUNTIME", "OPSET", "PRECISION/ALIGNMENT", "2:4", "DEVICE")]
    for target in targets():
        runtime = f"{target.runtime} {target.tensorrt_version or ''}"
        precisions = " ".join(f"{name}/{target.alignment[name]}" for name in target.precisions)
        sparsity = "yes" if target.sparsity else "no"
        rows.append((target.name, runtime, str(target.opset), precisions, sparsity, target.description))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
