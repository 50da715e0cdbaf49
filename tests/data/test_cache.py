"""What tokenizes again, and what does not."""

import errno
import os
import shutil
from pathlib import Path

import datasets
import pytest
from transformers import AutoConfig, AutoTokenizer

from distrain import UserError
from distrain.data import cache, changed_content, tokenize_shard
from distrain.data.cache import Cache
from distrain.errors import RunError

CHAT = [{"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]}]
TEMPLATE = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
FROM_SCRATCH = {"config": {"model_type": "llama"}, "tokenizer": {"vocab_size": 280}}
PROSE = "The quick brown fox jumps over the lazy dog, and the slow grey wolf watches. " * 20


def changed(before, after):
    return {line.partition(":")[0] for line in changed_content(before.fingerprints, after.fingerprints)}


def test_editing_data_template_or_tokenizer_under_the_same_name_rebuilds(bench):
    shutil.copytree(bench.tokenizer_folders["bytes"], "model")
    bench.write("a.jsonl", CHAT)
    keys = {"kind": "model", "chat_template": bench.write("t.jinja", TEMPLATE)}
    first, times = bench.corpus("a.jsonl", **keys), Path("a.jsonl").stat()

    bench.write("a.jsonl", Path("a.jsonl").read_text().replace('"A"', '"B"'))
    os.utime("a.jsonl", ns=(times.st_atime_ns, times.st_mtime_ns))
    second = bench.corpus("a.jsonl", **keys)
    assert (bench.texts("a.jsonl", **keys), changed(first, second)) == (["Q</s>⟦B</s>⟧"], {"a.jsonl"})

    bench.write("t.jinja", "!" + TEMPLATE)
    third = bench.corpus("a.jsonl", **keys)
    assert (bench.texts("a.jsonl", **keys), changed(second, third)) == (["!Q</s>⟦B</s>⟧"], {"template"})

    shutil.copytree(bench.tokenizer_folders["base"], "model", dirs_exist_ok=True)
    fourth = bench.corpus("a.jsonl", **keys)
    assert changed(third, fourth) == {"tokenizer"}
    assert bench.rows_of(fourth)[0][0] == bench.stock("base").encode("!Q</s>B</s>") != bench.rows_of(third)[0][0]


def test_length_weights_times_and_more_sources_tokenize_nothing_again(bench):
    a, b = bench.write("a.txt", PROSE), bench.write("b.txt", "Other text")
    first, before = bench.corpus(a, max_length=64), bench.cached()
    Path(a).touch()
    second = bench.corpus({"path": a, "weight": 2}, max_length=32, overlong="drop", seed=5, eval_rows=1)
    assert second.train.rows_per_epoch > first.train.rows_per_epoch
    assert bench.cached() == before
    assert first.fingerprints == second.fingerprints == bench.corpus(a, cache_dir="elsewhere").fingerprints
    bench.corpus([b, a])
    assert len(bench.cached()) == 2
    assert before.items() < bench.cached().items()


def test_a_second_start_reads_no_data_and_takes_no_lock(bench, monkeypatch):
    monkeypatch.setattr(cache, "_SETTLED_SECONDS", 0)
    first = bench.rows(bench.write("a.txt", PROSE))
    monkeypatch.setattr(cache, "_digest", None)
    monkeypatch.setattr(cache.Cache, "lock", None)
    assert bench.rows("a.txt") == first
    assert [path.stat().st_size for path in bench.cached()] == [2 * sum(len(ids) for ids, _ in first)]


def test_shards_share_out_the_files_and_leave_nothing_to_do(bench):
    for number in range(5):
        bench.write(f"d/{number}.txt", f"File {number}")
    counts = []
    for index in (2, 0, 0, 1):
        tokenize_shard(bench.recipe("d"), bench.limits(), index, 3)
        counts.append(len(bench.cached()))
    before = bench.cached()
    assert counts == [1, 3, 3, 5]
    assert bench.rows("d") == bench.rows("d", cache_dir="elsewhere")
    assert bench.cached() == before


def test_after_a_broken_file_is_fixed_the_others_are_not_done_again(bench):
    bench.write("d/1.jsonl", [{"text": "one"}])
    bench.write("d/2.jsonl", "{broken")
    with pytest.raises(UserError):
        bench.corpus("d")
    before = bench.cached()
    bench.write("d/2.jsonl", [{"text": "two"}])
    bench.corpus("d")
    assert len(before) == 1
    assert before.items() < bench.cached().items()
    assert not list(Path("cache/partial").iterdir())


def test_many_small_files_are_bundled_and_still_named_in_errors(bench):
    for number in range(600):
        bench.write(f"d/{number:03}.jsonl", [{"input_ids": [1, number]}])
    corpus = bench.corpus("d", limits={"vocab_size": 600})
    assert [ids[1] for ids, _ in bench.rows_of(corpus)] == list(range(600))
    assert len(bench.cached()) < 10
    assert set(corpus.fingerprints) == {"d", "data.train.0", "tokenizer", "template", "reading"}
    with pytest.raises(UserError, match=r"d/599\.jsonl, line 1"):
        bench.corpus("d", limits={"vocab_size": 599})


@pytest.mark.parametrize("damage", ["cut", "missing"])
def test_any_damaged_file_of_the_cache_is_rebuilt(bench, monkeypatch, damage):
    monkeypatch.setattr(cache, "_SETTLED_SECONDS", 0)
    documents = bench.write("a.jsonl", [{"text": PROSE[:at]} for at in (50, 90, 200)])
    sources = [documents, bench.write("b.jsonl", CHAT * 3), datasets.Dataset.from_list(CHAT)]
    keys = {"model": FROM_SCRATCH, "chat_template": "chatml"}
    expected = bench.rows(sources, **keys)
    files = {(path.relative_to("cache").parts[0], path.name[-14:]): path for path in Path("cache").rglob("*.*")}
    assert {"ends.bin", "labels.bin", "index.bin", "tokenizer.json", "state.json"} < {name for _, name in files}
    for path in files.values():
        content = path.read_bytes() if path.exists() else b""
        path.unlink(missing_ok=True)
        if damage == "cut":
            path.write_bytes(content[: len(content) // 2])
        assert bench.rows(sources, **keys) == expected, path


def test_an_unwritable_cache_is_named(bench):
    bench.write("a.txt", PROSE)
    with pytest.raises(UserError, match=r"Set data\.cache_dir"):
        bench.corpus("a.txt", cache_dir="a.txt/cache")


def test_a_trained_tokenizer_is_deterministic_lossless_and_cached(bench, caplog):
    sources = [bench.write("a.txt", PROSE), bench.write("a.jsonl", CHAT)]
    keys = {"model": FROM_SCRATCH, "chat_template": "chatml"}
    first = bench.corpus(sources, **keys)
    assert first.fingerprints == bench.corpus(sources, cache_dir="elsewhere", workers=2, **keys).fingerprints
    caplog.clear()
    bench.corpus([{"path": path, "weight": at + 1} for at, path in enumerate(sources)], max_length=50, **keys)
    assert "Training a tokenizer" not in caplog.text
    assert "Tokenized" not in caplog.text
    tokenizer = first.tokenizer
    assert len(tokenizer) == 280
    assert len(tokenizer.encode(PROSE)) < 0.8 * len(PROSE)
    assert tokenizer.decode(tokenizer.encode(" 猫 , it 's\t🙂\n")) == " 猫 , it 's\t🙂\n"


def test_a_tokenizer_cannot_be_trained_on_ids(bench):
    with pytest.raises(UserError, match="no text to train a tokenizer on"):
        bench.corpus(bench.write("a.jsonl", [{"input_ids": [1, 2]}]), model=FROM_SCRATCH)


@pytest.mark.parametrize("model_type", ["llama", "qwen2"])
def test_a_trained_tokenizer_gives_the_same_ids_in_stock_transformers(bench, model_type):
    text = "It's 12345.\n\n    def f(x):\n\treturn  x.y\n" * 9
    corpus = bench.corpus(bench.write("a.txt", text + PROSE), model=FROM_SCRATCH)
    corpus.tokenizer.save_pretrained("saved")
    AutoConfig.for_model(model_type).save_pretrained("saved")
    assert bench.rows_of(corpus)[0][0][:-1] == AutoTokenizer.from_pretrained("saved").encode(text + PROSE)


@pytest.mark.parametrize(("code", "message"), [(errno.ENOSPC, "Free some space"), (errno.ENOMEM, "The system failed")])
def test_only_a_full_disk_is_reported_as_one(tmp_path, code, message):
    with pytest.raises(RunError, match=message) as raised, Cache(str(tmp_path)).building("name"):
        raise OSError(code, os.strerror(code))
    assert os.strerror(code) in str(raised.value)
