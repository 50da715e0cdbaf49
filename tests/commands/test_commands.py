"""What a run leaves and says, bad input, and `eval`, `inspect` and `plan`."""

import json
import re
import shutil

import pytest

from distrain.cli import main
from tests.support import oracle, tiny
from tests.support.ranks import Ranks
from tests.support.runs import Trial

slow = pytest.mark.slow


def printed(capsys, *words, status=0):
    capsys.readouterr()
    assert main([str(word) for word in words]) == status
    return capsys.readouterr().out


def test_what_a_run_leaves_and_says(tmp_path, model_of, capsys):
    trial = Trial(tmp_path, model_of("qwen2_moe"))
    other = tiny.write_jsonl(tmp_path / "other.jsonl", tiny.make_rows(seed=1))
    named = [{"path": trial.data, "name": "seen"}, {"path": other, "name": "unseen"}]
    said = printed(capsys, *trial.words(data__eval=named, train__eval_every=2, log__profile=2))
    timed = {"step_time", "tokens_per_s", "peak_memory_gib"}
    assert {
        "step",
        "loss",
        "grad_norm",
        "lr",
        "skipped",
        "tokens",
        "balance_loss",
        "expert_load_max",
    } | timed <= trial.steps()[1].keys()
    assert [line["step"] for line in trial.evaluations()] == [2, 3]
    model, last = oracle.load(trial.out / "final"), trial.evaluations()[-1]
    assert last["eval_loss/unseen"] == pytest.approx(oracle.evaluate(model, tiny.make_rows(seed=1)), rel=1e-5)
    assert last["eval_loss"] == pytest.approx((last["eval_loss/seen"] + last["eval_loss/unseen"]) / 2)

    sizes = {name: parameter.numel() for name, parameter in model.named_parameters()}
    routed, shared = (
        sum(size for name, size in sizes.items() if part in name) for part in (".experts.", ".shared_expert.")
    )
    total = sum(sizes.values())
    assert f"{total:,} total" in said and f"{total - routed // 2:,} active" in said
    assert f"{shared:,} shared experts, {routed:,} routed experts" in said
    assert json.loads((trial.out / "trace-step-2.json").read_text())["traceEvents"]
    assert "distrain" not in (trial.out / "final" / "config.json").read_text()


def test_a_key_with_nothing_to_do_is_named(tmp_path, model_of, capsys):
    said = printed(capsys, *Trial(tmp_path, model_of("qwen3_moe")).words(moe__bias_rate=0.1, moe__balance_weight=0.1))
    assert re.findall(r"(\S+) has no effect", said) == ["moe.bias_rate"]


@pytest.mark.parametrize(
    ("content", "keys", "said"),
    [
        (None, {}, "rows.jsonl"),
        ("", {}, "rows.jsonl"),
        ('{"input_ids": [3, 4]}\n{"input_ids": [3, 4\n', {}, "line 2"),
        ('{"input_ids": [3, 97]}\n', {}, "97"),
        ('{"input_ids": [3, 4]}\n', {"data__max_length": 257}, "256"),
        ('{"input_ids": [3, 4]}\n', {"model__config_overrides": {"hiden_size": 8}}, "The nearest is hidden_size"),
        ('{"input_ids": [3, 4]}\n', {"model__path": "./no/model"}, "no folder"),
    ],
)
def test_bad_input_exits_2_before_any_weight_loads(tmp_path, model_of, capsys, content, keys, said):
    without_weights = shutil.copytree(
        model_of("llama"), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors")
    )
    trial = Trial(tmp_path, without_weights)
    trial.data.unlink() if content is None else trial.data.write_text(content)
    assert said in trial.refusal(capsys, **keys).partition("error: ")[2]


def test_a_checkpoint_kept_for_good_outlives_a_resume_without_the_key(tmp_path, model_of):
    trial = Trial(tmp_path, model_of("llama"), train__steps=7, checkpoint__every=1, checkpoint__keep=1)
    assert trial.train(checkpoint__keep_every=2, train__stop_at_step=5).checkpoints() == [2, 4, 5]
    assert trial.train().checkpoints() == [2, 4, 7]


def test_overwrite_spares_the_tokenizer_that_the_recipe_reads(tmp_path, capsys):
    trial = Trial(tmp_path, tiny.save_text_model(tmp_path / "model")).train()
    said = trial.refusal(capsys, "--overwrite", model__tokenizer=trial.out / "final")
    assert "which model.tokenizer reads" in said and trial.checkpoints() == [3]


