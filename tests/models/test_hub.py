"""Hub names are pinned, against a mock hub on loopback.

The hub's address is read when its client is imported, so the scenario runs in a process of its own.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.ranks import free_port


@pytest.mark.slow
def test_a_run_keeps_its_commits_and_resumes_without_the_network(tmp_path):
    port = free_port()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": str(tmp_path / "hf"), "NO_PROXY": "127.0.0.1"}
    environment |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
    code = f"from tests.models.test_hub import scenario; scenario({str(tmp_path)!r}, {port})"
    root = Path(__file__).parents[2]
    done = subprocess.run(
        [sys.executable, "-c", code], env=environment, cwd=root, capture_output=True, text=True, timeout=400
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]


def command(words):
    import datasets

    from distrain.cli import main

    datasets.config.USE_PARQUET_EXPORT = False  # it would ask another host than the hub
    return main(words)


def scenario(folder, port):
    import peft
    import transformers

    from tests.models.test_adapters_in import save_adapter
    from tests.support import oracle, tiny
    from tests.support.mock_hub import MockHub
    from tests.support.ranks import Ranks
    from tests.support.runs import Trial, assert_same_run

    folder, hub = Path(folder), MockHub(port)
    base, data = tiny.save_text_model(folder / "base"), folder / "data"
    (base / "consolidated.pth").write_text("another copy of the weights")
    data.mkdir()
    tiny.write_jsonl(data / "train.jsonl", tiny.make_rows())
    commit = hub.push("org/model", base)
    hub.push("datasets/org/rows", data)
    keys = {"model__lora": {"rank": 2}, "data__train": "org/rows"}
    trial = Trial(folder / "pinned", "org/model", **keys)

    # A plan downloads no weights.
    assert command(["plan", *trial.words()]) == 0
    assert not [path for _, path in hub.requests if "safetensors" in path]

    # Two ranks ask what one asks, and no file that is not needed.
    hub.requests.clear()
    Ranks(2, command, trial.words(train__stop_at_step=1)).results()
    assert len(hub.requests) == len(set(hub.requests)), hub.requests
    assert not [path for _, path in hub.requests if "consolidated" in path]
    unbroken = Trial(folder / "unbroken", "org/model", **keys)
    assert command(unbroken.words()) == 0

    # Both change upstream, and a new run takes the changes into the same cache.
    hub.push("org/model", tiny.save_text_model(folder / "newer", initializer_range=0.3))
    tiny.write_jsonl(data / "train.jsonl", tiny.make_rows(seed=1))
    hub.push("datasets/org/rows", data)
    newer = Trial(folder / "new", "org/model", **keys)
    assert command(newer.words()) == 0
    expected = oracle.evaluate(oracle.load(folder / "newer"), tiny.make_rows(seed=1))
    assert newer.steps()[0]["loss"] == pytest.approx(expected, rel=1e-5)

    hub.requests.clear()
    Ranks(2, command, trial.words()).results()
    assert command(["export", str(trial.out), str(folder / "merged"), "--merge"]) == 0
    assert command(["eval", str(trial.out)]) == 0
    assert hub.requests == []
    assert_same_run(trial, unbroken, exactly=False)
    adapter = json.loads((trial.out / "final" / "adapter_config.json").read_text())
    assert (adapter["base_model_name_or_path"], adapter["revision"]) == ("org/model", commit)
    card = (trial.out / "final" / "README.md").read_text()
    assert all(text in card for text in ("base_model: org/model", "- org/rows", commit))

    # An adapter on the hub, whose base is there too.
    model = oracle.load(folder / "newer")
    model.name_or_path = model.config.name_or_path = "org/model"
    hub.push("org/adapter", save_adapter(folder / "adapter", model))
    on_adapter = Trial(folder / "on-adapter", "org/adapter", train__steps=1)
    assert command(on_adapter.words()) == 0
    stock = peft.PeftModel.from_pretrained(oracle.load(folder / "newer"), str(folder / "adapter"))
    assert on_adapter.steps()[0]["loss"] == pytest.approx(oracle.evaluate(stock, on_adapter.rows), rel=1e-5)
    assert command(Trial(folder / "typo", "org/modle").words()) == 2

    # A commit of which transformers has cached only the config is completed.
    commit = hub.push("org/partial", base)
    transformers.AutoConfig.from_pretrained("org/partial", revision=commit)
    partial = Trial(folder / "partial", "org/partial", [{"text": "abc"}], model__revision=commit, train__steps=1)
    assert command(partial.words()) == 0

    # Without the hub, a new run starts from what the caches have.
    hub.shutdown()
    hub.server_close()
    offline = Trial(folder / "offline", "org/model", **keys)
    assert command(offline.words()) == 0
    assert_same_run(offline, newer, exactly=True)
