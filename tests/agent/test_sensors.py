import time

import pytest

from edgeprune.agent import board
from edgeprune.agent.power import PowerMeter
from edgeprune.agent.runner import Runner
from tests.device.rigs import write_files


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGEPRUNE_SYSROOT", str(tmp_path))
    return tmp_path


def ina3221(address, *rails):
    chip = f"sys/bus/i2c/devices/1-00{address}/hwmon/hwmon1"
    files = {f"{chip}/name": "ina3221", f"{chip}/in7_label": "sum of shunt voltages"}
    for channel, (name, milliamps) in enumerate(rails, 1):
        files[f"{chip}/in{channel}_label"] = name
        files |= {f"{chip}/in{channel}_input": "5000", f"{chip}/curr{channel}_input": str(milliamps)}
    return files


NANO = "sys/bus/i2c/devices/6-0040/iio:device0"
THOR = "sys/bus/i2c/devices/2-0044/hwmon/hwmon5"
RAILS = {
    "none": ({}, None),
    "for root only": ({f"{NANO}/rail_name_0": "POM_5V_IN"}, None),
    "nano": ({f"{NANO}/rail_name_0": "POM_5V_IN", f"{NANO}/in_power0_input": "933"}, 0.933),
    "orin nx": (ina3221(40, ("VDD_IN", 1000), ("VDD_SOC", 200)), 5),
    "agx orin": (
        ina3221(40, ("VDD_GPU_SOC", 400), ("VDD_CPU_CV", 200), ("VIN_SYS_5V0", 600))
        | ina3221(41, ("NC", 7), ("VDDQ_VDD2_1V8AO", 60)),
        6,
    ),
    "thor": (
        ina3221(40, ("VDD_GPU", 400))
        | {f"{THOR}/name": "ina238", f"{THOR}/in1_input": "20000", f"{THOR}/curr1_input": "1000"},
        20,
    ),
}


@pytest.mark.parametrize(("files", "watts"), RAILS.values(), ids=RAILS)
def test_total_power_counts_each_rail_once(root, files, watts):
    write_files(root, files)
    assert PowerMeter().watts() == pytest.approx(watts)


class IdleRunnerDouble(Runner):
    run_batch = profile = None

    def time_once(self):
        return 1.0, 2.0


def test_energy_of_a_paced_run_includes_the_wait(root):
    write_files(root, RAILS["orin nx"][0])
    started = time.perf_counter()
    timing = IdleRunnerDouble().time(5, 100, PowerMeter())
    elapsed_ms = (time.perf_counter() - started) * 1000
    assert timing["power_w"] == pytest.approx(5)
    assert 5 * 100 <= timing["energy_mj"] <= elapsed_ms


def test_clocks_and_the_hottest_real_sensor(root):
    files = {f"sys/class/devfreq/gpu-gpc-0/{kind}_freq": "918000000" for kind in ("min", "max", "cur")}
    for index, (kind, reading) in enumerate(
        [("PMIC-Die", 100000), ("cv0", -256000), ("gpu", 47625), ("x", "")]
    ):
        zone = f"sys/class/thermal/thermal_zone{index}"
        files |= {f"{zone}/type": kind, f"{zone}/temp": str(reading)}
    write_files(root, files)
    assert board.settings() == {"gpu_clock": "locked"}
    assert (board.conditions()["gpu_mhz"], board.conditions()["temperature_c"]) == (918, 47.625)
