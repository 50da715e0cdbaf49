"""Training on images equals the stock processor and plain PyTorch, a row at a time."""

import functools
import json
import shutil
from dataclasses import replace

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch.nn import functional as F

import distrain
from distrain.cli import main
from distrain.engines.layout import Layout
from distrain.runtime.world import World
from distrain.training import setup
from distrain.training.batch_loader import RowList
from tests.support import gpu, oracle, runs, vision_models
from tests.support.published import tensors_in
from tests.support.ranks import Ranks
from tests.support.vision_models import FAMILIES

ENGINES = ("ddp", "fsdp", "zero1", "zero2", "zero3")
BATCH = 3
EPS = 1e-3  # Gemma 4 scales its tower's output up, and with it the rounding that Adam makes whole steps of
# The sizes of each row's images. In step 1 one rank has no image, and step 2 has none at all.
SIZES = [[(20, 12), (9, 30), (20, 12)], [], [], [], [], [], [(30, 30)], [(12, 20)], [(30, 30), (16, 8)]]
PROJECTORS = ("connector", "merger", "multi_modal_projector", "embed_vision")
TOWERS = ("vision_model", "visual", "vision_tower")


@pytest.fixture(scope="module")
def base_of(tmp_path_factory):
    return functools.cache(lambda family: vision_models.save_vision_model(tmp_path_factory.mktemp(family), family))


def part_of(name):
    return "projector" if any(word in name for word in PROJECTORS) else any(word in name for word in TOWERS)


def trains(name, train_vision):
    return not part_of(name) or train_vision is True or part_of(name) == train_vision


def chats(folder, sizes=SIZES):
    folder.mkdir(parents=True, exist_ok=True)
    for number, of_row in enumerate(sizes):
        pictures = [vision_models.picture(*size, seed=10 * number + index) for index, size in enumerate(of_row)]
        paths = [str(folder / f"{number}-{index}.png") for index in range(len(pictures))]
        for picture, path in zip(pictures, paths, strict=True):
            picture.save(path)
        parts = [part for _ in paths for part in ({"type": "image"}, {"type": "text", "text": "and"})]
        user = {"role": "user", "content": [*parts, {"type": "text", "text": f"what {number}?"}]}
        yield user, pictures, paths


def answer(text):
    return {"role": "assistant", "content": text}


def stock_row(base, user, pictures, text):
    inputs = vision_models.stock_inputs(base, [user, answer(text)], pictures)
    ids, learned = inputs["input_ids"][0].tolist(), len(text) + 1  # a token a letter, and the stop token
    return {"input_ids": ids, "labels": [-100] * (len(ids) - learned) + ids[-learned:], "inputs": inputs}


def image_trial(folder, base, **keys):
    """The trial, and its rows as stock transformers makes them."""
    texts = [f"it is {'very ' * (number % 3)}{number}" for number in range(len(SIZES))]
    rows = list(zip(chats(folder), texts, strict=True))
    records = [{"messages": [user, answer(text)], "images": paths} for (user, _, paths), text in rows]
    usual = {"train__global_batch_size": BATCH, "moe__balance": "none", "optim__eps": EPS}
    trial = runs.Trial(folder, base, records, **usual | keys)
    return trial, [stock_row(base, user, pictures, text) for (user, pictures, _), text in rows]


def stock_model(folder):
    return oracle.load(folder, transformers.AutoModelForImageTextToText)


def summed_loss(model, row):
    logits = model(**row["inputs"], use_cache=False).logits[0]
    return F.cross_entropy(logits[:-1], torch.tensor(row["labels"][1:]), reduction="sum")


@torch.no_grad()
def mean_loss(model, rows):
    return sum(summed_loss(model.eval(), row) for row in rows).item() / oracle.targets_in(rows)


def train_stock(model, rows, rate=runs.RATE, sgd=False):
    def row_loss(model, row, batch):  # an unused weight has a gradient of zero, as the guarantees say
        return summed_loss(model, row) / oracle.targets_in(batch) + sum(0 * p.sum() for p in model.parameters())

    batches = [rows[first : first + BATCH] for first in range(0, len(rows), BATCH)]
    return oracle.train(model, batches, [rate] * len(batches), sgd=sgd, eps=EPS, row_loss=row_loss)


