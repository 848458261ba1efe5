"""Networks for CIFAR, BCCD and CamVid, as factories for --model."""

import timm
from torch import Tensor, nn
from torch.nn import functional as F


def two_convolutions():
    layers = [nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    layers += [nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 8 * 8, 10))


def resnet20():
    from torchvision.models.resnet import BasicBlock

    layers, width = [nn.Conv2d(3, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU()], 16
    for wider in (16, 16, 16, 32, 32, 32, 64, 64, 64):
        shortcut = nn.Sequential(nn.Conv2d(width, wider, 1, 2, bias=False), nn.BatchNorm2d(wider))
        layers.append(BasicBlock(width, wider, wider // width, shortcut if wider > width else None))
        width = wider
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


class Segmenter(nn.Module):
    """A feature pyramid over a pretrained ResNet-18, with CamVid's 11 classes."""

    def __init__(self, width: int = 64, classes: int = 11) -> None:
        super().__init__()
        self.backbone = timm.create_model(
            "resnet18.a1_in1k", pretrained=True, features_only=True, out_indices=(1, 2, 3, 4)
        )
        self.laterals = nn.ModuleList(nn.Conv2d(each, width, 1) for each in (64, 128, 256, 512))
        self.head = nn.Sequential(
            nn.Conv2d(width, width, 3, padding=1, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(),
            nn.Conv2d(width, classes, 1),
        )

    def forward(self, image: Tensor) -> Tensor:
        *finer, merged = (lateral(x) for lateral, x in zip(self.laterals, self.backbone(image), strict=True))
        for level in reversed(finer):
            merged = level + F.interpolate(merged, level.shape[2:])
        return F.interpolate(self.head(merged), image.shape[2:], mode="bilinear")


def resnet18():
    return timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10)


def mobilenetv2():
    return timm.create_model("mobilenetv2_100.ra_in1k", pretrained=True, num_classes=10)


def resnet18_cifar100():
    return timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=100)


def yolov5n():
    return _yolo("yolov5n.yaml")


def yolov8n():
    return _yolo("yolov8n.yaml")


def _yolo(description):
    from ultralytics.nn.tasks import DetectionModel

    model = DetectionModel(description, nc=3, verbose=False)
    model.names = dict(enumerate(("Platelets", "RBC", "WBC")))
    return model


def vgg6():
    layers, width = [], 3
    for wider in (32, 64, 128):
        for inputs in (width, wider):
            layers += [nn.Conv2d(inputs, wider, 3, padding=1, bias=False), nn.BatchNorm2d(wider), nn.ReLU()]
        layers.append(nn.MaxPool2d(2))
        width = wider
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10))
