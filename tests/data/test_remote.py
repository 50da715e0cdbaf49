"""Sources that are URLs give the rows that the same local files give."""

import functools
import json
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import datasets
import pytest

from distrain import UserError
from distrain.data.fingerprints import changed_content
from tests.data.test_megatron import DOCUMENTS, write_indexed

pytestmark = pytest.mark.slow


def pairs(*answers):
    return [{"prompt": "Q:", "completion": answer} for answer in answers]


def upload(bucket, folder="d"):
    for path in Path(folder).rglob("*"):
        if path.is_file():
            bucket.put(str(path), path.read_bytes())


def test_files_folders_and_globs_are_read_as_local_ones(bench, bucket):
    for name in ("train/a", "train/deep/b", "train/c [1]", "test/a"):
        bench.write(f"d/rows/{name}.jsonl", pairs(name))
    bench.write("d/rows/README.md", "About the rows")
    bench.write("d/rows-too.jsonl", pairs("beside"))
    datasets.Dataset.from_list(pairs("saved")).save_to_disk("d/saved")
    write_indexed("d/tokens/web.v1", DOCUMENTS)
    upload(bucket)
    bucket.put("d/rows/train/", b"")  # as a console marks a folder
    paths = ["rows", "rows/", "rows/train/c [1].jsonl", "rows/*/a.jsonl", "rows/train/**", "saved"]
    for path in [*paths, "tokens/web.v1", "tokens/*.bin"]:
        assert bench.rows(f"{bucket.url}/d/{path}", max_length=16) == bench.rows(f"d/{path}", max_length=16), path
    assert bench.rows(Path("d/rows").absolute().as_uri()) == bench.rows("d/rows")


def test_only_new_objects_are_fetched_and_an_outage_leaves_the_last_copy(bench, bucket, caplog):
    bench.write("d/a.jsonl", pairs("one"))
    upload(bucket)
    url = f"{bucket.url_with_keys}/d/*.jsonl"
    before = bench.corpus(url).fingerprints
    assert changed_content(before, bench.corpus("d").fingerprints, has_moved=True) == []

    bench.write("d/b.jsonl", pairs("two"))
    upload(bucket)
    assert bench.rows(url) == bench.rows("d") and caplog.text.count(": 1 file(s)") == 2
    bench.write("d/a.jsonl", pairs("uno"))  # of the same size
    upload(bucket)
    assert changed_content(before, bench.corpus(url).fingerprints) == [
        f"{bucket.url}/d/*.jsonl: its content has changed"
    ]
    assert "WARNING" not in caplog.text

    bucket.server.set_mode("failing")
    assert bench.rows(f"s3://<hidden>@{bucket.name}/d/*.jsonl") == bench.rows(url) == bench.rows("d")
    assert caplog.text.count("Its copy in the cache is used") == 1
    with pytest.raises(UserError, match=r"Cannot read s3://.*Internal Server Error"):  # a HEAD has no body
        bench.rows(f"{bucket.url}/d/a.jsonl")
    written = [f"{path} {path.read_bytes()}" for path in Path("cache").rglob("*") if path.is_file()]
    assert "secret+42" not in caplog.text + json.dumps(before) + "".join(written)


def test_errors_name_the_url(bench, bucket):
    bucket.put("d/a.jsonl", b'{"text": "fine"}\n{"text": \n')
    bucket.put("d/../../outside.jsonl", b"{}")
    bucket.put("e/a.bin", b"\0\0")
    for path, message in [
        ("d", f"^{bucket.url}/d/a.jsonl, line 2"),
        ("e/a.bin", f"^{bucket.url}/e/a.bin: give the type"),
        ("d/*.csv", "No file matches s3://<hidden>@"),
        ("missing.jsonl", "No file matches s3://<hidden>@"),
    ]:
        with pytest.raises(UserError, match=message):
            bench.rows(f"{bucket.url_with_keys}/{path}")
    assert not list(Path().rglob("outside.jsonl"))


def test_a_signed_web_address_is_one_file(bench, caplog):
    bench.write("d/a.jsonl", pairs("one"))
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory="d")) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://me:hunter2@127.0.0.1:{server.server_port}/%s.jsonl?path=a/b&X-Amz-Signature=hunter3"
        try:
            assert bench.rows(url % "a") == bench.rows("d")
            with pytest.raises(UserError, match="No file matches") as refusal:
                bench.rows(url % "b")
        finally:
            server.shutdown()
    assert "hunter" not in caplog.text + str(refusal.value)