def assert_same_steps(trial, figures, first=0):
    found = [line[key] for line in trial.steps()[first:] for key in ("loss", "grad_norm")]
    assert found == pytest.approx([each[key] for each in figures for key in ("loss", "grad_norm")], rel=2e-4)


def assert_full_run_like_stock(trial, rows, train_vision):
    model = stock_model(trial.model)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(trains(name, train_vision))
    assert_same_steps(trial, train_stock(model, rows))
    assert trial.evaluations()[-1]["eval_loss"] == pytest.approx(mean_loss(model, rows), rel=2e-4)
    torch.testing.assert_close(stock_model(trial.out / "final").state_dict(), model.state_dict(), atol=2e-4, rtol=0)


def train_each(commands):
    for file, *overrides in commands:
        distrain.train(distrain.load_recipe(file, overrides))


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
def test_each_family_equals_plain_pytorch(tmp_path, base_of, engine):
    """Over the engines, every two of family, engine, `train_vision`, ranks and resuming meet."""
    cases, commands, j = {}, {1: [], 2: []}, ENGINES.index(engine)
    for i, family in enumerate(FAMILIES):
        train_vision, ranks = (False, "projector", True)[(i + j) % 3], 1 + (i + j) % 2
        trial, rows = image_trial(tmp_path / family, base_of(family), model__train_vision=train_vision)
        stops = [{"train__stop_at_step": 1}] if (i + 2 * j) % 5 == 0 else []
        commands[ranks] += [trial.words(layout__engine=engine, **keys) for keys in [*stops, {}]]
        cases[family] = trial, rows, train_vision
    for ranks, of_ranks in commands.items():
        Ranks(ranks, train_each, of_ranks).results()
    for family, (trial, rows, train_vision) in cases.items():
        assert_full_run_like_stock(trial, rows, train_vision)
        assert (trial.status()["setup"]["kernels"]["batches"] == "padded") == family.startswith("gemma")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "train_vision", "ranks", "keys"),
    [
        ("qwen3_vl", True, 2, {"layout__context_parallel": 2, "layout__engine": "fsdp"}),
        ("qwen3_vl_moe", "projector", 2, {"layout__expert_parallel": 2}),
        ("mistral3", True, 2, {"layout__recompute": True, "layout__engine": "zero3", "layout__micro_tokens": 1}),
        ("qwen2_5_vl", True, 1, {"layout__recompute": "selective", "layout__kernels": {"batches": False}}),
        ("smolvlm", True, 1, {"layout__kernels": "none"}),
    ],
    ids=["context parallel", "expert parallel", "checkpointing", "padded", "no kernels"],
)
def test_other_layouts_change_nothing(tmp_path, base_of, family, train_vision, ranks, keys):
    trial, rows = image_trial(tmp_path, base_of(family), model__train_vision=train_vision, **keys)
    assert_full_run_like_stock(trial.train(ranks), rows, train_vision)


