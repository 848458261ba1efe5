"""The workloads of frontier.py, with the settings among which the peer chooses."""

from pathlib import Path
from typing import NamedTuple

MAX_DROP = 2
NETS = Path(__file__).with_name("nets.py")


class Workload(NamedTuple):
    model: str  # timm:NAME, or a factory in nets.py, which is trained first.
    data: str
    size: int
    ladder: str = ""  # The peer's settings from mild to harsh, each as working size and ratio.
    rates: tuple = ()  # Tried on the middle rung.
    untrained: tuple = ()  # The working sizes at which the peer only quantizes.
    round_to: int = 16
    forms: tuple = ("minmax",)  # Of peer_files.py. Each is a point on the peer's frontier.
    batch: int = 128
    least_area: float | None = 0.25  # Of a random crop. None shifts by whole pixels instead.
    baseline: tuple = ()  # Epochs and rate.
    held_out: bool = False
    options: tuple = ()  # For edgeprune.

    @property
    def rungs(self):
        return [(int(size), float(ratio)) for size, ratio in (one.split(":") for one in self.ladder.split())]

    @property
    def spec(self):
        return f"{NETS}:{self.model}" if self.baseline else self.model


MOBILE_LADDER = "144:0 128:0 128:0.15 128:0.3 112:0.35 112:0.5 96:0.6"
DEIT = "timm:deit_tiny_patch16_224.fb_in1k"
YOLO = Workload(
    "yolov8n",
    "bccd",
    320,
    ladder="288:0.2 256:0.3 224:0.45 192:0.55 192:0.7 160:0.75 128:0.8",
    rates=(5e-4, 1.5e-3, 4e-3),
    untrained=(320, 256),
    forms=("fp32", "minmax"),
    batch=32,
    baseline=(250, 3e-3),
)
WORKLOADS = {
    "resnet18": Workload(
        "timm:resnet18.a1_in1k",
        "imagenette",
        160,
        ladder="144:0.1 128:0.1 128:0.25 128:0.3 112:0.4 112:0.55 96:0.65",
        rates=(5e-4, 1.5e-3, 4e-3),
        untrained=(160, 144),
    ),
    "mobilenetv2": Workload(
        "timm:mobilenetv2_100.ra_in1k",
        "imagenette",
        160,
        ladder=MOBILE_LADDER,
        rates=(2e-4, 6e-4, 2e-3),
        untrained=(160, 144),
    ),
    "deit": Workload(
        DEIT,
        "imagenette",
        224,
        ladder="176:0.1 160:0.1 160:0.25 144:0.25 128:0.3 128:0.5 112:0.6",
        rates=(5e-5, 1.5e-4, 4e-4),
        untrained=(224, 192, 160),
        forms=("dynamic",),
    ),
    "resnet20": Workload(
        "resnet20",
        "cifar10",
        32,
        ladder="32:0.15 28:0 28:0.25 24:0 24:0.25 20:0.25 20:0.5",
        rates=(2e-3, 6e-3, 1.5e-2),
        untrained=(32,),
        batch=512,
        least_area=None,
        baseline=(60, 1e-2),
    ),
    "yolov8n": YOLO,
    "efficientnet": Workload(
        "timm:efficientnet_b0.ra_in1k",
        "imagenette",
        160,
        ladder=MOBILE_LADDER,
        rates=(2e-4, 6e-4, 2e-3),
        untrained=(160, 128),
        forms=("fp32", "percentile"),
        held_out=True,
    ),
    "cifar100": Workload(
        "resnet18_cifar100",
        "cifar100",
        64,
        ladder="64:0.1 64:0.2 64:0.3 64:0.4 64:0.5 64:0.62 48:0.7",
        rates=(1e-3, 3e-3, 8e-3),
        untrained=(64,),
        batch=256,
        least_area=0.5,
        baseline=(30, 3e-3),
        held_out=True,
    ),
    "yolov5n": YOLO._replace(model="yolov5n", held_out=True),
    "deit-no-resize": Workload(DEIT, "imagenette", 224, options=("--no-resize",)),
}


def point_name(size, ratio=None):
    return f"untrained-{size}" if ratio is None else f"peer-{size}-{ratio:.0%}".removesuffix("%")
