"""Megatron's `.bin` files, with the `.idx` that gives their type and their documents."""

import struct
from pathlib import Path

import numpy as np
import pytest

from distrain import UserError
from distrain.data.read.megatron import as_indexed
from distrain.recipe import Source

DOCUMENTS = [[[10, 11, 12]], [[13, 2], [14]], [], [[15, 16, 17, 18]]]  # each a list of sequences; 2 is EOS
ROWS = [([10, 11, 12, 13, 2], [-100, 11, 12, -100, 2]), ([14, 15, 16, 17, 18], [-100, -100, 16, 17, 18])]


def write_indexed(prefix, documents, dtype=np.uint16):
    Path(prefix).parent.mkdir(exist_ok=True)
    sequences = [np.array(sequence, dtype) for document in documents for sequence in document]
    offsets = np.cumsum([0, *(sequence.nbytes for sequence in sequences[:-1])])
    bounds = np.cumsum([0, *map(len, documents)])
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8 if dtype == np.uint16 else 4, len(sequences), len(bounds))
    arrays = [np.array(list(map(len, sequences)), "<i4"), offsets.astype("<i8"), bounds.astype("<i8")]
    Path(f"{prefix}.idx").write_bytes(header + b"".join(array.tobytes() for array in arrays))
    np.concatenate(sequences).tofile(f"{prefix}.bin")


@pytest.mark.parametrize("path", ["d/web.v1.bin", "d/web.v1.idx", "d/web.v1", "d", "d/*.bin", "d/web*"])
@pytest.mark.parametrize("dtype", [None, "uint16"])
def test_the_index_gives_the_documents(bench, caplog, path, dtype):
    write_indexed("d/web.v1", DOCUMENTS)
    bench.write("model/config.json", "{}")
    assert bench.rows({"path": path, "dtype": dtype}, max_length=5, kind="model") == ROWS
    assert "WARNING" not in caplog.text


def test_the_index_gives_the_type(bench):
    write_indexed("web", [[[269_999, 7, 70_000]]], np.int32)
    rows = bench.rows({"path": "web.bin", "dtype": "uint16"}, limits={"vocab_size": 270_000})
    assert rows == [([269_999, 7, 70_000], [-100, 7, 70_000])]


def test_whole_documents_of_the_index_are_held_out(bench):
    write_indexed("web", [[[n] * 13] for n in range(10, 40)])
    train, held = (
        {token for row in side for token in row} for side in bench.sides(bench.corpus("web", eval_rows=3, max_length=8))
    )
    assert (len(train), len(held)) == (28, 2)


@pytest.mark.parametrize(
    ("name", "keep", "message"),
    [
        ("web.idx", 20, "cut short"),
        ("web.idx", 60, "cut short"),
        ("web.bin", 10, "describes 20 bytes, but web.bin has 10"),
    ],
)
def test_a_damaged_pair_of_files_is_refused(bench, name, keep, message):
    write_indexed("web", DOCUMENTS)
    bench.write(name, Path(name).read_bytes()[:keep])
    with pytest.raises(UserError, match=message):
        bench.corpus({"path": "web.bin", "dtype": "uint16"})


def test_indexed_files_beside_the_rows_that_they_were_made_from_do_not_replace_them(tmp_path):
    write_indexed(tmp_path / "d" / "web", DOCUMENTS)
    source = Source(path=tmp_path / "d")
    assert as_indexed(source).dtype == "uint16"
    (tmp_path / "d" / "web.jsonl").write_text('{"text": "a"}')
    assert as_indexed(source) == source