def test_the_projector_trains_alone_also_in_a_step_without_images(tmp_path, base_of):
    keys = {"model__train_vision": "projector", "model__freeze": ["text_model", "lm_head"]}
    trial, rows = image_trial(tmp_path, base_of("smolvlm"), **keys)
    model = stock_model(trial.model).requires_grad_(False)
    model.model.connector.requires_grad_(True)
    assert_same_steps(trial.train(), train_stock(model, rows))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "train_vision", "ranks", "keys"),
    [
        ("mistral3", False, 1, {}),
        ("qwen3_vl", "projector", 2, {"layout__engine": "fsdp"}),
        ("gemma3", "projector", 2, {"layout__engine": "zero3"}),
        ("gemma4", True, 1, {"model__lora__targets": ["q_proj"]}),
        ("qwen2_5_vl", True, 1, {"model__lora__targets": ["q_proj"], "model__quantize": "nf4"}),
    ],
    ids=lambda value: "-".join(map(str, value.values())) if isinstance(value, dict) else None,
)
def test_adapters_train_as_in_peft(tmp_path, base_of, family, train_vision, ranks, keys):
    """The oracle starts from the adapter after step 1, since the first values are distrain's own draw."""
    keys = keys | {"model__train_vision": train_vision, "model__lora__rank": 2, "model__lora__train_tokens": False}
    trial, rows = image_trial(tmp_path, base_of(family), optim__name="sgd", optim__lr=0.3, **keys)
    trial.train(ranks, checkpoint__every=1, checkpoint__keep=3)
    assert main(["export", str(trial.out / "checkpoints" / "step-1"), str(tmp_path / "first")]) == 0
    base = trial.out / "final" / "base" if "model__quantize" in keys else trial.model
    model = peft.PeftModel.from_pretrained(stock_model(base), tmp_path / "first", is_trainable=True)
    assert_same_steps(trial, train_stock(model, rows[BATCH:], rate=0.3, sgd=True), first=1)
    result = peft.PeftModel.from_pretrained(stock_model(base), trial.out / "final")
    torch.testing.assert_close(result.state_dict(), model.state_dict(), atol=2e-4, rtol=0)
    expected = {False: {False}, "projector": {False, "projector"}, True: {False, "projector", True}}[train_vision]
    assert {part_of(name) for name in trial.weights()} == expected
    assert all("lora_" in name for name in trial.weights())
    assert main(["export", str(trial.out), str(tmp_path / "merged"), "--merge"]) == 0
    assert mean_loss(stock_model(tmp_path / "merged"), rows) == pytest.approx(mean_loss(model, rows), rel=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_pairs_equal_plain_dpo(tmp_path, base_of, family):
    base, answers, beta = base_of(family), ("yes it is", "no"), 0.1
    prompts = list(chats(tmp_path, SIZES[::2]))
    records = [
        {"prompt": [user], "chosen": [answer(answers[0])], "rejected": [answer(answers[1])], "images": paths}
        for user, _, paths in prompts
    ]
    keys = {"objective__name": "dpo", "objective__beta": beta, "model__train_vision": True, "train__steps": 2}
    trial = runs.Trial(tmp_path, base, records, optim__name="sgd", **keys).train()
    pairs = [[stock_row(base, user, pictures, text) for text in answers] for user, pictures, _ in prompts]
    model, reference = stock_model(base), stock_model(base).requires_grad_(False)

    def pair_loss(model, row, batch):
        chosen, rejected = (summed_loss(reference, each) - summed_loss(model, each) for each in row["pair"])
        return -F.logsigmoid(beta * (chosen - rejected)) / len(batch)

    batch = [{"input_ids": pair[0]["input_ids"], "pair": pair} for pair in pairs]
    assert_same_steps(trial, oracle.train(model, [batch] * 2, [runs.RATE] * 2, sgd=True, row_loss=pair_loss))
    assert ("prefixes" in trial.status()["setup"]["kernels"]) == (family == "qwen3_vl")


def test_an_image_of_one_token_trains_alone_in_a_micro_batch(tmp_path, base_of):
    """Stock Mistral 3 takes such an image only beside another."""
    base, (user, pictures, paths) = base_of("mistral3"), next(chats(tmp_path, [[(8, 8)]]))
    trial = runs.Trial(tmp_path, base, [{"messages": [user, answer("so")], "images": paths}], train__steps=1)
    row = stock_row(base, user, pictures, "so")
    logits = stock_model(base)(**{key: torch.cat([value] * 2) for key, value in row["inputs"].items()}).logits[0]
    expected = F.cross_entropy(logits[:-1], torch.tensor(row["labels"][1:])).item()
    assert trial.train(model__train_vision=True).steps()[0]["loss"] == pytest.approx(expected, rel=2e-4)


def test_a_new_model_comes_out_with_its_processor(tmp_path, base_of, capsys):
    trial, rows = image_trial(tmp_path, base_of("smolvlm"), model__config=base_of("smolvlm"), train__steps=1)
    assert "Set model.train_vision=true" in trial.refusal(capsys)
    final = trial.train(model__train_vision=True).out / "final"
    assert type(transformers.AutoProcessor.from_pretrained(final)).__name__ == "Idefics3Processor"
    assert trial.evaluations()[-1]["eval_loss"] == pytest.approx(mean_loss(stock_model(final), rows), rel=2e-4)


def test_a_base_that_lacks_its_projector_is_refused(tmp_path, base_of, capsys):
    base = shutil.copytree(base_of("smolvlm"), tmp_path / "base")
    weights = {name: tensor for name, tensor in tensors_in(base).items() if part_of(name) != "projector"}
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    assert "lacks 1 of its tensors" in image_trial(tmp_path, base)[0].refusal(capsys)


def test_a_run_on_text_loads_no_tower(tmp_path, base_of):
    records = [{"messages": [user, answer("so")]} for user, *_ in chats(tmp_path, [[], []])]
    facts = runs.Trial(tmp_path, base_of("smolvlm"), records, model__train_vision=True).train().status()["setup"]
    of_text = (p.numel() for name, p in stock_model(base_of("smolvlm")).named_parameters() if not part_of(name))
    assert facts["parameters"]["total"] == sum(of_text)
    assert "model.train_vision has no effect: there are no images" in facts["notes"]


def test_a_plan_counts_the_tower(tmp_path, base_of, capsys):
    trial, _ = image_trial(tmp_path, base_of("qwen3_vl"))

    def plan(**keys):
        assert main(["plan", *trial.words("--json", "--gpu", "H100", train__precision="bf16", **keys)]) == 0
        return json.loads(capsys.readouterr().out)

    frozen, trained = plan(), plan(model__train_vision=True)
    of_vision = sum(p.numel() for name, p in stock_model(trial.model).named_parameters() if part_of(name))
    assert frozen["parameters"]["vision"] == of_vision
    assert trained["parameters"]["trainable"] == frozen["parameters"]["trainable"] + of_vision
    assert trained["memory_by_part_gib"]["tower"] > frozen["memory_by_part_gib"]["tower"] > 0
    assert trained["compute_seconds"] > frozen["compute_seconds"]


def test_ranks_get_equal_work_in_the_tower(tmp_path, base_of):
    """The rows are equally long, so by their tokens alone the first and the third would go to one rank."""
    trial, world = image_trial(tmp_path, base_of("smolvlm"))[0], World(torch.device("cpu"))
    job = setup.prepare(distrain.load_recipe(str(trial.file)), world)
    loader = setup.build(job, setup.plan(job, world), world).loader
    seeing = job.corpus.train.row(int(job.corpus.train.pick(0, 1)[0]))
    rows = RowList([seeing, replace(seeing, images=())] * 2)
    for rank in (0, 1):
        own = replace(loader, dims=Layout("ddp").parallel_dims(2, rank)).read(rows, np.arange(4))
        assert sorted(bool(row.images) for group in own.groups for row in group) == [False, True]


@pytest.mark.parametrize("family", ["qwen3_vl", pytest.param("gemma3", marks=pytest.mark.slow)])
def test_generation_equals_stock_generate(tmp_path, base_of, family):
    base, prompts = base_of(family), list(chats(tmp_path, SIZES[:2] + SIZES[-2:]))
    rows = [{"messages": [user], "images": paths} for user, _, paths in prompts]
    model, expected = stock_model(base), []
    for user, pictures, _ in prompts:
        inputs = vision_models.stock_inputs(base, [user], pictures, add_generation_prompt=True)
        output = model.generate(**inputs, max_new_tokens=5, output_logits=True, return_dict_in_generate=True)
        expected.append(torch.cat(output.logits).log_softmax(1).amax(1).tolist())
    in_a_batch = distrain.generate(base, rows, max_new_tokens=5)
    alone = distrain.generate(base, rows[:1], max_new_tokens=5)
    for sample, logprobs in zip([*in_a_batch, *alone], [*expected, expected[0]], strict=True):
        assert sample.logprobs == pytest.approx(logprobs, abs=1e-4)


def sample_and_score(words, prompts, placeholder):
    with distrain.Trainer(distrain.load_recipe(words[0], words[1:])) as trainer:
        samples = trainer.generate(prompts, n=2, temperature=1.0, max_new_tokens=4)
        stray = {"input_ids": [5, 6, placeholder, 7, 8], "labels": [-100, 6, placeholder, 7, 8]}
        *scored, beside_images = trainer.logprobs([*(sample.row for sample in samples), stray])
        trainer.step([sample.row for sample in samples], lr=0.0)
        return [sample.logprobs for sample in samples], scored, beside_images, trainer.logprobs([stray])[0]


@pytest.mark.slow
@pytest.mark.parametrize(("family", "engine"), [("qwen3_5", "zero3")])
def test_live_samples_have_the_log_probabilities_that_training_gives_them(tmp_path, base_of, family, engine):
    trial, _ = image_trial(tmp_path, base_of(family), layout__engine=engine, model__train_vision=True)
    prompts = [{"messages": [user], "images": paths} for user, _, paths in chats(tmp_path, SIZES[:2])]
    placeholder = transformers.AutoConfig.from_pretrained(trial.model).image_token_id
    sampled, scored, beside_images, alone = Ranks(2, sample_and_score, trial.words(), prompts, placeholder).results()[0]
    assert [each.tolist() for each in scored] == [pytest.approx(each, abs=1e-4) for each in sampled]
    torch.testing.assert_close(beside_images, alone, atol=1e-4, rtol=0)


def by_first_id(completion_ids, **_):
    return [float(ids[0]) for ids in completion_ids]


@pytest.mark.slow
def test_rollouts_see_their_prompts_images(tmp_path, base_of):
    records = [{"prompt": [user], "images": paths} for user, _, paths in chats(tmp_path, SIZES[:2])]
    keys = {"objective": {"name": "grpo", "rewards": [f"{__name__}:by_first_id"]}, "model__train_vision": "projector"}
    trial = runs.Trial(tmp_path, base_of("qwen3_vl"), records, rollout={"samples": 2, "max_new_tokens": 3}, **keys)
    (line,) = trial.train(train__steps=1).steps()
    assert line["sampler_gap"] < 1e-4
    before = stock_model(trial.model).model.visual.merger.linear_fc2.weight
    assert not torch.equal(trial.weights()["model.visual.merger.linear_fc2.weight"], before)


def test_a_teacher_sees_the_images_too(tmp_path, base_of):
    """It is the student itself, so they differ in nothing."""
    objective = {"name": "distill", "teacher": base_of("qwen3_vl")}
    trial, _ = image_trial(tmp_path, base_of("qwen3_vl"), objective=objective, train__steps=1)
    assert trial.train().steps()[0]["kl"] == pytest.approx(0, abs=1e-6)


@pytest.mark.slow
def test_verify_and_eval_know_images(tmp_path, base_of):
    trial, _ = image_trial(tmp_path, base_of("qwen3_vl"), model__train_vision="projector", model__lora__rank=2)
    assert main(["verify", *trial.words()]) == 0
    trial.train()
    assert distrain.evaluate(trial.out)["eval_loss"] == pytest.approx(trial.evaluations()[-1]["eval_loss"], rel=1e-4)


@pytest.mark.slow
def test_a_branch_on_text_keeps_the_trained_tower(tmp_path, base_of):
    first, _ = image_trial(tmp_path / "first", base_of("smolvlm"), model__train_vision=True)
    records = [{"messages": [user, answer("so")]} for user, *_ in chats(tmp_path, [[], []])]
    keys = {"model__train_vision": True, "train__steps": 4, "checkpoint__resume_from": first.train().out}
    second = runs.Trial(tmp_path / "second", first.model, records, **keys).train()
    towers = [{name: value for name, value in run.weights().items() if part_of(name)} for run in (first, second)]
    torch.testing.assert_close(*towers, atol=0, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "keys"),
    [("smolvlm", {}), ("qwen3_vl", {"model__train_vision": True, "layout__offload_activations": True})],
    ids=["frozen", "trained"],
)
def test_images_on_a_gpu(tmp_path, base_of, family, keys):
    """All rows are in each step. Only the model's own code waits for the GPU, and its backward if the tower trains."""
    keys = keys | {"train__precision": "bf16", "train__global_batch_size": len(SIZES), "optim__lr": 1e-6}
    trial, rows = image_trial(tmp_path, base_of(family), **keys)
    gpu.train(trial, stock_syncs=["transformers/", *(["engines/ddp.py"] if "model__train_vision" in keys else [])])
    assert trial.steps()[0]["loss"] == pytest.approx(mean_loss(stock_model(trial.model), rows), rel=2e-2)
