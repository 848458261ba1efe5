"""Images of bright squares with their boxes, saved in each format, and a detector that finds them."""

import json

import numpy as np
import torch
from torch import nn

from tests.data.samples import save

CLASSES = ("green", "red")  # The colour channel of class n is 1 - n.
HEIGHT, WIDTH, CELL = 48, 64, 8


def scenes(count, seed=0):
    """Each image with its objects as (class, left, top, right, bottom). The first has none."""
    random = np.random.default_rng(seed)
    for index in range(count):
        image, objects = random.integers(0, 40, (HEIGHT, WIDTH, 3), dtype=np.uint8), []
        for place in random.choice(48, 3 * bool(index), replace=False):
            top, left, kind = place // 8 * CELL, place % 8 * CELL, int(random.integers(2))
            image[top : top + CELL, left : left + CELL, 1 - kind] = 255
            objects.append((kind, int(left), int(top), int(left + CELL), int(top + CELL)))
        yield image, objects


def splits(count):
    return {"train": list(scenes(count)), "val": list(scenes(count // 2, seed=1))}


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())


def as_yolo(
    root, count=8, images="images/{}", labels="labels/{}", recipe="train: images/train\nval: images/val\n"
):
    for split, items in splits(count).items():
        for n, (image, objects) in enumerate(items):
            save(root / images.format(split) / f"{n:03}.png", image)
            rows = (
                f"{kind} {(x0 + x1) / 2 / WIDTH} {(y0 + y1) / 2 / HEIGHT} {(x1 - x0) / WIDTH} {(y1 - y0) / HEIGHT}\n"
                for kind, x0, y0, x1, y1 in objects
            )
            if objects:
                write(root / labels.format(split) / f"{n:03}.txt", "".join(rows))
    if recipe:
        write(root / "data.yaml", recipe + "names:\n  0: green\n  1: red\n")
    else:
        write(root / "classes.txt", "green\nred\n")
    return root


def as_coco(root, count=8, images="{}2017", labels="annotations/instances_{}2017.json", parent=False):
    for split, items in splits(count).items():
        categories = [{"id": 7, "name": "red", "supercategory": "all"}, {"id": 3, "name": "green"}]
        document = {
            "images": [],
            "annotations": [],
            "categories": categories + [{"id": 0, "name": "all"}] * parent,
        }
        for n, (image, objects) in enumerate(items):
            save(root / images.format(split) / f"{n:03}.png", image)
            document["images"].append(
                {"id": 50 + n, "file_name": f"{n:03}.png", "width": WIDTH, "height": HEIGHT}
            )
            document["annotations"] += [
                {"image_id": 50 + n, "category_id": (3, 7)[kind], "bbox": [x0, y0, x1 - x0, y1 - y0]}
                for kind, x0, y0, x1, y1 in objects
            ]
        write(root / labels.format(split), json.dumps(document))
    return root


def as_voc(root, count=8, images="JPEGImages", labels="Annotations", size=(WIDTH, HEIGHT)):
    for split, items in splits(count).items():
        for n, (image, objects) in enumerate(items):
            save(root / images.format(split) / f"{split}.{n:03}.png", image)
            boxes = "".join(
                f"<object><name>{CLASSES[kind]}</name><bndbox><xmin>{x0}</xmin><ymin>{y0}</ymin>"
                f"<xmax>{x1}</xmax><ymax>{y1}</ymax></bndbox></object>\n"
                for kind, x0, y0, x1, y1 in objects
            )
            sides = "<size><width>{}</width><height>{}</height></size>\n".format(*size)
            write(
                root / labels.format(split) / f"{split}.{n:03}.xml",
                f"<annotation>{sides}{boxes}</annotation>",
            )
        if "{}" not in images:
            write(
                root / f"ImageSets/Main/{split}.txt", "".join(f"{split}.{n:03}\n" for n in range(len(items)))
            )
    return root


class DetectDouble(nn.Module):
    """Has the parts by which ultralytics' head is known, and decodes its boxes in the same manner."""

    nc, export = 2, False

    def __init__(self, width):
        super().__init__()
        self.boxes, self.scores = (
            nn.Sequential(nn.Conv2d(width, width, 1), nn.ReLU(), nn.Conv2d(width, count, 1))
            for count in (16, 2)
        )
        self.expectation = nn.Conv2d(4, 1, 1, bias=False)
        self.expectation.weight.data = torch.arange(4.0).view(1, 4, 1, 1)
        self.boxes[2].weight.data *= 0.1
        self.boxes[2].bias.data = torch.tensor([4.0, 4, -4, -4]).repeat(4)
        self.scores[0].weight.data[:2] = torch.eye(width)[:2, :, None, None]
        self.scores[2].weight.data *= 0.1
        self.scores[2].weight.data[:, :2, 0, 0] = 20 * torch.eye(2)
        self.scores[0].bias.data[:2], self.scores[2].bias.data[:] = 0, -14

    def forward(self, x):
        rows, columns = (torch.arange(side).type_as(x) + 0.5 for side in x.shape[2:])
        centres = torch.stack(torch.meshgrid(columns, rows, indexing="xy")).flatten(1)
        bins = self.boxes(x).reshape(len(x), 4, 4, -1).transpose(1, 2).softmax(1)
        near, far = self.expectation(bins).reshape(len(x), 4, -1).chunk(2, 1)
        boxes = torch.cat([centres + (far - near) / 2, near + far], 1) * CELL
        found = torch.cat([boxes, self.scores(x).flatten(2).sigmoid()], 1)
        return found if self.export else (found, {"feats": [x]})


class YoloDouble(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        torch.manual_seed(0)
        stem = nn.Conv2d(3, width, CELL, CELL)
        stem.weight.data[:2] = torch.eye(3)[[1, 0], :, None, None] / CELL**2
        stem.bias.data[:2] = 0
        self.model = nn.Sequential(stem, nn.ReLU(), DetectDouble(width))
        self.yaml, self.names, self.args = {}, dict(enumerate(CLASSES)), {"imgsz": 64}

    def forward(self, x):
        return self.model(x)
