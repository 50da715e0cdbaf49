"""Splitting a batch changes nothing: every layout gives what plain PyTorch gives on the whole batch."""

import pytest
import torch
from transformers import AutoTokenizer

from tests.support import oracle, tiny
from tests.support.runs import EPS, RATE, Trial, assert_like_oracle

slow = pytest.mark.slow
ENGINES = [
    *[(engine, "none") for engine in ("ddp", "fsdp", "zero1", "zero2", "zero3")],
    *[("zero1", "optimizer"), ("zero2", "optimizer"), ("zero3", "optimizer"), ("zero3", "all"), ("fsdp", "all")],
]
# Six rows a step. On 2 ranks, at 40 tokens a micro-batch, the steps take 1, 3 and 2 micro-batches.
VARYING = (5, 9, 12, 3, 7, 4, 38, 33, 30, 36, 31, 35, 30, 25, 22, 2, 3, 2)
TUNED = {"optim__weight_decay": 0.1, "optim__max_grad_norm": 0.5, "moe__balance": "none"}
BALANCED = TUNED | {"moe__balance": "loss", "moe__balance_weight": 0.5, "moe__z_loss_weight": 0.05}


def compare(trial, size=None, **oracle_options):
    model = oracle.load(trial.model)
    if trial.keys["moe__balance"] != "none":
        oracle_options |= {"balance": 0.5 * (trial.keys["moe__balance"] == "loss"), "z_loss": 0.05}
    figures = oracle.train(model, trial.batches(size), [RATE] * 3, clip=0.5, decay=0.1, eps=EPS, **oracle_options)
    assert all(step["grad_norm"] > 0.5 for step in figures), "clipping must bite for the test to mean something"
    assert_like_oracle(trial, model, figures)


def trial_of(tmp_path, model_of, kind, rows=None):
    return Trial(tmp_path, model_of(kind), rows, **(TUNED if kind in ("llama", "qwen3") else BALANCED))


@pytest.mark.parametrize("kind", ["qwen3", "qwen2_moe"])
@pytest.mark.parametrize(
    ("ranks", "micro_tokens"),
    [(1, 1), (1, 64), (1, 4096), *(pytest.param(*case, marks=slow) for case in [(2, 40), (3, 1), (3, 4096)])],
)
def test_any_ranks_and_any_micro_tokens(tmp_path, model_of, kind, ranks, micro_tokens):
    trial = trial_of(tmp_path, model_of, kind).train(ranks, layout__micro_tokens=micro_tokens)
    compare(trial)
    assert trial.status()["setup"]["ranks"] == ranks


@slow
@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral", "deepseek_v3", "gpt_oss"])
def test_balance_loss_of_each_family(tmp_path, model_of, kind):
    compare(trial_of(tmp_path, model_of, kind).train(2, layout__micro_tokens=50, layout__recompute=True))


@slow
@pytest.mark.parametrize("kind", ["qwen3", "qwen2_moe"])
@pytest.mark.parametrize(("engine", "offload"), ENGINES)
def test_every_engine_with_varying_numbers_of_micro_batches(tmp_path, model_of, kind, engine, offload):
    trial = trial_of(tmp_path, model_of, kind, tiny.make_rows(VARYING))
    trial.train(2, layout__engine=engine, layout__offload=offload, layout__micro_tokens=40, train__global_batch_size=6)
    compare(trial, size=6)
    assert {key: trial.status()["setup"][key] for key in ("ranks", "engine", "offload")} == {
        "ranks": 2,
        "engine": engine,
        "offload": offload,
    }


@slow
@pytest.mark.parametrize("engine", ["ddp", "fsdp", "zero1", "zero2", "zero3"])
def test_fewer_rows_than_ranks_with_bias_balancing_and_recomputation(tmp_path, model_of, engine):
    trial = trial_of(tmp_path, model_of, "deepseek_v3", tiny.make_rows((41, 4)))
    trial.keys["moe__balance"] = "bias"
    trial.train(3, layout__engine=engine, layout__recompute=True, moe__bias_rate=0.05, train__eval_every=1)
    compare(trial, bias_rate=0.05)
    (name,) = [name for name in trial.weights() if name.endswith("e_score_correction_bias")]
    assert trial.weights()[name].abs().max() > 0
    assert torch.equal(trial.weights()[name], trial.saved_state()[f"weights/{name}"])


@slow
@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (2, {"layout__expert_parallel": 2}),
        (4, {"layout__expert_parallel": 2, "layout__recompute": True}),
        (4, {"layout__shard_ranks": 2}),
        (4, {"layout__shard_ranks": 2, "layout__expert_parallel": 2}),
        (2, {"layout__shard_ranks": 1}),
    ],
    ids=str,
)
def test_expert_parallelism_and_shard_groups(tmp_path, model_of, ranks, layout):
    trial = trial_of(tmp_path, model_of, "qwen2_moe").train(ranks, layout__micro_tokens=35, **layout)
    compare(trial)
    assert trial.status()["setup"]["engine"] == "fsdp"


@slow
@pytest.mark.parametrize("kind", ["gpt_oss", "mixtral"])
def test_expert_parallelism_in_other_families(tmp_path, model_of, kind):
    compare(trial_of(tmp_path, model_of, kind).train(2, layout__expert_parallel=2))


@slow
def test_a_rank_whose_experts_get_no_token(tmp_path, model_of):
    model = oracle.load(model_of("deepseek_v3"))
    model.model.layers[1].mlp.gate.e_score_correction_bias[:2] = (
        10  # the other two, which rank 1 holds, are never chosen
    )
    model.save_pretrained(tmp_path / "model")
    trial = Trial(tmp_path, tmp_path / "model", **BALANCED).train(2, layout__expert_parallel=2, layout__recompute=True)
    compare(trial)
    assert {line["expert_load_max"] for line in trial.steps()} == {2}


def test_short_rows_count_only_predicted_positions(tmp_path, model_of):
    rows = [{"input_ids": list(range(5, 5 + n)), "labels": list(range(5, 5 + n))} for n in (2, 3, 4, 5)]
    trial = trial_of(tmp_path, model_of, "llama", rows).train()
    compare(trial)
    assert trial.evaluations()[-1]["eval_tokens"] == 1 + 2 + 3 + 4


def test_balance_weight_reaches_the_router(tmp_path, model_of):
    def router_after(weight):
        trial = Trial(tmp_path / str(weight), model_of("qwen3_moe"), optim__name="sgd", train__steps=1)
        return trial.train(moe__balance_weight=weight).weights()["model.layers.0.mlp.gate.weight"]

    assert (router_after(1.0) - router_after(0.0)).abs().max() > 1e-4


@slow
@pytest.mark.parametrize("kind", ["qwen2_moe", "lfm2"])
def test_documents_in_a_window_do_not_see_each_other(tmp_path, kind):
    texts = ["Short.", "A somewhat longer one.", "x", "And the last of them."]
    model = tiny.save_text_model(tmp_path / "model", kind)
    trial = Trial(tmp_path, model, [{"text": text} for text in texts], train__global_batch_size=1, train__steps=1)
    (line,) = trial.train(data__max_length=128).steps()
    tokenizer = AutoTokenizer.from_pretrained(model)
    documents = [[*tokenizer.encode(text), tokenizer.eos_token_id] for text in texts]
    expected = oracle.evaluate(oracle.load(model), [{"input_ids": ids, "labels": ids} for ids in documents])
    assert line["loss"] == pytest.approx(expected, rel=1e-5)
