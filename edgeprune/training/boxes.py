"""How far a pruned detector's boxes and scores are from the dense one's."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional as F

from edgeprune.data import Boxes
from edgeprune.tasks.detection import Anchored, decode

if TYPE_CHECKING:
    from edgeprune.training.distillation import OutputMatch

# An edge that is off by this fraction of its box costs about as much mAP as one nat in a score.
BOX_SLACK = 0.08
_FLOOR = 1e-5


class BoxMatch:
    """Scores are compared by KL divergence, and boxes where the dense detector sees an object, for each object."""

    classes = False

    def __init__(self, boxes: Boxes, outputs: Sequence[Tensor], rest: "OutputMatch | None" = None) -> None:
        """`rest` compares any further outputs."""
        self.boxes, self._rest = boxes, rest
        self.objects = max(float(self._decoded(outputs).scores.amax(2).sum(1).mean()), 1)

    def loss(self, ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> Tensor:
        guess, wanted = self._decoded(ours), self._decoded(theirs)
        p, q = wanted.scores, guess.scores
        scores = p * (p / q).log() + (1 - p) * ((1 - p) / (1 - q)).log()
        errors = _edges(guess, wanted.sizes) - _edges(wanted, wanted.sizes)
        edges = F.huber_loss(errors, torch.zeros_like(errors), reduction="none") * p.amax(2, keepdim=True)
        count = self.boxes.output_count
        rest = self._rest.loss(ours[count:], theirs[count:]) if self._rest else 0
        return (scores.sum() + edges.sum()) / len(p) / self.objects + rest

    def probe(self, outputs: Sequence[Tensor]) -> Tensor:
        """A random projection of the outputs whose gradient has the loss's curvature as its covariance."""
        found = self._decoded(outputs)
        p = found.scores.detach()
        terms = (
            found.scores / (p * (1 - p)).sqrt(),
            _edges(found, found.sizes.detach()) * p.amax(2, keepdim=True).sqrt(),
        )
        rest = self._rest.probe(outputs[self.boxes.output_count :]) if self._rest else 0
        return (
            torch.stack([(term * torch.randn_like(term)).sum() for term in terms]).sum() / self.objects**0.5
            + rest
        )

    def _decoded(self, outputs: Sequence[Tensor]) -> Anchored:
        outputs = [output.float() for output in outputs]
        anchors = None if self.boxes.anchors is None else outputs[0].new_tensor(self.boxes.anchors)
        found = decode(self.boxes, outputs, anchors)
        return found._replace(scores=found.scores * (1 - 2 * _FLOOR) + _FLOOR)


def _edges(found: Anchored, sizes: Tensor) -> Tensor:
    """In units of the slack that a box of those sizes has."""
    unit = BOX_SLACK * sizes.clamp(min=2)
    return torch.cat([(found.centres + side * found.sizes / 2) / unit for side in (-1, 1)], 2)
