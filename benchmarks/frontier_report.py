"""Times the files that frontier.py built, and prints its tables."""

import json
from statistics import geometric_mean

import numpy as np
from common import side_by_side
from frontier_workloads import MAX_DROP, WORKLOADS


def frontier(points):
    """The (score, ms) points that no other beats on both, least accurate first."""
    return sorted(p for p in points if not any(q != p and q[0] >= p[0] and q[1] <= p[1] for q in points))


def gain(point, rivals):
    """By the two rivals that do best, so that a further one never helps us. Past their ends, only a bound is known."""
    (score, latency), (scores, ms) = point, np.array(frontier(rivals)).T
    below, above = np.flatnonzero(scores <= score), np.flatnonzero(scores > score)
    pairs = [[low, high] for low in below for high in above] or [slice(None)]
    ratio = min(np.exp(np.interp(score, scores[pair], np.log(ms[pair]))) for pair in pairs) / latency
    return float(ratio), "under " if score < scores[0] else "over " if score > scores[-1] else ""


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    print("", *(f"| {' | '.join(map(str, line))} |" for line in lines), sep="\n", flush=True)


def scored_files(folder):
    """Each file's score and the facts of its build, by its name."""
    found = {}
    for path in sorted(folder.glob("*.json")):
        facts = json.loads(path.read_text())
        for name, score in facts.get("scores", {}).items():
            if (folder / name).exists():
                found[name] = score, facts
            else:
                print(f"{folder / name} is missing, and is left out.")
    return found


def compare(folder):
    """Print a workload's points. Returns its row of the summary and its gain, each None where there is none."""
    dense, files = json.loads((folder / "dense.json").read_text()), scored_files(folder)
    ms = side_by_side({name: folder / name for name in files}, seconds=1) if files else {}
    rows = [["dense", f"{dense['score']:.2f}", "", "", dense.get("epochs", "")]]
    for name, (score, facts) in files.items():
        figures = f"{score:.2f}", f"{ms[name]:.3f}", f"{facts['seconds']:.0f}", facts.get("epochs", "")
        rows.append([name.removesuffix(".onnx"), *figures])
    table([folder.name, dense["metric"], "ms", "Seconds", "Epochs"], rows)
    if "ours.onnx" not in files:
        return None, None
    score, ours = files.pop("ours.onnx")
    rivals = [(theirs, ms[name]) for name, (theirs, _) in files.items()]
    found = gain((score, ms["ours.onnx"]), rivals) if rivals else None
    row = [folder.name, f"{dense['score']:.2f}", f"{score:.2f}", f"{ms['ours.onnx']:.3f}"]
    row += [
        f"{ours['seconds']:.0f}",
        ours["exit"],
        "yes" if dense["score"] - score <= MAX_DROP + 1e-9 else "no",
    ]
    row += [f"{found[1]}{found[0]:.2f}x" if found else ""]
    return [*row, f"{ours['over_quantized']:.2f}x" if ours["over_quantized"] else ""], found


def set_row(title, names, gains):
    found = [gains[name] for name in names if gains.get(name)]
    if not found:
        return [title, f"0 of {len(names)}", "", ""]
    ratios, bounds = [ratio for ratio, _ in found], {bound for _, bound in found} - {""}
    bound = "about " if len(bounds) > 1 else "".join(bounds)
    least = f"{min(found)[1]}{min(ratios):.2f}x"
    return [title, f"{len(found)} of {len(names)}", f"{bound}{geometric_mean(ratios):.2f}x", least]


def report(out, names):
    results = {name: compare(out / name) for name in names if (out / name / "dense.json").exists()}
    header = ["Workload", "Dense", "edgeprune", "ms", "Seconds", "Exit", "Goal held", "Over the peer"]
    table([*header, "Over quantizing alone"], [row for row, _ in results.values() if row])
    gains = {name: found for name, (_, found) in results.items()}
    rows = [
        set_row(
            title, [name for name, one in WORKLOADS.items() if one.ladder and one.held_out == held], gains
        )
        for title, held in (("Development", False), ("Held out", True))
    ]
    table(["Set", "Workloads", "Geometric mean over the peer", "Least"], rows)
    print("\n'Over' and 'under' mark bounds: our score is above, or below, all of the peer's frontier.")
