"""The peer's ONNX files: in float, and through ONNX Runtime's quantizer with the settings that suit each model."""

import re
import shutil
import tempfile
from functools import partial
from pathlib import Path

import onnx
import torch
from int8_quantizers import decoding
from onnxruntime import quantization
from torch_pruning_peer import detection_head


class Reader(quantization.CalibrationDataReader):
    def __init__(self, split):
        self.images = split.batch(range(len(split))).inputs[0].copy()
        self.set_range(0, len(self))

    def __len__(self):
        return len(self.images)

    def set_range(self, start_index, end_index):
        self.rest = ({"input": image[None]} for image in self.images[start_index:end_index])

    def get_next(self):
        return next(self.rest, None)


def static(source, out, dataset, method, count):
    """Unsigned activations and per-channel weights. A detector's decoding stays in float."""
    graph = onnx.load(source).graph
    tail = decoding(graph) if dataset.task.boxes else []
    floats = [node.name for node in graph.node if any(re.match(one, node.name) for one in tail)]
    quantization.quantize_static(
        source,
        out,
        Reader(dataset.train.sample(min(count, len(dataset.train) // 8 * 8), 0)),
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
        calibrate_method=quantization.CalibrationMethod[method],
        nodes_to_exclude=floats,
        extra_options={"CalibStridedMinMax": 8},
    )


def dynamic(source, out, _):
    """What ONNX Runtime advises for transformers."""
    quantization.quantize_dynamic(source, out, op_types_to_quantize=["MatMul"], per_channel=True)


FORMS = {
    "fp32": lambda source, out, _: shutil.copy(source, out),
    "minmax": partial(static, method="MinMax", count=128),
    "percentile": partial(static, method="Percentile", count=64),
    "dynamic": dynamic,
}


def pool_means(path):
    """timm's squeeze-and-excite takes a mean, for which ONNX Runtime leaves its fast layout. For a pool it does not."""
    model = onnx.load(path)
    for node in model.graph.node:
        settings = {one.name: onnx.helper.get_attribute_value(one) for one in node.attribute}
        if node.op_type == "ReduceMean" and settings == {"axes": [2, 3], "keepdims": 1}:
            node.op_type = "GlobalAveragePool"
            node.ClearField("attribute")
    onnx.save(model, path)


def write_forms(model, dataset, forms, stem):
    model.eval().to("cpu", memory_format=torch.contiguous_format)
    if head := detection_head(model):
        head.export, head.shape = True, None
    example = torch.zeros(1, 3, *dataset.preprocess.image.size)
    paths = [stem.with_name(f"{stem.name}-{form}.onnx") for form in forms]
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        plain, tidy = Path(scratch, "plain.onnx"), Path(scratch, "tidy.onnx")
        torch.onnx.export(model, (example,), plain, dynamo=False, opset_version=17, input_names=["input"])
        pool_means(plain)
        quantization.quant_pre_process(plain, tidy, skip_symbolic_shape=True)
        for form, path in zip(forms, paths, strict=True):
            FORMS[form](tidy, path, dataset)
    return paths
