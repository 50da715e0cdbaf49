"""GRPO against plain PyTorch and TRL on the same samples, and the same samples under any layout."""

import copy
import functools
import statistics

import peft
import pytest
import torch
from transformers import AutoTokenizer

import distrain
from tests.support import oracle, rollouts
from tests.support.rollouts import NEW_TOKENS, STOPS, RolloutTrial, grpo_batches
from tests.support.runs import EPS, RATE, assert_same_run

pytestmark = pytest.mark.slow

LORA = {"rank": 4, "alpha": 8}
JOBS = {  # the architecture, the oracle's settings, and more keys
    "dense": ("qwen3", {"average": "samples", "beta": 0.3, "temperature": 0.7}, {}),
    "moe": ("qwen3_moe", {}, {}),
    "hybrid": ("lfm2", {"average": "constant", "scaled": False, "beta": 0.3}, {"model__lora": LORA}),
}
_KEYS = {"average": "objective__average", "scaled": "objective__scale_rewards", "beta": "objective__beta"}


def keys_of(settings):
    return {_KEYS.get(name, f"rollout__{name}"): value for name, value in settings.items()}


@pytest.fixture(scope="module")
def sampling_model(tmp_path_factory):
    return functools.cache(lambda kind: rollouts.save_model(tmp_path_factory.mktemp(kind), kind))


@pytest.fixture(scope="module")
def trial_of(sampling_model):
    def make(job, folder, **keys):
        kind, settings, more = JOBS[job]
        return RolloutTrial(folder, sampling_model(kind), **keys_of(settings) | more | keys)

    return make


@pytest.fixture(scope="module")
def alone(trial_of, tmp_path_factory):
    """Each job on one rank, unbroken."""
    return functools.cache(lambda job: trial_of(job, tmp_path_factory.mktemp(job)).train())


def assert_trained_like(trial, model, settings, reference):
    batches, row_loss = grpo_batches(trial, reference=reference, **settings)
    balance = 0.01 if "moe" in model.config.model_type else 0
    figures = oracle.train(model, batches, [RATE] * len(batches), eps=EPS, row_loss=row_loss, balance=balance)
    for line, expected in zip(trial.steps(), figures, strict=True):
        assert {key: line[key] for key in expected} == pytest.approx(expected, rel=2e-4, abs=1e-6)
    is_adapter = isinstance(model, peft.PeftModel)
    found = trial.weights() if is_adapter else oracle.load(trial.out / "final").state_dict()
    expected = peft.get_peft_model_state_dict(model) if is_adapter else model.state_dict()
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)


def with_adapter(model, folder):
    return peft.PeftModel.from_pretrained(oracle.load(model), folder, is_trainable=True)


@pytest.mark.parametrize("job", JOBS)
def test_the_weights_are_plain_pytorchs_on_the_same_samples(tmp_path, alone, trial_of, job):
    trial, model = alone(job), oracle.load(alone(job).model)
    if "model__lora" in trial.keys:
        model = with_adapter(trial.model, trial_of(job, tmp_path, train__steps=1, optim__lr=0).train().out / "final")
        assert (
            "reference" not in distrain.plan(distrain.load_recipe(trial.file, trial.words()[1:]))["memory_by_part_gib"]
        )
    assert_trained_like(trial, model, JOBS[job][1], oracle.load(trial.model))


@pytest.mark.parametrize(
    ("job", "first", "then"),
    [
        ("dense", (2, "fsdp", 1, {}), (3, "zero1", 30, {})),
        ("dense", (2, "ddp", 500, {"context_parallel": 2}), (1, "zero2", 1, {})),
        ("moe", (3, "zero3", 1, {}), (2, "fsdp", 40, {"expert_parallel": 2})),
        ("hybrid", (3, "fsdp", 30, {"recompute": True}), (2, "zero3", 500, {})),
    ],
    ids=["fsdp-zero1", "context-zero2", "zero3-experts", "fsdp-zero3"],
)
def test_any_layout_draws_the_same_samples_across_a_kill(tmp_path, alone, trial_of, job, first, then):
    """Others' bugs: a loss that changes with accumulation, and a resume that samples from the first weights."""

    def layout(_, engine, micro_tokens, more):
        return {"layout": {"engine": engine, "micro_tokens": micro_tokens} | more, "layout__engine": engine}

    trial = trial_of(job, tmp_path, checkpoint__every=1)
    (tmp_path / "hang").touch()
    started = trial.start(first[0], **layout(*first))
    started.wait_until(lambda: (tmp_path / "hanging").exists() and trial.checkpoints())
    started.kill()
    (tmp_path / "hang").unlink()
    trial.train(then[0], **layout(*then))
    assert trial.samples() == alone(job).samples()
    assert_same_run(trial, alone(job), exactly=False)
    assert [line["completions"] for line in trial.rollouts()] == [line["completions"] for line in alone(job).rollouts()]


