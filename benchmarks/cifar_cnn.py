"""A two-convolution network on CIFAR-10: train, halve, then load the result elsewhere and train it.

python benchmarks/cifar_cnn.py CIFAR10 OUT
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from common import build, edgeprune

RELOAD = """
import pathlib, sys, numpy as np, torch, edgeprune, edgeprune.data
net = edgeprune.load(sys.argv[1])
reference = np.load(sys.argv[1] + "/reference.npz")
x = torch.from_numpy(reference["input_0"])
ours, deployed = net(x).detach().numpy(), reference["output_0"]
print(f"loaded against the deployed model: {np.linalg.norm(ours - deployed) / np.linalg.norm(ours):.1%} apart")
dataset = edgeprune.data.open_for_model(sys.argv[2], pathlib.Path(sys.argv[1]), [tuple(x.shape)])
batches = [(torch.from_numpy(b.inputs[0]), torch.from_numpy(b.labels)) for b in dataset.val.batches(500)]
print(f"loaded: top-1 {100 * torch.cat([net(x).argmax(1) == y for x, y in batches]).float().mean():.2f}")
optimizer, (x, y), losses = torch.optim.Adam(net.train().parameters(), 1e-3), batches[0], []
for _ in range(20):
    optimizer.zero_grad()
    loss = torch.nn.functional.cross_entropy(net(x), y)
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
print(f"20 steps of Adam on one batch: loss {losses[0]:.2f} to {losses[-1]:.2f}")
"""

if __name__ == "__main__":
    images, out = (Path(word).resolve() for word in sys.argv[1:])
    factory = f"{Path(__file__).with_name('nets.py')}:two_convolutions"
    edgeprune("train", "--model", factory, "--data", images, "--epochs", 5, "--out", out / "trained")
    options = ("--model", out / "trained", "--data", images, "--target", "cpu")
    report = build(out / "built", *options, "--ratio", 0.5, "--epochs", 5)
    first, second, head = report.layers
    print(f"widths {first.width_after} and {second.width_after}, Linear input {head.inputs_after}")
    print(f"{report.final.accuracy.value / report.baseline.accuracy.value:.1%} of the baseline's top-1")
    print(f"pruned, in float: top-1 {report.stages[2].accuracy.value:.2f}", flush=True)
    with tempfile.TemporaryDirectory() as elsewhere:
        subprocess.run([sys.executable, "-c", RELOAD, out / "built", images], cwd=elsewhere, check=True)
