"""The peer's cuts, for frontier.py: a lower resolution, and Torch-Pruning (Taylor, isomorphic, rounded widths)."""

import copy

import torch
import torch_pruning
from plain_training import DEVICE
from torch import nn
from torch.nn import functional as F

IMPORTANCE_BATCHES = 10


class Pruner(torch_pruning.pruner.BasePruner):
    def _round_to(self, n_pruned, current_channels, round_to):
        """To the nearest multiple. Torch-Pruning rounds down, and leaves whole a layer that would reach zero."""
        kept = max(round((current_channels - n_pruned) / round_to), 1) * round_to
        return max(current_channels - kept, 0)


class Attention(nn.Module):
    """timm's, with however many heads are left."""

    def __init__(self, original):
        super().__init__()
        self.qkv, self.proj, self.head_dim = original.qkv, original.proj, original.head_dim

    def forward(self, x, **_):
        tokens, width = int(x.shape[1]), self.proj.in_features
        parts = self.qkv(x).reshape(-1, tokens, 3, width // self.head_dim, self.head_dim)
        mixed = F.scaled_dot_product_attention(*parts.permute(2, 0, 3, 1, 4).unbind(0))
        return self.proj(mixed.transpose(1, 2).reshape(-1, tokens, width))


class Unchunked(nn.Module):
    """ultralytics' C2f with a convolution for each half of its chunk, which Torch-Pruning cannot trace."""

    def __init__(self, block):
        super().__init__()
        self.halves, self.m, self.cv2 = (
            nn.ModuleList(copy.deepcopy(block.cv1) for _ in "ab"),
            block.m,
            block.cv2,
        )
        self.i, self.f = block.i, block.f
        for index, half in enumerate(self.halves):
            for tensor in half.state_dict(keep_vars=True).values():
                tensor.data = tensor.data.chunk(2)[index].clone() if tensor.ndim else tensor.data
            half.conv.out_channels = half.bn.num_features = block.c

    def forward(self, x):
        parts = [half(x) for half in self.halves]
        for bottleneck in self.m:
            parts.append(bottleneck(parts[-1]))
        return self.cv2(torch.cat(parts, 1))


def detection_head(model):
    return next((one for one in model.modules() if hasattr(one, "dfl")), None)


def at_size(core, size, working_size):
    """Takes the same input, and shrinks it first. A detector's boxes stay in the input's pixels."""
    if hasattr(core, "patch_embed"):
        core.set_input_size((working_size, working_size))
        for block in core.blocks:
            block.attn = Attention(block.attn)
    if head := detection_head(core):
        head.stride, head.shape = head.stride * size / working_size, None
    shrink = nn.Upsample((working_size, working_size), mode="bilinear")
    return nn.Sequential(nn.Identity() if working_size == size else shrink, core)


def family_options(model, ratio):
    if head := detection_head(model):
        return {
            "ignored_layers": [head.dfl.conv, *(branch[-1] for branch in (*head.cv2, *head.cv3))],
            "output_transform": lambda output: (output[1]["boxes"], output[1]["scores"]),
        }
    classifier = [one for one in model.modules() if isinstance(one, nn.Linear)][-1]
    attentions = [one for one in model.modules() if isinstance(one, Attention)]
    if not attentions:
        return {"ignored_layers": [classifier]}
    return {
        "ignored_layers": [classifier, model[1].patch_embed.proj],
        "num_heads": {one.qkv: one.proj.in_features // one.head_dim for one in attentions},
        "prune_num_heads": True,
        "prune_head_dims": False,
        "head_pruning_ratio": ratio,
    }


def prune(model, feed, size, ratio, round_to):
    """In place. A transformer loses heads and hidden units, and keeps its embedding."""
    torch.manual_seed(0)
    for index, block in enumerate(model[1].model if detection_head(model) else ()):
        if type(block).__name__ == "C2f":
            model[1].model[index] = Unchunked(block)
    model.eval().to(DEVICE)
    for _ in range(IMPORTANCE_BATCHES):
        feed.loss(model, 1).backward()
    Pruner(
        model.cpu(),  # Slicing is many small steps, each of which would wait on a GPU.
        torch.zeros(1, 3, size, size),
        torch_pruning.importance.GroupTaylorImportance(),
        pruning_ratio=ratio,
        global_pruning=True,
        isomorphic=True,
        round_to=round_to,
        **family_options(model, ratio),
    ).step()
    model.zero_grad()
    if head := detection_head(model):
        head.shape = None
    print("Widths:", *(len(one.weight) for one in model.modules() if isinstance(one, nn.Conv2d | nn.Linear)))
