import runpy
from pathlib import Path

import pytest

from distrain import load_recipe
from distrain.runtime.bundled import bundled

RECIPES = sorted(path.stem for path in bundled("recipes").glob("*.py"))


def test_every_recipe_is_listed_with_a_description(distrain):
    described = {line.split()[0] for line in distrain("init").out.splitlines() if len(line.split()) > 3}
    assert {"moe_pretrain", *RECIPES, "launch", "ds_configs"} <= described


@pytest.mark.parametrize("name", RECIPES)
def test_a_copied_recipe_needs_nothing_from_the_package(distrain, name):
    assert distrain("init", name).status == 0
    for script in Path("samples", name).glob("draw.py"):  # pictures are drawn, not bundled
        runpy.run_path(str(script), run_name="__main__")
    recipe = load_recipe(f"{name}.py")
    assert str(bundled("recipes")) not in repr(recipe)
    samples = [Path(source.path) for source in recipe.data.train if f"samples/{name}" in str(source.path)]
    assert all(any(sample.parent.glob(sample.name)) for sample in samples)


def test_a_changed_file_stops_the_whole_copy_and_an_unchanged_one_does_not(distrain):
    assert distrain("init", "launch").status == distrain("init", "launch").status == 0
    Path("launch/zero3.yaml").write_text("mine")
    Path("launch/ddp.yaml").unlink()
    refused = distrain("init", "launch")
    assert refused.status == 2 and "launch/zero3.yaml" in refused.err
    assert Path("launch/zero3.yaml").read_text() == "mine" and not Path("launch/ddp.yaml").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [(["lanch"], "nearest is launch"), (["launch", "--ranks", "2"], "--from"), (["--from", "no.json"], "no file")],
)
def test_refusals(distrain, workdir, words, message):
    refused = distrain("init", *words)
    assert refused.status == 2 and message in refused.err and not list(workdir.iterdir())
