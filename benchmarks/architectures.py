"""Which architectures prune at ratio 0.25 with no source edits? edgeprune beside Torch-Pruning.

    python benchmarks/architectures.py [NAME ...]

Weights are random, since only structure is at stake. edgeprune passes if the pruned model exports, and ONNX
Runtime then gives the torch outputs in the original shapes. Torch-Pruning, with its defaults and the output layers
ignored, passes if its model still runs with those shapes. The YOLO rows need the ultralytics package.
"""

import copy
import signal
import sys
import time
import warnings

import timm
import torch
import torch_pruning
import torchvision

from edgeprune import graph, network
from edgeprune.network.layers import layer_name, total_macs
from edgeprune.prune.analysis import ImportanceAnalysis, Student, WidthLimits
from edgeprune.training.distillation import last_layers

TORCHVISION = """alexnet convnext_tiny densenet121 efficientnet_b0 efficientnet_v2_s googlenet inception_v3
    maxvit_t mnasnet1_0 mobilenet_v2 mobilenet_v3_large regnet_x_400mf regnet_y_400mf resnet18 resnext50_32x4d
    shufflenet_v2_x1_0 squeezenet1_1 swin_t swin_v2_t vgg11_bn vit_b_32 wide_resnet50_2
    deeplabv3_mobilenet_v3_large fcn_resnet50 lraspp_mobilenet_v3_large"""
TIMM = """cait_xxs24_224 coatnet_nano_rw_224 convmixer_768_32 convnextv2_atto cs3darknet_focus_s cspresnet50
    deit_tiny_patch16_224 dla34 dpn68 edgenext_xx_small efficientformer_l1 efficientvit_b0 ese_vovnet19b_dw
    eva02_tiny_patch14_224 fastvit_t8 fbnetc_100 gernet_s ghostnet_100 hardcorenas_a hgnetv2_b0 hrnet_w18_small
    inception_next_atto lcnet_100 legacy_xception levit_128s mixer_s32_224 mixnet_s mobilenetv4_conv_small
    mobileone_s1 mobilevit_xxs nf_regnet_b0 pit_ti_224 poolformer_s12 pvt_v2_b0 repghostnet_100 repvgg_a0
    repvit_m0_9 res2net50_26w_4s resmlp_12_224 resnest14d resnetv2_50 rexnet_100 selecsls42b seresnet18 skresnet18
    starnet_s1 tiny_vit_5m_224 tinynet_e visformer_tiny xcit_nano_12_p16_224"""
YOLO = "yolov8n yolov10n yolo11n"
PEER_SECONDS = 30


def create(name):
    if name in YOLO.split():
        from ultralytics.nn.tasks import DetectionModel

        return DetectionModel(f"{name}.yaml", verbose=False), 320
    if name in TORCHVISION.split():
        options = {"weights_backbone": None} if name.startswith(("deeplab", "fcn", "lraspp")) else {}
        options |= {"init_weights": False} if name in ("googlenet", "inception_v3") else {}
        return torchvision.models.get_model(name, **options), 299 if name == "inception_v3" else 224
    model = timm.create_model(name)
    return model, model.default_cfg["input_size"][1]


def ours(net, example):
    started = time.monotonic()
    analysis = ImportanceAnalysis(Student.of(net), WidthLimits(16, {}), [], None, "l2")
    seconds = time.monotonic() - started
    pruned = analysis.pruned(analysis.at_ratio(0.25, "local")).net
    outputs = graph.Runner(graph.export(pruned, (example,), 17))([example.numpy()])
    with torch.no_grad():
        graph.check_parity("export", [x.numpy() for x in network.flatten(pruned(example))], outputs)
        assert [x.shape for x in outputs] == [x.shape for x in network.flatten(net(example))]
    return 1 - total_macs(pruned) / total_macs(net), seconds


def peer(model, example, heads):
    def give_up(*_):
        raise TimeoutError

    model = copy.deepcopy(model)
    modules = dict(model.named_modules())
    shapes = [x.shape for x in network.flatten(model(example))]
    size = sum(parameter.numel() for parameter in model.parameters())
    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(PEER_SECONDS)
    try:
        importance = torch_pruning.importance.GroupMagnitudeImportance()
        ignored = [modules[name] for name in heads]
        torch_pruning.pruner.BasePruner(
            model, example, importance, pruning_ratio=0.25, ignored_layers=ignored
        ).step()
        same = shapes == [x.shape for x in network.flatten(model(example))]
        return "passes" if same and sum(p.numel() for p in model.parameters()) < size else "wrong result"
    except Exception as error:
        return type(error).__name__
    finally:
        signal.alarm(0)


def row(name):
    torch.manual_seed(0)
    model, size = create(name)
    example, heads = torch.randn(1, 3, size, size), []
    model.eval().requires_grad_(True)
    try:
        started = time.monotonic()
        net = network.capture(model, (example,))
        heads, capturing = list(map(layer_name, last_layers(net))), time.monotonic() - started
        lost, analysing = ours(net, example)
        result = f"{lost:.0%} | {capturing + analysing:.1f}"
    except Exception as error:
        result = f"{type(error).__name__}: {' '.join(str(error).split())[:200]} |"
    return f"| {name} | {result} | {peer(model, example, heads)} |"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print("| Model | MACs removed | Analysis s | Torch-Pruning |\n|---|---|---|---|")
    for name in sys.argv[1:] or f"{TORCHVISION} {TIMM} {YOLO}".split():
        print(row(name), flush=True)
