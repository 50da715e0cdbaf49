"""A URL is refused wherever distrain would write."""

import pytest

from distrain import load_recipe
from distrain.cli import main

KEYS = ["model.path=./base", "data.train=rows.jsonl"]


@pytest.mark.parametrize(
    "words",
    [
        ["train", *KEYS, "output_dir=s3://bucket/run"],
        ["train", *KEYS, "data.cache_dir=s3://bucket/cache"],
        ["submit", "recipe.json", "output_dir=s3://bucket/run"],
        ["export", ".", "s3://bucket/out"],
        ["generate", ".", "--prompts", "recipe.json", "-o", "s3://bucket/out.jsonl"],
        ["plot", ".", "-o", "s3://bucket/plot.png"],
        ["inspect", "recipe.json", "--graph", "s3://bucket/graph.dot"],
        ["init", "s3://bucket/recipe", "--from", "recipe.json"],
    ],
    ids=lambda words: " ".join(words[:1] + words[-1:]),
)
def test_a_url_is_refused_and_named(tmp_path, monkeypatch, capsys, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "recipe.json").write_text('{"model": {"path": "./base"}, "data": {"train": "rows.jsonl"}}')
    assert main(words) == 2
    assert "s3://bucket/" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["recipe.json"]


@pytest.mark.parametrize("path", ["runs/12:30/a", "./s3:/bucket", "/mnt/gs://a", "12:30/a", "lr:1e-4"])
def test_a_path_with_a_colon_is_no_url(path):
    assert load_recipe({}, [*KEYS, f"output_dir={path}"]).output_dir == path
