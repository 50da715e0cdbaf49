"""Recipe files, overrides and their errors."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from distrain import DataConfig, ModelConfig, Recipe, UserError, load_recipe
from distrain.recipe.foreign import FOREIGN_NAMES
from distrain.recipe.reference import reference
from distrain.recipe.saved import changes, saved_form

MINIMAL = {"model": {"path": "base"}, "data": {"train": "rows.jsonl"}}
FILES = {
    "r.py": "from distrain import *\nrecipe = Recipe(model=ModelConfig(path='base', "
    "config_overrides={'rms_norm_eps': 1e-6}),"
    " data=DataConfig(train='rows.jsonl'), optim=OptimConfig(lr=2e-4), slurm={'time': '12:00:00'})",
    "r.json": json.dumps(MINIMAL | {"optim": {"lr": 2e-4}, "slurm": {"time": "12:00:00"}}).replace(
        '"base"', '"base", "config_overrides": {"rms_norm_eps": 1e-6}'
    ),
    "r.YAML": "model: {path: base, config_overrides: {rms_norm_eps: 1e-6}}\ndata:\n  train: rows.jsonl\n"
    "optim:\n  lr: 2e-4\nslurm:\n  time: 12:00:00\n",
    "r.toml": '[model]\npath = "base"\nconfig_overrides = {rms_norm_eps = 1e-6}\n[data]\ntrain = "rows.jsonl"\n'
    '[optim]\nlr = 2e-4\n[slurm]\ntime = "12:00:00"\n',
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("as_windows_saves_it", [False, True])
def test_every_format_gives_the_same_recipe(tmp_path, name, as_windows_saves_it):
    text = "\ufeff" + FILES[name].replace("\n", "\r\n") if as_windows_saves_it else FILES[name]
    (tmp_path / name).write_bytes(text.encode())
    expected = MINIMAL | {"optim": {"lr": 0.0002}, "slurm": {"time": "12:00:00"}}
    expected["model"] = {"path": "base", "config_overrides": {"rms_norm_eps": 0.000001}}
    assert load_recipe(tmp_path / name) == Recipe(**expected)


def test_overrides():
    words = ["data.train.0.weight=2", "train.epochs=1.5", "optim.betas.1=0.99", "log.name=1.10", "model.lora.rank=4"]
    recipe = load_recipe(
        MINIMAL | {"train": {"steps": 9}}, [*words, "optim.max_grad_norm=null", "data.prompt_format=Q={q}"]
    )
    assert (recipe.data.train[0].path, recipe.data.train[0].weight) == ("rows.jsonl", 2)
    assert (recipe.train.steps, recipe.train.epochs) == (None, 1.5)
    assert (recipe.optim.betas, recipe.optim.max_grad_norm) == ((0.9, 0.99), None)
    assert (recipe.log.name, recipe.model.lora.rank, recipe.data.prompt_format) == ("1.10", 4, ("Q={q}",))


@pytest.mark.parametrize(
    ("override", "said"),
    [
        ("optim.lrr=1", "The nearest is optim.lr"),
        ("optimiser.lr=1", "The nearest is optim.lr"),
        ("train.lr=1", "The nearest is optim.lr"),
        ("train.weight_decay=1", "The nearest is optim.weight_decay"),
        ("use_galore=true", "is not a recipe key; docs"),
        ("push_to_hub=true", "hf upload"),
        ("learning_rate=1", "Here it is optim.lr"),
        ("train.num_train_epochs=1", "Here it is train.epochs"),
        ("model.lora.r=8", "Here it is model.lora.rank"),
        ("sequence_len=8", "Here it is data.max_length"),
        ("data.train.0.wieght=1", "data.train.weight"),
        ("data.train.1.weight=1", "no position in a list of 1"),
        ("train.steps=0", "train.steps cannot be '0'"),
        ("train.steps=true", "needs a number"),
        ("optim.lr=nan", "optim.lr cannot be"),
        ("optim.lr=fast", "it should be a valid number."),
        ("output_dir=", "it should have at least 1 "),
        ("data.chat_template_kwargs.enable_thinking=False", "write true or false, in lower case"),
        ("optim.schedule=cosin", "'cosine'"),
        ("model.path", "key=value"),
        ('train={"steps": 1, "epochs": 1}', "steps and epochs are both set"),
        ('data.train=[{"path": "a", "weight": 1}, "b"]', "source 1 has no weight"),
    ],
)
def test_mistakes_name_the_key_and_the_mend(override, said):
    with pytest.raises(UserError) as refusal:
        load_recipe(MINIMAL, [override])
    assert said in str(refusal.value) and "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("r.yaml", "seed: 1\nseed: 2", "given twice"),
        ("r.json", '{"seed": 1,}', "line 1"),
        ("r.json", "[" * 100_000, "nested too deeply"),
        ("r.yaml", "#" * 2_000_000, "1 MiB"),
        ("r.yaml", "seed: 1", "model is required"),
        ("r.json", '// mine\n{"seed": 1}', "no comments"),
        ("r.json", "\n", "is empty"),
        ("r.toml", "```toml\nseed = 1\n```", "Line 1 is a Markdown fence"),
        ("r.yaml", "seed:\u00a01\nmodel:\n  path: a", "Line 1 has a no-break space"),
        ("r.yaml", "model:\n\u00a0\u00a0path: a", "has a no-break space"),
        ("r.yaml", "model:\n\tpath: a", r"'\\t' .* on line 2\.$"),
        ("r.yaml", "optim:\n  # lr: 1", "optim holds keys .* it is empty"),
        ("r.yaml", "slurm:\n  account: 1234", "slurm.account is text; put its value in quotes"),
        ("r.yaml", "data: {train: a, chat_template_kwargs: {enable_thinking: off}}", "enable_thinking is the text"),
        ("r.py", "x = 1", "must define"),
        ("r.py", "\nrecipe = Recipe()", "line 2: NameError"),
        ("r.py", "import distrain\ndistrain.OptimConfig(learning_rate=1)", "optim.learning_rate is another"),
        ("r.ini", "", "must end in"),
    ],
    ids=lambda value: value[:20],
)
def test_broken_files(tmp_path, name, text, said):
    (tmp_path / name).write_text(text, encoding="utf-8")
    with pytest.raises(UserError, match=said):
        load_recipe(tmp_path / name)


def test_a_typo_is_refused_before_torch_is_imported(tmp_path):
    (tmp_path / "r.json").write_text(json.dumps(MINIMAL))
    command = [sys.executable, "-X", "importtime", "-m", "distrain", str(tmp_path / "r.json"), "hub_token=s3cret"]
    process = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert process.returncode == 2 and "HF_TOKEN" in process.stderr
    assert not any(word in process.stderr for word in ("s3cret", "Traceback", " torch\n"))


def test_the_saved_form_runs_again_and_holds_no_secret():
    setup = ["module load cuda", "export WANDB_API_KEY=abc123", "export HF_TOKEN=$(cat token)"]
    recipe = Recipe(model=ModelConfig(path="base"), data=DataConfig(train=Path("rows.jsonl")), slurm={"setup": setup})
    saved = json.loads(json.dumps(saved_form(recipe)))
    assert saved["slurm"]["setup"] == [setup[0], "export WANDB_API_KEY=<hidden>", setup[2]]
    assert changes(saved, saved_form(load_recipe(saved, ["layout.engine=fsdp", "train.stop_at_step=3"]))) == []
    del saved["moe"]  # as if an older release, which lacked these keys, had saved it
    assert changes(saved, saved_form(load_recipe(saved, ["data.train.0.limit=5"]))) == [
        "data.train.0.limit: was null, is 5"
    ]


def test_foreign_names_point_at_keys_that_exist():
    ours = {text.split()[0] for text in FOREIGN_NAMES.values()} - {"no"}
    assert ours <= set(Recipe.dotted_keys())


def test_the_published_reference_is_current():
    published = Path(__file__).parents[2] / "docs" / "reference.md"
    assert published.read_text() == reference(), "run `make reference`"
