"""A connection to the device that a target names, or to what can stand in for it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from edgeprune import clock, progress
from edgeprune.agent.store import file_digest
from edgeprune.device import transfer
from edgeprune.device.facts import Facts, resolve
from edgeprune.device.link import Link, local_link, open_link
from edgeprune.device.needs import lacks
from edgeprune.device.options import build_options, read_onnx, run_settings
from edgeprune.device.process import AgentProcess, start_agent
from edgeprune.device.session import Session
from edgeprune.errors import DeviceError, EdgepruneError, InputError
from edgeprune.target import Target

ENGINE_SUFFIXES = (".engine", ".plan", ".trt")


class DeviceState(BaseModel):
    """Two measurements are comparable only when their `identity` is equal."""

    identity: dict[str, str]
    conditions: dict[str, int | float | str]
    versions: dict[str, str]


@contextmanager
def connect(target: Target, host: str | None = None) -> Iterator["Device"]:
    """A `host` that cannot do the target's work is an error. This machine may be only the workstation."""
    with open_link(host, target.python, target.timeout_s) as link, start_agent(link) as control:
        device = Device(target, link, control)
        if host and not (device.can_run or device.can_build):
            raise device.unable()
        yield device


def probe(link: Link, runtime: str) -> Facts:
    return Facts(**_call_once(link, "probe", runtime=runtime))


class Device:
    """`control` moves files and reads sensors. Whatever loads a runtime gets a process of its own."""

    def __init__(self, target: Target, link: Link, control: AgentProcess) -> None:
        self._link, self._control = link, control
        self._engines: dict[tuple[str, int], str] = {}
        self.engine_seconds = 0.0  # Spent on building engines, which no time budget covers.
        self._facts = facts = probe(link, target.runtime)
        self._gpu = facts.gpu.model_dump() if facts.gpu else None
        self.target = resolve(target, facts)
        self._lacks = lacks(self.target, facts, remote=link.host is not None)
        self.can_run = not self._lacks
        self.times_quickly = self.can_run and not target.backend.builds_engines
        saturates = facts.sums_in_16_bits and not self.target.reduce_range
        self.answers_as_host = self.times_quickly and link.host is None and not saturates
        builds_without_gpu = facts.fits(target) and {"numpy", "tensorrt_rtx"} <= facts.versions.keys()
        self.can_build = builds_without_gpu or (self.can_run and target.backend.builds_engines)
        self.notes = self._notes(target)

    def state(self) -> DeviceState:
        facts, target = self._facts, self.target
        state = self._control.call("state", gpu=self._gpu)
        identity = {"device": facts.name, "runtime": target.runtime, **state["settings"]}
        if not target.backend.on_gpu:
            identity["threads"] = str(target.threads)
        if target.dla_core is not None:
            identity["dla_core"] = str(target.dla_core)
        versions = {"python": facts.python, **facts.versions, **({"l4t": facts.l4t} if facts.l4t else {})}
        return DeviceState(identity=identity, conditions=state["conditions"], versions=versions)

    def check(self, onnx_path: Path) -> str | None:
        """Parse the file on the device, else with TensorRT-RTX. Gives the parser's name, if any."""
        if not self.target.backend.builds_engines:
            return None
        options = build_options(_existing(onnx_path), self.target, 1)
        if self.can_build:
            return _call_once(self._link, "check", path=self._place(onnx_path), options=options)
        if find_spec("tensorrt_rtx") is None:
            return None
        link, options = local_link(None, self.target.timeout_s), {**options, "runtime": "tensorrt-rtx"}
        return _call_once(link, "check", path=str(onnx_path), options=options)

    def build_engine(self, onnx_path: Path, engine_path: Path, batch_size: int = 1) -> None:
        if not self.can_build:
            raise self.unable()
        transfer.download(self._control, self._engine(_existing(onnx_path), batch_size), engine_path)

    @contextmanager
    def open(self, model_path: Path, batch_size: int = 1) -> Iterator[Session]:
        """Load an ONNX file or an engine in a fresh process, building the engine if need be."""
        path = self._runnable(model_path, batch_size)
        with start_agent(self._link) as agent:
            yield Session(
                agent, agent.call("open", path=path, settings=self._settings(), batch_size=batch_size)
            )

    def time_models(self, paths: Sequence[Path], seconds: float) -> list[list[float]]:
        """Raw compute times in ms for each model, interleaved in one process for `seconds` in all."""
        arguments = {"paths": [self._runnable(path, 1) for path in paths], "settings": self._settings()}
        return _call_once(self._link, "time_models", expected_s=seconds, seconds=seconds, **arguments)

    def unable(self) -> EdgepruneError:
        """The error that says why this device cannot do the work."""
        if not self._lacks:
            return InputError(f"{self.target.name} runs the ONNX file itself, and has no engine to build.")
        reasons = "".join(f"\n  {lack.problem}: {lack.fix}" for lack in self._lacks)
        kind = InputError if self._link.host and not self._facts.fits(self.target) else DeviceError
        return kind(f"Cannot run {self.target.name} models on {self._link.place}:{reasons}")

    def _settings(self) -> dict[str, Any]:
        return {**run_settings(self.target), "gpu": self._gpu}

    def _runnable(self, model_path: Path, batch_size: int) -> str:
        path = _existing(model_path)
        if not self.can_run:
            raise self.unable()
        is_engine = path.suffix.lower() in ENGINE_SUFFIXES
        if self.target.backend.builds_engines:
            return self._place(path) if is_engine else self._engine(path, batch_size)
        if is_engine:
            raise InputError(
                f"{path} is a TensorRT engine, and {self.target.name} runs ONNX files. Give one."
            )
        if self._link.host:
            read_onnx(path)
        return self._place(path)

    def _engine(self, onnx_path: Path, batch_size: int) -> str:
        key = (file_digest(str(onnx_path)), batch_size)
        if key not in self._engines:  # the device caches too, but takes seconds to import TensorRT and look
            options = {**build_options(onnx_path, self.target, batch_size), "gpu": self._gpu}
            path = self._place(onnx_path)
            title = f"Building engine {len(self._engines) + 1} ({options['precision'].upper()}) on {self._link.place}"
            progress.say(f"{title}.")
            started = clock.now()
            with progress.bar(title):
                self._engines[key] = _call_once(self._link, "build", path=path, options=options)
            self.engine_seconds += clock.now() - started
        return self._engines[key]

    def _place(self, path: Path) -> str:
        return transfer.upload(self._control, Path(path)) if self._link.host else str(path)

    def _notes(self, asked: Target) -> list[str]:
        facts, target = self._facts, self.target
        if not facts.fits(target):
            what = "Orin on JetPack 6" if asked.name == "jetson" else target.description or target.name
            return [
                f"No {asked.name} is connected, so this is for {what}, and nothing is measured on the target."
            ]
        notes = []
        if facts.is_jetson and target.runtime == "tensorrt":
            jetpack = f"JetPack {facts.jetpack[0]}, " if facts.jetpack else ""
            notes.append(f"Found {facts.name}: {jetpack}TensorRT {target.tensorrt_version}.")
        if self._lacks:
            notes.append(f"Nothing is measured on the target: {self._lacks[0].problem}.")
        return notes


def _call_once(link: Link, name: str, **arguments: Any) -> Any:
    with start_agent(link) as agent:
        return agent.call(name, **arguments)


def _existing(path: Path) -> Path:
    if not Path(path).is_file():
        raise InputError(f"There is no file {path}.")
    return Path(path)
