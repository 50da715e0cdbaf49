"""Recipes that are copied with changes, and settings that are too deep, too large or no recipe at all."""

import functools
import json

import pytest

from distrain import OptimConfig, UserError, load_recipe
from distrain.recipe.formats import read_keys

MINIMAL = {"model": {"path": "base"}, "data": {"train": "rows.jsonl"}}
START = "data: {train: rows.jsonl}\nmodel:\n  path: base\n  config_overrides:\n"


def test_a_copy_takes_dotted_keys_as_overrides_do():
    recipe = load_recipe(MINIMAL, ["train.steps=9"])
    update = {"optim.lr": 0.5, "seed": 3, "train.epochs": 2, "data.train.0.limit": 5, "model.lora.rank": 4}
    copied = recipe.model_copy(update=update)
    assert copied == load_recipe(copied) == load_recipe(recipe, [f"{key}={value}" for key, value in update.items()])
    assert (copied.optim.lr, copied.train.steps, recipe.optim.lr) == (0.5, None, 1e-4)
    assert copied.model.model_copy(update={"lora.rank": 8}).lora.rank == 8
    assert recipe.model_copy(update={"objective.name": "dpo"}).optim.lr == 1e-6


@pytest.mark.parametrize(
    ("section", "update", "said"),
    [
        (load_recipe(MINIMAL), {"lr": 0.5}, "The nearest is optim.lr"),
        (load_recipe(MINIMAL), {"optim.lrr": 0.5}, "optim.lrr is not a recipe key"),
        (load_recipe(MINIMAL), {"optim.lr": "fast"}, "optim.lr cannot be"),
        (OptimConfig(), {"learning_rate": 0.5}, "Here it is optim.lr"),
    ],
)
def test_a_copy_refuses_a_wrong_key_by_name(section, update, said):
    with pytest.raises(UserError, match=said):
        section.model_copy(update=update)


def test_a_dict_that_is_filled_in_place_counts():
    recipe = load_recipe(MINIMAL)
    recipe.model.config_overrides["num_hidden_layers"] = 1
    assert load_recipe(recipe).model.config_overrides == {"num_hidden_layers": 1}


def test_a_dotted_key_in_a_file_is_shown_its_place():
    with pytest.raises(UserError, match="Put lr inside optim"):
        load_recipe(MINIMAL | {"optim.lr": 0.5})


def aliases(form):
    levels = (f"    a{n}: &a{n} " + form.format(", ".join([f"*a{n - 1}"] * 9)) for n in range(1, 12))
    return START + "    a0: &a0 {x: 1}\n" + "\n".join(levels)


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("r.json", '{"a":' * 300 + "1" + "}" * 300, "32 levels"),
        ("r.json", '{"a":' + "[" * 600 + "]" * 600 + "}", "32 levels"),
        ("r.yaml", "a: " + "[" * 100 + "]" * 100, "32 levels"),
        ("r.yaml", "".join(" " * level + "a:\n" for level in range(600)), "32 levels"),
        ("r.yaml", "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(40)), "32 levels"),
        ("r.toml", "a." * 300 + "a = 1", "32 levels"),
        ("r.toml", "[" + "a." * 300_000 + "a]", "32 levels"),
        ("r.yaml", START + "    a: &a [*a]", "holds itself"),
        ("r.yaml", START + "    a: &a {<<: *a}", "holds itself"),
        ("r.yaml", aliases("[{}]"), "1 MiB"),
        ("r.yaml", aliases("{{<<: [{}]}}"), "1 MiB"),
        ("r.yaml", f"a: &a {'x' * 11_000}\nb: [{'*a,' * 100}]", "1 MiB"),
        ("r.py", "recipe = {}\nrecipe['model'] = recipe", "holds itself"),
        ("r.py", "a = [1]\nfor _ in range(12):\n    a = [a] * 9\nrecipe = {'callbacks': a}", "16 MiB"),
    ],
    ids=lambda value: value[:12],
)
def test_settings_past_a_limit_are_refused_in_a_line(tmp_path, name, text, said):
    (tmp_path / name).write_text(text)
    for read in [load_recipe] if name == "r.py" else [load_recipe, read_keys]:  # DeepSpeed's and other trainers' files
        with pytest.raises(UserError, match=said) as refusal:
            read(tmp_path / name)
        assert "\n" not in str(refusal.value)


@pytest.mark.parametrize("depth", [40, 600, 100_000])
def test_overrides_and_dicts_have_the_same_limit(depth):
    key, nested = "model.config_overrides", functools.reduce(lambda inner, _: {"a": inner}, range(depth), 1)
    for keys, overrides in [
        (MINIMAL, [f"{key}.a={'[' * depth}{']' * depth}"]),
        (MINIMAL, [f"{key}{'.a' * depth}=1"]),
        (MINIMAL | {"model": {"path": "base", "config_overrides": nested}}, []),
    ]:
        with pytest.raises(UserError, match="32 levels"):
            load_recipe(keys, overrides)


def test_ordinary_aliases_are_read(tmp_path):
    sources = "  train: [&first {path: a, limit: 5}, {<<: *first, path: b}]\n  eval: *first"
    (tmp_path / "r.yaml").write_text(f"model: {{path: base}}\ndata:\n{sources}")
    data = load_recipe(tmp_path / "r.yaml").data
    assert [(source.path, source.limit) for source in data.train + data.eval] == [("a", 5), ("b", 5), ("a", 5)]


@pytest.mark.parametrize(
    ("keys", "said", "lines"),
    [
        (dict.fromkeys(["model", "data", ".", *map("t{}".format, range(30000))], 7), "not a recipe: 30,000", 1),
        (MINIMAL | {"optim": dict.fromkeys(map("t{}".format, range(5000)))}, "and 4,980 more", 22),
        (MINIMAL | {"callbacks": [1] * 5000}, "and 4,980 more", 22),
        (MINIMAL | {"a b " * 50_000: 1}, "not a recipe key", 1),
    ],
    ids=["a vocabulary", "in a section", "in a list", "one long key"],
)
def test_a_file_with_very_many_mistakes_gets_a_short_refusal(tmp_path, keys, said, lines):
    (tmp_path / "vocab.json").write_text(json.dumps(keys))
    with pytest.raises(UserError, match=said) as refusal:
        load_recipe(tmp_path / "vocab.json")
    assert len(str(refusal.value).splitlines()) == lines and len(str(refusal.value)) < 2500