def test_the_sampler_has_the_temperature_and_each_steps_weights(alone):
    """Others' bugs: log-probabilities without the temperature, and a cached prompt that outlives its weights."""
    steps = alone("dense").steps()
    assert steps[0]["kl"] == pytest.approx(0, abs=1e-9) and steps[2]["kl"] > 1e-2
    assert all(line["sampler_gap"] < 1e-5 for line in steps)


def test_each_sample_has_noise_of_its_own_and_is_scored_once(alone):
    """Others' bug: one seed for a whole group."""
    trial = alone("moe")
    samples = [tuple(ids) for line in trial.scored() for ids in line["group"]]
    long = [ids for ids in samples if len(ids) > 2]
    assert len(samples) == 3 * 4 * 4 and len(set(long)) == len(long) > 20
    assert all(not set(ids[:-1]) & set(STOPS) and (ids[-1] in STOPS or len(ids) == NEW_TOKENS) for ids in samples)


def test_sampled_ids_are_not_tokenized_again(alone):
    """Others' bug. These samples are no valid text, so the runs that equal plain PyTorch have learned the ids."""
    tokenizer, rows = AutoTokenizer.from_pretrained(alone("moe").model), alone("moe").oracle_rows(1)
    assert sum(tokenizer.encode(tokenizer.decode(row["ids"])) != row["ids"] for row in rows) > len(rows) / 2
    assert alone("moe").steps()[0]["tokens"] == sum(len(row["input_ids"]) for row in rows if not row["is_tied"])


def test_the_metrics_and_rollouts_describe_the_samples(alone):
    trial = alone("moe")
    rows, line = trial.oracle_rows(2), trial.steps()[1]
    rewards = [row["reward"] for row in rows if row["reward"] is not None]
    expected = {
        "reward": statistics.mean(rewards),
        "reward_std": statistics.stdev(rewards),
        "reward/length": statistics.mean(len(row["ids"]) for row in rows[:4] + rows[12:]),
        "completion_tokens": statistics.mean(len(row["ids"]) for row in rows),
        "cut_off": statistics.mean(row["ids"][-1] not in STOPS for row in rows),
        "tied_groups": statistics.mean(row["is_tied"] for row in rows),
    }
    assert {name: line[name] for name in expected} == pytest.approx(expected) and "kl" not in line
    groups = [group for group in trial.rollouts() if group["step"] == 2]
    assert [group["row"] for group in groups] == [f"{trial.data}, line {number}" for number in (1, 2, 3, 4)]
    for key in ("reward", "advantage"):
        assert [each for group in groups for each in group[f"{key}s"]] == pytest.approx([row[key] for row in rows])


@pytest.mark.parametrize("beta", [0, 0.4])
@pytest.mark.parametrize(("loss_type", "average"), [("dapo", "tokens"), ("grpo", "samples"), ("dr_grpo", "constant")])
@pytest.mark.filterwarnings("ignore")
def test_the_gradient_is_trls(tmp_path, alone, sampling_model, loss_type, average, beta):
    import datasets
    import trl

    model, reference, scaled = sampling_model("qwen3"), alone("dense").out / "final", loss_type != "dr_grpo"
    keys = keys_of({"average": average, "scaled": scaled, "beta": beta, "temperature": 0.8})
    keys |= {"objective__reference": reference} if beta else {}
    sgd = {"optim": {"name": "sgd", "lr": 1, "max_grad_norm": None, "schedule": "constant"}, "train__steps": 1}
    trial = RolloutTrial(tmp_path, model, **keys | sgd).train()
    rows = trial.oracle_rows(1)
    settings = {"num_generations": 4, "max_completion_length": NEW_TOKENS, "temperature": 0.8, "beta": beta}
    settings |= {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 2, "shuffle_dataset": False}
    settings |= {
        "optim": "sgd",
        "learning_rate": 1,
        "max_grad_norm": 0,
        "lr_scheduler_type": "constant",
        "max_steps": 1,
    }
    settings |= {
        "use_cpu": True,
        "bf16": False,
        "report_to": [],
        "save_strategy": "no",
        "gradient_checkpointing": False,
    }
    drawn = {"prompt_ids": [row["prompt_ids"] for row in rows], "completion_ids": [row["ids"] for row in rows]}
    trainer = trl.GRPOTrainer(
        oracle.load(model),
        [rollouts.low_ids, rollouts.length],
        trl.GRPOConfig(
            tmp_path / "trl", loss_type=loss_type, scale_rewards=scaled, reward_weights=rollouts.WEIGHTS, **settings
        ),
        datasets.Dataset.from_list(trial.rows),
        processing_class=AutoTokenizer.from_pretrained(model, pad_token="<pad>"),
        rollout_func=lambda *_: drawn | {"logprobs": None},
    )
    if beta:
        trainer.ref_model.load_state_dict(oracle.load(reference).state_dict())
    trainer.train()
    assert trial.steps()[0]["grad_norm"] > 0.01
    torch.testing.assert_close(
        oracle.load(trial.out / "final").state_dict(), trainer.model.state_dict(), atol=2e-6, rtol=0
    )


