"""`make gpu-report`, which on the emulated GPU is a rehearsal at tiny sizes."""

import json
import os
import subprocess
import time
from pathlib import Path

import psutil
import pytest
import torch

from benchmarks.gpu_report import runner, table
from tests.support.ranks import Ranks

pytestmark = pytest.mark.slow
ONE_OF_EACH_KIND = [
    *("kernels/deepseek_v3", "main/moe_pretrain", "speed/moe-3b/distrain", "engines/fsdp-2", "tuning/qlora-1"),
    *("long/memory-2", "speed/moe-3b/trainer-largest-micro-batch"),
]


@pytest.mark.gpu
def test_a_rehearsal_ends_with_the_table(tmp_path):
    command = ["make", "gpu-report", f"PARTS={' '.join(ONE_OF_EACH_KIND)}", f"REPORT={tmp_path}"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=560)
    assert done.returncode == 0, done.stdout + done.stderr
    results = {name: json.loads(runner.Report(tmp_path).file(name, ".json").read_text()) for name in ONE_OF_EACH_KIND}
    assert {result["status"] for result in results.values()} == {"passed"}
    ours, peer = (results[name]["losses"] for name in ONE_OF_EACH_KIND if name.startswith("speed"))
    assert ours == pytest.approx(peer, rel=1e-2)
    report = (tmp_path / "report.md").read_text()
    assert report in done.stdout and "| moe-3b |" in report and "Trainer, largest micro-batch" in report
    assert "engines/zero3-2" in report.partition("Not reached")[2] and torch.cuda.get_device_name() in report
    assert "step 1/" in (tmp_path / "main--moe_pretrain.log").read_text()


def hang(_):
    print(subprocess.Popen(["sleep", "600"]).pid)
    time.sleep(600)


def two_calls(folder):
    parts = [
        runner.Part("hangs", hang, deadline=1),
        runner.Part("crashes", lambda _: os._exit(9)),
        runner.Part("fails", lambda _: 1 / 0),
        runner.Part("outlasts the report", hang),
        runner.Part("passes", lambda _: {"summary": "well"}),
    ]
    runner._PRELOADED, runner._LEAST_SECONDS_TO_START = (), 0.5
    report, tables = runner.Report(folder / "report"), []
    for chosen, seconds in [(parts[:3], 60), (parts[3:], 3), (parts[4:], 60)]:
        started = time.monotonic()
        report.run(chosen, folder, started + seconds)
        tables.append((table.markdown(report, parts), time.monotonic() - started))
    return tables


def test_a_hang_costs_one_part_and_the_time_limit_holds(tmp_path):
    ((_, (cut, seconds), (whole, _)),) = Ranks(1, two_calls, tmp_path).results()
    assert seconds < 30 and cut.endswith("with them: outlasts the report, passes\n")
    for row in ("| hangs | timed out |", "| crashes | failed |", "ZeroDivisionError", "| passes | passed |"):
        assert row in whole
    child = int((tmp_path / "report" / "hangs.log").read_text())
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE
