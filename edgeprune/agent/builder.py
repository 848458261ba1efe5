"""ONNX in, TensorRT engine out."""

import os
from typing import Any, Tuple

from . import board
from .store import Store, file_digest, text_digest, write_atomically
from .tensorrt_api import TensorRT, record_order
from .tensors import sized_input
from .wire import Failure, Json, Refusal

MAX_WORKSPACE_BYTES = 4 << 30


def parse(api: TensorRT, path: str, options: Json) -> Tuple[Any, Any, Any]:
    """The builder, the network, and the parser, which owns the network's weights."""
    builder = api.trt.Builder(api.logger)
    network = api.create_network(builder, options)
    parser = api.trt.OnnxParser(network, api.logger)
    if not parser.parse_from_file(path):
        reasons = "\n".join(str(parser.get_error(index)) for index in range(parser.num_errors))
        raise Refusal(
            f"{api.title} cannot parse the model: {reasons or api.errors()}\n"
            "Build it for this target with `edgeprune build`, or replace the layer named."
        )
    return builder, network, parser


def cached_engine(path: str, options: Json, store: Store) -> str:
    """The engine's file, built unless this model was built here before, with these options."""
    api = TensorRT(options["runtime"])
    machine = [api.title, options["gpu"] and options["gpu"]["name"], board.describe()["device_tree"]]
    settings = {key: value for key, value in options.items() if key not in ("gpu", "threads")}
    engine = store.path(text_digest([file_digest(path), settings, machine]) + ".engine")
    if not store.has(engine):
        store.make_room()
        write_atomically(engine, _build(api, path, options, store.path(text_digest(machine) + ".timings")))
    return engine


def _build(api: TensorRT, path: str, options: Json, timings_path: str) -> Any:
    builder, network, _parser = parse(api, path, options)
    record_order(network)
    config = _configure(api, builder, network, options)
    _add_batch_profile(builder, network, config, options["batch_size"])
    # RTX times no kernels while it builds, and any timing-cache call would make it need a GPU.
    timings = None if api.is_rtx else _load_timings(config, timings_path)
    plan = builder.build_serialized_network(network, config)
    if timings is not None:  # after a failure too, so that the next try starts further on
        write_atomically(timings_path, timings.serialize())
    if plan is None:
        raise Failure(
            f"{api.title} could not build the engine: {api.errors()}\n"
            "Try --precision fp16, or another workspace_mb in a target file."
        )
    return plan


def _configure(api: TensorRT, builder: Any, network: Any, options: Json) -> Any:
    trt = api.trt
    config = builder.create_builder_config()
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED  # keeps each layer's precision
    api.set_precision(config, network, options)
    api.limit_workspace(config, _workspace_bytes(options))
    if options["sparsity"]:
        config.set_flag(trt.BuilderFlag.SPARSE_WEIGHTS)
    if options["dla_core"] is not None:
        if options["precision"] == "int8":
            raise Refusal("The DLA takes no Q/DQ nodes. Build the model with --precision fp16.")
        if options["precision"] == "fp16":  # it has no FP32, so such a model stays on the GPU
            config.default_device_type = trt.DeviceType.DLA
            config.DLA_core = options["dla_core"]
            config.set_flag(trt.BuilderFlag.GPU_FALLBACK)
    return config


def _workspace_bytes(options: Json) -> int:
    if options["workspace_mb"]:
        return options["workspace_mb"] * 10**6
    # A Jetson's GPU shares the system's memory, and the kernel kills a build that takes it all.
    return min(MAX_WORKSPACE_BYTES, board.available_memory_bytes() // 4 or MAX_WORKSPACE_BYTES)


def _add_batch_profile(builder: Any, network: Any, config: Any, batch_size: int) -> None:
    """Let a free batch axis take 1 to `batch_size` samples, tuned for the most."""
    tensors = [network.get_input(index) for index in range(network.num_inputs)]
    shapes = [sized_input(each.name, tuple(each.shape), "", batch_size).shape for each in tensors]
    free = [(each.name, shape) for each, shape in zip(tensors, shapes) if each.shape[0] < 0]
    if free:
        profile = builder.create_optimization_profile()
        for name, shape in free:
            profile.set_shape(name, (1, *shape[1:]), shape, shape)
        config.add_optimization_profile(profile)


def _load_timings(config: Any, path: str) -> Any:
    if os.path.exists(path):
        with open(path, "rb") as file:
            timings = config.create_timing_cache(file.read())
        if timings is not None and config.set_timing_cache(timings, False):
            return timings
    timings = config.create_timing_cache(b"")
    config.set_timing_cache(timings, False)
    return timings
