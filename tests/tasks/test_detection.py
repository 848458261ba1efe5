import numpy as np
import pytest
import torch
import torchvision
from torchvision.models import detection

from edgeprune.data import Boxes, Task
from edgeprune.models.detectors import adapt
from edgeprune.tasks.detection import detections
from edgeprune.tasks.precision import mean_average_precision
from edgeprune.training.boxes import BoxMatch
from edgeprune.training.distillation import output_match


def yolo_output(seed, samples=1, anchors=200):
    random = np.random.default_rng(seed)
    parts = [
        random.uniform(low, high, (samples, count, anchors))
        for low, high, count in ((30, 70, 2), (10, 40, 2))
    ]
    return np.concatenate([*parts, random.uniform(0.05, 0.95, (samples, 3, anchors))], 1).astype(np.float32)


@pytest.mark.parametrize("seed", range(5))
def test_suppression_is_torchvisions(seed):
    output, boxes = yolo_output(seed), Boxes(layout="yolo", class_count=3, nms_iou=0.5, max_count=1000)
    corners = torchvision.ops.box_convert(torch.tensor(output[0, :4].T), "cxcywh", "xyxy").repeat(3, 1)
    scores, classes = torch.tensor(output[0, 4:]).flatten(), torch.arange(3).repeat_interleave(200)
    kept = torchvision.ops.batched_nms(corners, scores, classes, 0.5)
    wanted = torch.column_stack([classes, corners, scores])[kept]
    np.testing.assert_allclose(detections(boxes, [output], (100, 100))[0], wanted, atol=1e-4)


def small_ssd():
    return detection.ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=3, topk_candidates=5000)


def small_retinanet():
    backbone = torch.nn.Conv2d(3, 8, 16, 16)
    backbone.out_channels = 8
    anchors = detection.anchor_utils.AnchorGenerator(((32, 64),), ((0.5, 1.0),))
    return detection.RetinaNet(
        backbone, 3, 96, anchor_generator=anchors, score_thresh=0.001, topk_candidates=5000
    )


@pytest.mark.parametrize("make", [small_ssd, small_retinanet])
@torch.no_grad()
def test_decoding_outside_the_model_gives_torchvisions_detections(make):
    torch.manual_seed(0)
    model = make()
    for part in model.modules():
        if isinstance(part, torch.nn.BatchNorm2d):
            part.momentum = 1
        elif isinstance(part, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(part.weight, nonlinearity="linear")
    adapted = adapt(model, None, ())
    size, mean, std = (adapted.settings[key] for key in ("size", "mean", "std"))
    images = torch.rand(4, 3, *size)
    inputs = torchvision.transforms.functional.normalize(images, mean, std)
    adapted.module.train()(inputs)
    outputs = [output.numpy() for output in adapted.module.eval()(inputs[:1]).values()]
    ours, (theirs,) = detections(adapted.known.boxes, outputs, size)[0], model.eval()([images[0]])
    wanted = torch.column_stack([theirs["labels"], theirs["boxes"], theirs["scores"]])
    np.testing.assert_allclose(ours[:30], wanted[:30], atol=0.02)


def test_map_is_what_the_definition_gives():
    truth = np.array(
        [[0, 0, 0, 100, 100, 0], [1, 0, 0, 100, 100, 0], [1, 200, 0, 300, 100, 1], [-1] * 6], float
    )
    # An IoU of 0.72 passes five of the ten thresholds. A hit on a crowd is neither right nor wrong.
    found = np.array([[1, 200, 0, 300, 100, 0.95], [0, 0, 0, 72, 100, 0.9], [1, 0, 0, 100, 100, 0.8]])
    points, count, _ = mean_average_precision([(found, truth)] * 20)
    assert count == 20 and points == pytest.approx(75)
    assert mean_average_precision([(found[:0], truth)] * 3)[0].mean() == 0


def test_the_folds_average_to_the_whole_and_show_its_spread():
    truth = np.array([[0, 0, 0, 10, 10, 0]], float)
    hit, miss = np.array([[0, 0, 0, 10, 10, 0.9]]), np.empty((0, 6))
    points, *_ = mean_average_precision([(hit if n % 2 else miss, truth) for n in range(32)])
    assert points.mean() == pytest.approx(50.5, abs=0.01) and points.std() == pytest.approx(50)


def test_the_probe_has_the_curvature_of_the_loss():
    torch.manual_seed(0)
    outputs = torch.tensor(yolo_output(0, 2000, 12)).requires_grad_()
    match, step = BoxMatch(Boxes(layout="yolo", class_count=3), [outputs.detach()]), torch.randn(7, 12)
    step *= torch.tensor([0.2] * 4 + [0.01] * 3)[:, None]
    (gradient,) = torch.autograd.grad(match.probe([outputs]), outputs)
    loss = match.loss([outputs.detach() + step], [outputs.detach()])
    assert float((gradient * step).sum((1, 2)).square().mean() / 2) == pytest.approx(float(loss), rel=0.1)


def test_a_further_output_is_distilled_too():
    outputs = [torch.tensor(yolo_output(0)), torch.randn(1, 2, 8, 8, requires_grad=True)]
    match = output_match(Task("detection", Boxes(layout="yolo", class_count=3)), outputs, 1)
    assert match.loss(outputs, outputs) == 0 < match.loss([outputs[0], -outputs[1]], outputs)
    assert torch.autograd.grad(match.probe(outputs), outputs[1])[0].all()