def test_generate_refuses_a_prompt_of_no_tokens(tmp_path, capsys):
    assert main(["generate", str(tiny.save_text_model(tmp_path)), ""]) == 2
    assert "The prompt is empty" in capsys.readouterr().err


def slowly_tokenized(words):
    """Rank 0 takes longer over the data than the ranks will wait in a collective."""
    import os
    import time

    from distrain.training.setup import preparing

    prepare = preparing.prepare_corpus
    preparing.prepare_corpus = lambda *args, **kwargs: (
        time.sleep(7 * (os.environ["RANK"] == "0")),
        prepare(*args, **kwargs),
    )[1]
    return main(words)


@slow
def test_slow_tokenizing_outlasts_the_collective_timeout(tmp_path, model_of):
    trial = Trial(tmp_path, model_of("llama"))
    Ranks(2, slowly_tokenized, trial.words(layout__timeout_minutes=0.08)).results()
    assert trial.status()["status"] == "finished"


@pytest.mark.parametrize("keys", [{}, {"model__lora": {"rank": 2}, "model__quantize": "nf4"}], ids=["full", "qlora"])
def test_eval_of_a_run_and_of_a_model(tmp_path, model_of, capsys, keys):
    trial = Trial(tmp_path, model_of("qwen3_moe"), **keys).train()
    own = pytest.approx(trial.evaluations()[-1]["eval_loss"], rel=1e-5)
    assert json.loads(printed(capsys, "eval", trial.out, "--json"))["eval_loss"] == own
    assert (
        json.loads(printed(capsys, "eval", trial.file, f"model.path={trial.out}/final", "--json"))["eval_loss"] == own
    )
    assert f"eval_loss {trial.steps()[0]['loss']:.4f}  perplexity" in printed(capsys, "eval", *trial.words())


def test_inspect_names_what_gets_no_gradient_and_draws_the_graph(tmp_path, model_of, capsys):
    trial = Trial(tmp_path, model_of("llama"), model__model_class="tests.support.own_models:IdleExperts")
    keys = {"model__config": str(trial.model), "model__tokenizer": tiny.save_tokenizer(tmp_path / "tokenizer")}
    report = printed(capsys, "inspect", *trial.words(moe__balance="none", **keys), "--graph", tmp_path / "graph.dot")
    assert "no gradient: never_used.weight" in report
    assert "no gradient: model.layers.0.mlp.experts.2.weight and 1 more like it" in report
    graph = (tmp_path / "graph.dot").read_text()
    assert graph.startswith("digraph") and "q_proj.weight" in graph and "never_used" not in graph
    assert not trial.out.exists()


def test_inspect_counts_by_dtype(tmp_path, model_of, capsys):
    report = printed(
        capsys, "inspect", *Trial(tmp_path, model_of("llama")).words(model__quantize="nf4", model__lora={"rank": 1})
    )
    assert re.search(r"nf4 +frozen +15,360 ", report) and re.search(r"float32 +trainable +928 ", report)


LLAMA_70B = {
    **{"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64},
    **{"num_key_value_heads": 8, "vocab_size": 128256, "head_dim": 128},
}


@pytest.mark.parametrize(
    ("ranks", "keys", "expected"),
    [
        (64, {}, {"fits": True, "engine": "fsdp", "shard_ranks": 32}),
        (8, {}, {"fits": False, "engine": "fsdp", "recompute": False}),
        (8, {"model__quantize": "nf4", "model__lora": {}, "layout__recompute": True}, {"fits": True, "engine": "ddp"}),
    ],
)
@slow
def test_plan_for_a_70b_model_needs_no_weights(tmp_path, model_of, capsys, ranks, keys, expected):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "config.json").write_text(json.dumps(tiny.config_keys("llama", **LLAMA_70B)))
    words = Trial(tmp_path, tmp_path / "model").words(
        train__precision="auto", train__global_batch_size=512, train__steps=40, **keys
    )
    plan = json.loads(printed(capsys, "plan", *words, "--ranks", ranks, "--memory", 80, "--device", "cuda", "--json"))
    assert {key: (plan | plan["layout"])[key] for key in expected} == expected
    assert plan["steps"] == 40 and plan["estimated_memory_gib"] == pytest.approx(
        sum(plan["memory_by_part_gib"].values())
    )
    assert plan["parameters"]["total"] == pytest.approx(70.6e9, rel=0.01)
