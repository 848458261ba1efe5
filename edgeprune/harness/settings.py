"""How a run of `bench` or `gate` measures, checked once for both."""

import platform

from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from edgeprune.device import Device
from edgeprune.harness.results import Setup


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    host: str | None
    seconds: float = Field(gt=0)
    batch_sizes: list[PositiveInt] = Field(min_length=1)
    fps: float | None = Field(ge=0.1)

    @property
    def interval_ms(self) -> float:
        return 1000 / self.fps if self.fps else 0

    def on(self, device: Device) -> Setup:
        machine = self.host.rpartition("@")[2] if self.host else platform.node()
        return Setup(target=device.target.name, machine=machine, fps=self.fps, device=device.state())