def test_a_step_of_tied_groups_runs_no_row_and_is_an_update(tmp_path, sampling_model, capsys):
    prompts = [("one", "plain"), ("two", "ties")]
    trial = RolloutTrial(tmp_path, sampling_model("qwen3_moe"), prompts, train__global_batch_size=1, train__steps=2)
    first, second = trial.train(checkpoint__every=1).steps()
    assert (second["tokens"], second["grad_norm"], second["loss"], second["skipped"]) == (0, 0, 0, False)
    before, after = (trial.saved_state(step)["optimizer/exp_avg/lm_head.weight"] for step in (1, 2))
    assert first["grad_norm"] > 0 and "warning" not in capsys.readouterr().out
    torch.testing.assert_close(after, 0.9 * before)


def test_the_reference_of_an_adapter_that_goes_on_includes_it_and_shares_its_base(tmp_path, alone, trial_of):
    start = alone("hybrid").out / "final"
    trial = trial_of("hybrid", tmp_path, model__adapter=start).train(train__stop_at_step=1)
    trial.train(1, layout__engine="fsdp", train__stop_at_step=2).train(2, layout__engine="zero3")
    assert "on the same base weights" in trial.output
    model = with_adapter(trial.model, start)
    assert_trained_like(trial, model, JOBS["hybrid"][1], copy.deepcopy(model))


def test_a_branch_keeps_the_reference_and_a_resume_refuses_another(tmp_path, alone, trial_of, capsys):
    origin = alone("dense")
    branch = trial_of("dense", tmp_path / "branch", checkpoint__resume_from=origin.out, train__steps=4).train()
    assert branch.steps()[0]["kl"] > 1e-2
    reference = rollouts.save_model(tmp_path / "reference", "qwen3")
    trial = trial_of("dense", tmp_path, objective__reference=reference).train(train__stop_at_step=1)
    rollouts.save_model(reference, "qwen3", initializer_range=0.2)
    assert "reference model: its content has changed" in trial.refusal(capsys)


def test_qlora_on_experts_with_trained_modules_is_its_own_reference(tmp_path, trial_of):
    lora = LORA | {"experts": True, "also_train": ["embed_tokens", "lm_head"]}
    trial = trial_of("moe", tmp_path, model__lora=lora, model__quantize="nf4", objective__beta=0.1).train()
    first, _, last = trial.steps()
    assert first["kl"] == pytest.approx(0, abs=1e-8) and last["kl"] > 1e-3 and last["sampler_gap"] < 1e-4


def test_a_prompts_loss_weight_multiplies_its_samples(tmp_path, alone, trial_of):
    trial = trial_of("dense", tmp_path, train__steps=1)
    rollouts.tiny.write_jsonl(trial.data, [row | {"loss_weight": -2} for row in trial.rows])
    line, plain = trial.train().steps()[0], alone("dense").steps()[0]
    assert (line["loss"], line["grad_norm"]) == pytest.approx((-2 * plain["loss"], 2 * plain["grad_norm"]), rel=1e-4)


def test_on_policy_distillation_is_the_reverse_kl_on_the_students_samples(tmp_path, sampling_model):
    """The teacher lacks the ids that pad the student's vocabulary."""
    student, teacher = rollouts.save_model(tmp_path / "student", vocab_size=320), sampling_model("qwen3")
    keys = {"objective__name": "distill", "objective__on_policy": True, "objective__teacher": teacher}
    keys |= {"rollout__temperature": 0.7, "train__steps": 1, "layout__micro_tokens": 30}
    trial = RolloutTrial(tmp_path, student, **keys)
    recipe = distrain.load_recipe(trial.file, trial.words()[1:])
    with distrain.Trainer(recipe.model_copy(update={"output_dir": str(tmp_path / "api")})) as trainer:
        drawn = trainer.generate(trial.rows, n=4, temperature=0.7, max_new_tokens=NEW_TOKENS)
    rows = [{"input_ids": sample.row["input_ids"], "ids": sample.ids} for sample in drawn]
    assert max(max(row["ids"]) for row in rows) > 258
    frozen, model = oracle.load(teacher), oracle.load(student)

    def row_loss(model, row, rows):
        ours = rollouts.log_softmax_of(model, row, 0.7)[:, :259].log_softmax(1)
        known = row | {"input_ids": [min(each, 258) for each in row["input_ids"]]}
        theirs = rollouts.log_softmax_of(frozen, known, 0.7).detach()
        return (ours.exp() * (ours - theirs)).sum() / sum(len(each["ids"]) for each in rows)

    (expected,) = oracle.train(model, [rows], [RATE], eps=EPS, row_loss=row_loss)
    (line,) = trial.train(2, layout__engine="zero3", data__eval=trial.data).steps()
    assert 0 < trial.evaluations()[0]["eval_loss"] == trial.evaluations()[0]["eval_kl"]
    assert {key: line[key] for key in expected} == pytest.approx(expected, rel=2e-4) and line["sampler_gap"] < 1e-5
    torch.testing.assert_close(oracle.load(trial.out / "final").state_dict(), model.state_dict(), atol=2e-4, rtol=0)
