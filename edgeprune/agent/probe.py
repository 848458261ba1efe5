"""Which of the packages that a runtime needs are on the device, and which GPU they see."""

import importlib
from typing import Optional

from . import board
from .nvml import Card
from .wire import Json

PACKAGES = {
    "onnxruntime": ("numpy", "onnxruntime"),
    "tensorrt": ("numpy", "tensorrt", "pycuda"),
    "tensorrt-rtx": ("numpy", "tensorrt_rtx", "pycuda"),
}


def probe(runtime: str) -> Json:
    facts: Json = dict(board.describe(), versions={}, errors={}, gpu=None)
    for name in PACKAGES[runtime]:
        try:
            package = importlib.import_module(name)
            facts["versions"][name] = package.VERSION_TEXT if name == "pycuda" else package.__version__
        except Exception as error:  # a broken install can raise anything
            facts["errors"][name] = str(error)
    if "pycuda" in facts["versions"]:
        try:
            facts["gpu"] = _gpu(runtime == "tensorrt" and "tensorrt" in facts["versions"])
        except Exception as error:  # no driver, a driver too old, or no GPU
            facts["errors"]["gpu"] = str(error)
    elif runtime != "onnxruntime" and not board.has_nvidia_gpu():
        facts["errors"] = dict(gpu="no NVIDIA driver is loaded", **facts["errors"])
    return facts


def card(gpu: Optional[Json]) -> Optional[Card]:
    return Card(gpu["pci_bus_id"]) if gpu else None


def state(gpu: Optional[Json]) -> Json:
    settings, conditions = board.settings(), board.conditions()
    sensors = card(gpu)
    if sensors:
        settings = dict(sensors.settings(), **settings)
        conditions.update(sensors.conditions())
    return {"settings": settings, "conditions": conditions}


def _gpu(count_dlas: bool) -> Json:
    from .cuda import describe_gpu
    from .tensorrt_api import TensorRT

    return dict(describe_gpu(), dla_cores=TensorRT("tensorrt").dla_cores() if count_dlas else 0)
