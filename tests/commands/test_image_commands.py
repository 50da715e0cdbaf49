"""The commands and the Python API on a run with images, beside stock transformers."""

import json
import shutil

import pytest
import torch
import transformers

import distrain
from distrain.cli import main
from tests.support import tiny
from tests.support.quiet import run_without_warning
from tests.support.vision_models import picture, save_vision_model

pytestmark = pytest.mark.slow
QUESTION = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Why?"}]}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With a model, rows whose images lie beside them, a recipe, and its finished run."""
    folder = tmp_path_factory.mktemp("images")
    (folder / "model").mkdir()
    for number in range(4):
        picture(40, 20 + number, number).save(folder / f"{number}.png")
    rows = [{"messages": [*QUESTION, {"role": "assistant", "content": "So."}], "image": f"{n}.png"} for n in range(4)]
    data = {"train": tiny.write_jsonl(folder / "rows.jsonl", rows), "eval": folder / "rows.jsonl", "max_pixels": 256}
    recipe = {"output_dir": folder / "run", "model": {"path": save_vision_model(folder / "model", "smolvlm")}}
    recipe |= {"data": data | {"processor_kwargs": {"image_mean": [0.1, 0.2, 0.3]}}, "checkpoint": {"every": 1}}
    recipe |= {"train": {"global_batch_size": 2, "steps": 2, "precision": "fp32"}}
    recipe |= {"log": {"samples": [{"messages": QUESTION, "image": str(folder / "0.png")}], "sample_tokens": 6}}
    (folder / "recipe.json").write_text(json.dumps(recipe, default=str))
    run_without_warning([folder / "recipe.json"])
    return folder


def test_every_way_to_generate_gives_what_the_stock_result_does(folder, capsys):
    processor = transformers.AutoProcessor.from_pretrained(folder / "run/final")
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder / "run/final")
    assert list(processor.image_processor.image_mean) == [0.1, 0.2, 0.3]
    text = processor.tokenizer.apply_chat_template(QUESTION, tokenize=False, add_generation_prompt=True)
    inputs = processor(text=[text], images=[[picture(40, 20)]], return_tensors="pt")
    stock = model.generate(**inputs, max_new_tokens=6, output_logits=True, return_dict_in_generate=True)

    (sample,) = distrain.generate(folder / "run", [{"prompt": "Why?", "image": picture(40, 20)}], max_new_tokens=6)
    assert sample.row["input_ids"] == stock.sequences[0].tolist()
    assert sample.logprobs == pytest.approx(torch.cat(stock.logits).log_softmax(1).amax(1).tolist(), abs=1e-5)
    words = ["generate", str(folder / "run"), "--max-new-tokens", "6"]
    capsys.readouterr()
    assert main([*words, "Why?", "--image", str(folder / "0.png")]) == 0
    assert capsys.readouterr().out == sample.text + "\n"
    assert main([*words, "--prompts", str(folder / "rows.jsonl")]) == 0
    first = json.loads(capsys.readouterr().out.split("\n")[0])
    assert first == {"prompt": "<image>Why?", "generated": sample.text, "expected": "So."}
    assert json.loads((folder / "run/samples.jsonl").read_text().split("\n")[-2])["generated"] == sample.text


def test_data_and_eval_know_the_images(folder, capsys):
    assert "user\n[image 0.png: 7 tokens]Why?" in run_without_warning(["data", folder / "recipe.json"])
    assert main(["data", str(folder / "recipe.json"), "--json", "--rows", "1"]) == 0
    assert json.loads(capsys.readouterr().out)["images"] == [{"path": str(folder / "0.png"), "start": 6, "end": 13}]
    trained = json.loads((folder / "run/status.json").read_text())["eval_loss"]
    assert distrain.evaluate(folder / "run")["eval_loss"] == pytest.approx(trained, rel=1e-5)


def test_a_changed_image_stops_a_resume(folder, tmp_path, capsys):
    data = shutil.copytree(folder, tmp_path / "data", ignore=shutil.ignore_patterns("run", "model"))
    words = [str(folder / "recipe.json"), f"output_dir={tmp_path / 'run'}", f"data.train={data / 'rows.jsonl'}"]
    assert main(words) == 0
    picture(40, 21, 9).save(data / "1.png")
    for is_finished in (True, False):
        if not is_finished:
            shutil.rmtree(tmp_path / "run/final")
            shutil.rmtree(tmp_path / "run/checkpoints/step-2")
        assert main(words) == 2
        assert "an image that its rows name has changed" in capsys.readouterr().err


def test_samples_with_images_can_be_trained_on(folder, tmp_path):
    keys = {"output_dir": tmp_path / "run", "model": {"path": folder / "model"}, "train": {"precision": "fp32"}}
    with distrain.Trainer(distrain.load_recipe(keys | {"optim": {"schedule": "constant"}})) as trainer:
        prompts = [{"messages": QUESTION, "images": [picture(40, 20)]}, "Hello"]
        samples = trainer.generate(prompts, temperature=1.0, max_new_tokens=4)
        rows = [json.loads(json.dumps(sample.row)) for sample in samples]
        logprobs = [value for sample in samples for value in sample.logprobs]
        assert torch.cat(trainer.logprobs(rows)).tolist() == pytest.approx(logprobs, abs=1e-4)
        assert trainer.step(rows)["loss"] == pytest.approx(-sum(logprobs) / len(logprobs), rel=1e-4)


def test_grpo_samples_and_learns_with_the_same_images(folder, tmp_path):
    seen = set()

    def reward(prompts, completion_ids, image, **_):
        assert all(prompt == QUESTION for prompt in prompts)
        seen.update(image)
        return [float(ids[0]) for ids in completion_ids]

    keys = {
        "output_dir": tmp_path / "run",
        "model": {"path": folder / "model"},
        "data": {"train": folder / "rows.jsonl"},
    }
    keys |= {"objective": {"name": "grpo", "rewards": [reward]}, "rollout": {"samples": 2, "max_new_tokens": 3}}
    distrain.train(distrain.load_recipe(keys | {"train": {"global_batch_size": 4, "steps": 1, "precision": "fp32"}}))
    line = json.loads((tmp_path / "run/metrics.jsonl").read_text().split("\n")[0])
    assert line["sampler_gap"] < 1e-4 < line["grad_norm"] and seen == {f"{number}.png" for number in range(4)}
