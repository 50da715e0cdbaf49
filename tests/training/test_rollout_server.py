"""`rollout.server`, against stand-ins for vLLM and SGLang."""

import json
import threading
from collections import Counter

import pytest
import torch

import distrain
from benchmarks import tool_use
from distrain.cli import main
from distrain.rollouts.server import connection
from tests.support import oracle, tiny
from tests.support.generation_server import Dropped, Refusal, Sglang, Vllm
from tests.support.runs import EPS, RATE, Trial

pytestmark = pytest.mark.slow

LORA = {"model__lora": {"rank": 4, "alpha": 8, "dropout": 0, "train_tokens": False}}
SAMPLES, NEW_TOKENS, TEMPERATURE = 3, 5, 0.8
SAMPLING = ("/v1/completions", "/generate")


def even_ids(completion_ids, **_):
    return [sum(token % 2 == 0 for token in ids) + ids[0] / 1000 for ids in completion_ids]


def always_the_same(completion_ids, **_):
    return [1.0] * len(completion_ids)


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(connection, "PAUSES", (0.001,) * len(connection.PAUSES))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its generation_config.json would shape the samples of a request that left a setting out."""
    folder = tiny.save_text_model(
        tmp_path_factory.mktemp("model"), num_hidden_layers=1, hidden_size=64, intermediate_size=64
    )
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": True, "top_k": 2, "eos_token_id": 2}))
    return folder


@pytest.fixture
def trial(tmp_path, model):
    rollout = {"samples": SAMPLES, "max_new_tokens": NEW_TOKENS, "temperature": TEMPERATURE}
    objective = {"name": "grpo", "rewards": [f"{__file__}:even_ids"]}
    return Trial(tmp_path, model, [{"prompt": "One"}, {"prompt": "Two, too"}], objective=objective, rollout=rollout)


def weights_of_plain_pytorch(model, samples):
    """The update of each step, on the samples that the server drew with that step's weights."""
    model = oracle.load(model)
    optimizer = torch.optim.AdamW(model.parameters(), RATE, (0.9, 0.95), EPS, weight_decay=0)
    for load in sorted({sample["load"] for sample in samples}):
        drawn, loss = [sample for sample in samples if sample["load"] == load], 0
        for prompt in {tuple(sample["prompt"]) for sample in drawn}:
            group = [sample for sample in drawn if tuple(sample["prompt"]) == prompt]
            rewards = torch.tensor(even_ids([sample["ids"] for sample in group]))
            for sample, advantage in zip(group, (rewards - rewards.mean()) / (rewards.std() + 1e-4), strict=True):
                logits = model(torch.tensor([[*prompt, *sample["ids"]]])).logits[0, len(prompt) - 1 : -1]
                own = (logits / TEMPERATURE).log_softmax(1)[range(len(logits)), sample["ids"]]
                importance = (own.detach() - torch.tensor(sample["logprobs"])).exp().clamp(max=3)
                loss = loss - (advantage * importance * own).sum()
        (loss / sum(len(sample["ids"]) for sample in drawn)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


@pytest.mark.parametrize(("kind", "ranks", "engine"), [(Vllm, 2, "fsdp"), (Sglang, 2, "zero3")], ids=["vllm", "sglang"])
def test_the_update_is_weighted_by_the_servers_probabilities_across_a_resume(trial, model, kind, ranks, engine):
    trial.keys |= {"optim__weight_decay": 0, "rollout__max_sampler_gap": 1}
    with kind(model, key="hunter2") as server:
        server.skew = lambda logprobs: [logprobs[0] - 1.5, *(value + 0.1 for value in logprobs[1:])]
        trial.keys["rollout__server"] = server.url.replace("//", "//:hunter2@") + "/v1"
        trial.train(ranks, layout__engine=engine, train__stop_at_step=2).train()
    drawn = [sample for sample in server.samples if sample["temperature"]]
    assert len(drawn) == 3 * 2 * SAMPLES == len({sample.get("seed") or sample["sampling_seed"] for sample in drawn})
    expected = weights_of_plain_pytorch(model, drawn)
    torch.testing.assert_close(oracle.load(trial.out / "final").state_dict(), expected, atol=2e-4, rtol=0)
    assert "eval_reward" in trial.lines()[-1]

    paths = [path for path, _ in server.loads]
    assert len(set(paths)) == len(paths) == 4 and max(len(beside) for _, beside in server.loads) == 2
    assert not list(trial.out.glob("server-weights*"))
    written = [path.read_bytes() for path in trial.out.rglob("*") if path.is_file()]
    assert not any(b"hunter2" in content for content in [trial.output.encode(), *written])


@pytest.mark.parametrize(
    ("kind", "keys", "loads"),
    [
        (Vllm, {}, {"load_lora_adapter": 3}),
        (Sglang, {"model__lora__rslora": True}, {"load_lora_adapter": 3}),
        (Vllm, {"model__quantize": "nf4"}, {"collective_rpc": 1, "load_lora_adapter": 3}),
        (Sglang, {"model__lora__dora": True}, {"update_weights_from_disk": 3}),
    ],
    ids=["lora", "rslora", "qlora", "dora"],
)
def test_the_server_samples_from_the_adapted_model_that_is_trained(trial, model, tmp_path, kind, keys, loads):
    with kind(model) as server:
        shared = {"rollout__server": server.url, "rollout__weights_dir": tmp_path / "shared"}
        trial.train(**LORA, **keys, **shared, data__eval=None, optim__lr=0.05)
    assert all(line["sampler_gap"] < 1e-3 and line["grad_norm"] for line in trial.steps())
    routes = Counter(route.rpartition("/")[2] for route, _ in server.requests)
    assert {route: routes[route] for route in loads} == loads and len(server.loads) == sum(loads.values())
    assert not server.adapters and not list((tmp_path / "shared").iterdir())


@pytest.mark.parametrize("keys", [{}, LORA | {"model__quantize": "nf4"}], ids=["weights", "adapter"])
def test_requests_go_at_once_and_outlast_errors_and_a_restart_between_steps(trial, model, keys):
    seen, all_in = Counter(), threading.Barrier(2 * SAMPLES, timeout=60)

    def before(route, body):
        seen[route] += 1
        if route in SAMPLING and seen[route] <= all_in.parties:
            raise Refusal(503, "busy") if all_in.wait() else Dropped
        if route == "/v1/load_lora_adapter" and seen[route] == 1:
            server.load_adapter(body)
            raise Dropped  # its reply is lost
        if (route, seen[route]) == ("/v1/unload_lora_adapter", 1):
            server.restart()

    with Vllm(model) as server:
        server.before, server.refused_resets = before, 2
        trial.train(**keys, rollout__server=server.url, data__eval=None)
    assert [line["sampler_gap"] < 1e-3 for line in trial.steps()] == [True] * 3


def fail_with(error):
    def before(route, _):
        if route in SAMPLING:
            raise error

    return {"before": before}


FAULTS = {
    "errors": (fail_with(Refusal(500, {"error": {"message": "EngineDead"}})), "with 500: EngineDead"),
    "dropped connections": (fail_with(Dropped()), "cannot be reached"),
    "no ids": (fail_with(Refusal(200, {"choices": [{"text": "a"}]})), "without its ids"),
    "too few log-probabilities": ({"skew": lambda logprobs: logprobs[1:]}, "log-probabilities, when 1 to 5"),
    "NaN": ({"skew": lambda logprobs: [float("nan")] * len(logprobs)}, "not finite"),
    "a cache that stays": ({"refused_resets": 99}, "will not reset its prefix cache"),
    "other weights": ({"skew": lambda logprobs: [value - 0.2 for value in logprobs]}, "sampler_gap is 0.2, above"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_of_the_server_ends_the_run_before_its_update_with_the_last_step_saved(trial, model, capsys, fault):
    changes, message = FAULTS[fault]

    def before(route, _):
        if route == "/collective_rpc" and server.loads:
            vars(server).update({"before": lambda *_: None} | changes)

    with Vllm(model) as server:
        server.before = before
        assert main(trial.words(rollout__server=server.url, rollout__concurrency=1)) == 1
    assert message in capsys.readouterr().err
    assert trial.checkpoints() == [1] and len(trial.steps()) == 1
    assert sum(route in SAMPLING for route, _ in server.requests) <= 2 * 2 * SAMPLES


def test_a_wrong_base_is_found_even_if_every_group_ties(trial, tmp_path, capsys):
    other = tiny.save_text_model(
        tmp_path / "other", num_hidden_layers=1, hidden_size=64, intermediate_size=64, initializer_range=0.3
    )
    with Sglang(other) as server:
        keys = {"rollout__server": server.url, "objective__rewards": [f"{__file__}:always_the_same"]}
        assert main(trial.words(**LORA, **keys)) == 1
    assert "started on this run's base model" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "keys", "message"),
    [
        ({"dev_mode": False}, {}, "VLLM_SERVER_DEV_MODE=1"),
        ({}, {"model__lora": {"rank": 32, "train_tokens": False}}, "greater than max_lora_rank 16. Start it with"),
        ({"processed_logprobs": False}, {}, "--logprobs-mode processed_logprobs"),
        ({"key": "hunter2"}, {}, connection.API_KEY),
        ({"positions": 8}, {}, "takes 8 tokens"),
    ],
    ids=["no dev mode", "a rank too high", "raw log-probabilities", "no key", "a short context"],
)
def test_a_server_that_was_started_wrongly_is_named_before_step_1(trial, model, capsys, options, keys, message):
    with Vllm(model, **options) as server:
        assert message in trial.refusal(capsys, rollout__server=server.url, **keys)
    assert not trial.steps()


def test_episodes_with_tools_go_through_the_server_in_the_users_own_loop(tmp_path):
    model = tool_use.imitating_model(tmp_path, ["111"], seed=0, steps=30, share_of_calls=1)
    rows = [{"prompt": tool_use.question("111")}]
    keys = {"objective": {"name": "grpo", "rewards": [f"{__file__}:even_ids"]}, "data__eval": None}
    keys["rollout"] = {"tools": ["benchmarks.tool_use:look_up"], "samples": 4, "max_new_tokens": 40}
    with Sglang(model) as server:
        trial = Trial(tmp_path, model, rows, **keys, rollout__server=server.url)
        with distrain.Trainer(distrain.load_recipe(trial.file, trial.words()[1:])) as trainer:
            assert trainer.step(rows)["sampler_gap"] < 1e-3
    turns = [sample["prompt"] + sample["ids"] for sample in server.samples[:4]]
    later = [sample["prompt"] for sample in server.samples[4:]]
    assert later and all(any(prompt[: len(turn)] == turn for turn in turns) for prompt in later)
    assert len(server.loads) == 1 and not list(trial.out.glob("server-weights*"))


def test_a_student_is_sampled_on_the_server_and_other_commands_do_without_it(trial, model, tmp_path):
    teacher = tiny.save_text_model(tmp_path / "teacher", num_hidden_layers=1)
    trial.keys["objective"] = {"name": "distill", "teacher": teacher, "on_policy": True}
    with Vllm(model) as server:
        trial.train(rollout__server=server.url, train__steps=2)
    assert len(server.loads) == 3 and all(line["sampler_gap"] < 1e-3 < line["kl"] for line in trial.steps())
    assert "sampler" not in trial.status()["setup"]["kernels"]
    assert distrain.evaluate(trial.out)["eval_loss"] == pytest.approx(trial.lines()[-1]["eval_loss"], rel=1e-3)
    assert "kv_cache_gib" not in distrain.plan(
        distrain.load_recipe(trial.file, trial.words(rollout__server=server.url)[1:])
    )


def test_a_trainer_evaluates_on_the_ranks_once_it_has_left_the_server(trial, model):
    with Vllm(model) as server:
        recipe = distrain.load_recipe(trial.file, trial.words(rollout__server=server.url, train__steps=1)[1:])
        with distrain.Trainer(recipe) as trainer:
            status, drawn = trainer.fit(), len(server.samples)
            assert trainer.evaluate()["eval_reward"] == status["eval_reward"] and len(server.samples) == drawn
