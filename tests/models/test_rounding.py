"""A result in half precision keeps a small update, and saves a large one by rounding to nearest."""

import json
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from distrain.cli import main
from distrain.commands import generate
from distrain.commands.saved_runs import open_result
from distrain.models import loading
from distrain.results.rounding import TensorToSave, rounded
from tests.support import oracle, tiny
from tests.support.published import tensors_in
from tests.support.runs import Trial

slow = pytest.mark.slow
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
SMALL = {"optim__lr": 3e-5, "optim__eps": 1e-8, "train__steps": 1}
ROWS = tiny.make_rows([12, 9])


def save_base(folder, dtype=torch.bfloat16, kind="llama"):
    oracle.load(tiny.save_model(folder, kind, hidden_size=64, intermediate_size=256)).to(dtype).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_base(tmp_path_factory.mktemp("bf16"))


def export(trial, *flags, source=None):
    out = trial.folder / f"export-{len(list(trial.folder.glob('export-*')))}"
    assert main(["export", str(source or trial.out), str(out), *flags]) == 0
    return tensors_in(out)


def kept(saved, exact, start):
    """The saved update's projection on the exact one."""
    updates = [(saved[name].double() - start[name], exact[name].double() - start[name]) for name in start]
    return sum((ours * true).sum() for ours, true in updates) / sum(true.square().sum() for _, true in updates)


def nearest(exact, dtype=torch.bfloat16):
    return {name: tensor.to(dtype) for name, tensor in exact.items()}


@slow
@pytest.mark.parametrize(("precision", "lora"), [("bf16", None), ("bf16", {"rank": 4}), ("fp16", None)], ids=str)
def test_the_default_result_keeps_a_small_update(tmp_path, precision, lora):
    dtype, base = DTYPES[precision], save_base(tmp_path / "base", DTYPES[precision])
    keys = SMALL | {"optim__lr": 3e-5 if precision == "bf16" else 4e-6}
    trial = Trial(tmp_path, base, ROWS, train__precision=precision, model__lora=lora, **keys).train()
    exact, start = export(trial, "--merge", "--dtype", "fp32"), tensors_in(base)
    saved = export(trial, "--merge") if lora else trial.weights()
    assert {tensor.dtype for tensor in saved.values()} == {dtype}
    assert kept(nearest(exact, dtype), exact, start) < 0.5
    assert kept(saved, exact, start) == pytest.approx(1, abs=0.07)
    torch.testing.assert_close(export(trial, "--merge"), saved, atol=0, rtol=0)


@slow
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_eval_and_generate_of_a_run_see_the_update_that_its_result_keeps(tmp_path, capsys, kind):
    trial = Trial(tmp_path, save_base(tmp_path / "base", kind=kind), ROWS, train__precision="bf16", **SMALL).train()
    losses, matrices = [], []
    for path in map(str, (trial.out, trial.out / "final")):
        capsys.readouterr()
        assert main(["eval", path, "--json"]) == 0
        losses.append(json.loads(capsys.readouterr().out)["eval_loss"])
        source, spec = open_result(path)
        model = generate.load_weights(loading.reopen(source, spec), source, torch.device("cpu"), torch.bfloat16)
        matrices.append({name: each for name, each in model.state_dict().items() if each.dtype == torch.bfloat16})
    torch.testing.assert_close(*matrices, atol=0, rtol=0)
    assert losses[0] < (losses[1] + trial.evaluations()[-1]["eval_loss"]) / 2  # the run's own rounds to nearest


@slow
def test_it_is_kept_from_an_fp32_result_and_without_the_base(tmp_path, base):
    copy = shutil.copytree(base, tmp_path / "base")
    trial = Trial(tmp_path, copy, ROWS, **SMALL).train()
    with_base = export(trial, "--dtype", "bf16")
    assert kept(with_base, trial.weights(), tensors_in(base)) == pytest.approx(1, abs=0.07)
    assert str(tmp_path) not in (trial.out / "final" / "distrain.json").read_text()
    shutil.rmtree(copy)
    for source in (trial.out, trial.out / "final"):
        torch.testing.assert_close(export(trial, "--dtype", "bf16", source=source), with_base, atol=0, rtol=0)


@slow
@pytest.mark.parametrize("start", ["base", "scratch", "lora"])
def test_a_large_update_is_rounded_to_nearest(tmp_path, base, start):
    keys = {"base": {}, "scratch": {"model__config": base}, "lora": {"model__lora": {"rank": 4}}}[start]
    trial = Trial(tmp_path, base, ROWS, **keys).train()
    exact = export(trial, "--merge", "--dtype", "fp32")
    torch.testing.assert_close(export(trial, "--merge", "--dtype", "bf16"), nearest(exact), atol=0, rtol=0)


@slow
def test_an_adapter_keeps_a_small_update_of_its_own_tensors(tmp_path, base):
    lora = {"rank": 64, "also_train": ["lm_head"]}
    first = Trial(tmp_path / "first", base, ROWS, model__lora=lora, **SMALL).train()
    head = "base_model.model.lm_head.weight"
    saved = export(first, "--dtype", "bf16")
    assert kept(saved, first.weights(), {head: tensors_in(base)["lm_head.weight"]}) == pytest.approx(1, abs=0.2)
    more = Trial(tmp_path, base, ROWS, model__adapter=first.folder / "export-0", **SMALL).train()
    factors = {name: tensor for name, tensor in saved.items() if "lora_A" in name}
    assert kept(nearest(more.weights()), more.weights(), factors) < 0.5
    assert kept(export(more, "--dtype", "bf16"), more.weights(), factors) == pytest.approx(1, abs=0.1)


@slow
def test_tied_copies_stay_equal(tmp_path):
    file = save_base(tmp_path / "base", kind="qwen3") / "model.safetensors"
    stored = load_file(file)
    save_file(stored | {"lm_head.weight": stored["model.embed_tokens.weight"].clone()}, file, {"format": "pt"})
    saved = export(Trial(tmp_path, file.parent, ROWS, **SMALL).train(), "--dtype", "bf16")
    assert torch.equal(saved["lm_head.weight"], saved["model.embed_tokens.weight"])
    assert not torch.equal(saved["lm_head.weight"], stored["model.embed_tokens.weight"])


@slow
def test_the_rounding_follows_the_seed_and_not_the_layout(tmp_path, base):
    def result(name, ranks=1, **keys):
        trial = Trial(tmp_path / name, base, ROWS, **SMALL | {"optim__eps": 1e-4}, **keys).train(ranks)
        return torch.cat([tensor.flatten() for tensor in export(trial, "--dtype", "bf16").values()])

    alone = result("alone")
    assert (result("sharded", 2, layout__engine="fsdp") != alone).float().mean() < 1e-3
    assert (result("seeded", seed=7) != alone).float().mean() > 2e-2


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.sampled_from(list(DTYPES.values())), st.floats(-100, 100, width=32))
def test_stochastic_rounding_takes_a_neighbour_without_bias(dtype, number):
    value = torch.full((100, 100), number)
    ((_, result),) = rounded([TensorToSave("w", value, dtype, "w")], lambda _: None, seed=0)
    low, high = result.min(), result.max()
    step = (high.nextafter(torch.full_like(high, torch.inf)).double() - low.double()).item()
    assert low == high or low.nextafter(high) == high
    assert result.double().mean().item() == pytest.approx(number, abs=0.03 * step)
