"""What an earlier release stored still opens. The folders under tests/stored are never made again."""

import json
import shutil
from pathlib import Path

import pytest

from distrain.cli import main
from tests.support import oracle

STORED = Path(__file__).parents[1] / "stored"


@pytest.mark.parametrize("version", sorted(path.name for path in STORED.iterdir()))
def test_a_stored_run_resumes_and_exports(tmp_path, monkeypatch, version):
    monkeypatch.chdir(shutil.copytree(STORED / version, tmp_path / "copy"))
    assert main(["run/recipe.json", "train.stop_at_step=null"]) == 0
    lines = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    unbroken = json.loads(Path("unbroken_losses.json").read_text())
    assert [line["loss"] for line in lines if "loss" in line] == pytest.approx(unbroken, rel=1e-4)
    assert oracle.load("run/final").config.model_type == "qwen3_moe"
