"""Files as users save them read like clean ones, or are refused by file, line and field."""

import bz2
import csv
import gzip
import io
import json
import lzma
import tracemalloc
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from distrain import UserError
from distrain.data.read import json_rows
from distrain.data.read.fields import FieldNames
from distrain.data.read.formats import read_records
from distrain.data.read.records import MAX_ROW_CHARACTERS, DataFile

RECORDS = [{"prompt": "One, two", "completion": " café"}, {"prompt": 'Say "hi"', "completion": "two\nlines"}]
EXPECTED = ["One, two⟦ café</s>⟧", 'Say "hi"⟦two\nlines</s>⟧']
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
CSV = 'prompt,completion\n"One, two", café\n"Say ""hi""","two\nlines"\n'
SEMICOLONS = 'prompt;completion\nOne, two; café\n"Say ""hi""";"two\nlines"\n'
ZSTD = pa.Codec("zstd").compress(JSONL.encode(), asbytes=True)

SAME_ROWS = {
    "clean.jsonl": JSONL,
    "bom.jsonl": "\ufeff" + JSONL,
    "joined-boms.jsonl": "\ufeff" + JSONL.replace("}\n{", "}\n\ufeff{"),
    "crlf-and-blanks.jsonl": "\r\n" + JSONL.replace("}\n", "}\r\n  \r\n"),
    "lines.json": JSONL,
    "list.json": json.dumps(RECORDS),
    "bom-indented.json": "\ufeff" + json.dumps(RECORDS, indent=2),
    "list.jsonl": json.dumps(RECORDS, indent=2),
    "CASE.JSONL": JSONL.replace("prompt", "Prompt").replace("completion", "COMPLETION "),
    "unused-fields.jsonl": [RECORDS[0] | {"id": 1, "text": None}, RECORDS[1] | {"id": {"a": []}}],
    "a.jsonl.gz": gzip.compress(JSONL.encode()),
    "a.jsonl.bz2": bz2.compress(JSONL.encode()),
    "a.jsonl.xz": lzma.compress(JSONL.encode()),
    "a.jsonl.zst": ZSTD,
    "clean.csv": CSV,
    "bom-crlf.csv": "\ufeff" + CSV.replace("\n", "\r\n"),
    "semicolons.csv": SEMICOLONS,
    "excel-hint.csv": "sep=;\n" + SEMICOLONS,
    "title.csv": "Our data, May\n,\n\n" + CSV.replace("prompt,completion", "Prompt,COMPLETION") + ",\n\n",
    "spare-column.csv": 'prompt,completion,\n"One, two", café,\n"Say ""hi""","two\nlines",\n',
    "header-twice.csv": CSV.replace("café\n", "café\nprompt,completion\n"),
    "header-swapped.csv": CSV.partition('"Say')[0] + '\ufeff"Completion",prompt\n"two\nlines","Say ""hi"""\n',
    "header-wider.csv": CSV.partition('"Say')[0] + 'id,completion,prompt\n7,"two\nlines","Say ""hi"""\n',
    "tabs.tsv": SEMICOLONS.replace(";", "\t"),
    "tabs.csv.gz": gzip.compress(SEMICOLONS.replace(";", "\t").encode()),
}


@pytest.mark.parametrize("name", SAME_ROWS)
def test_reads_like_a_clean_file(bench, name):
    assert bench.texts(bench.write(name, SAME_ROWS[name])) == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252", "gb18030"])
def test_another_encoding_is_read_once_it_is_named(bench, encoding):
    name = bench.write("a.csv", CSV.encode(encoding))
    with pytest.raises(UserError, match=rf"a.csv, line {1 if encoding == 'utf-16' else 2}: .*not UTF-8.*encoding"):
        bench.corpus(name)
    assert bench.texts({"path": name, "encoding": encoding}) == EXPECTED


def test_text_is_the_same_with_a_bom_and_crlf(bench):
    assert bench.rows(bench.write("a.txt", "\ufeffone\r\ntwo\r\n")) == bench.rows(bench.write("b.txt", "one\ntwo\n"))


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "parquet"])
def test_values_that_look_like_other_types_stay_text(bench, suffix):
    cells = ["null", "NA", "None", "007", "1.10", "true", "2024-01-05", "12:30:00", "2024-01-05T10:00:00Z"]
    records = [{"prompt": "Q:", "completion": cell} for cell in cells]
    mark = "\t" if suffix == "tsv" else ","
    bench.write(
        f"a.{suffix}", records if suffix == "jsonl" else f"\nQ:{mark}".join([f"prompt{mark}completion", *cells])
    )
    if suffix == "parquet":
        pq.write_table(pa.Table.from_pylist(records), "a.parquet")
    assert bench.texts(f"a.{suffix}") == [f"Q:⟦{cell}</s>⟧" for cell in cells]


def test_a_tsv_written_without_quoting_keeps_its_quotes(bench):
    name = bench.write("a.tsv", 'prompt\tcompletion\n"Hi" she said\t"Yes"\n')
    assert bench.texts(name) == ['"Hi" she said⟦"Yes"</s>⟧']


def test_a_title_may_stand_above_one_column(bench, caplog):
    assert bench.rows(bench.write("a.csv", "Notes, May\n\ntext\nabc\n")) == bench.rows(bench.write("a.txt", "abc"))
    assert "left out as a title" in caplog.text


@pytest.mark.parametrize(
    "text", ["\tIndented prose, with text.\n" * 5, '{\n"title": "Front matter"\n}\nProse', '{"a": 1} is JSON.\n']
)
def test_prose_is_not_taken_for_rows(bench, text):
    assert bench.texts(bench.write("a.txt", text))[0].replace("⟦", "") == f"{text}</s>⟧"


@pytest.mark.parametrize(
    "cells",
    [["Dear Bob\nThanks, Ann"], ["Hello, Bob\nBye, Bob"], ["Total\n1,000", "No doubt\nof two lines"]],
    ids=["prose", "too many commas", "the file has such cells"],
)
def test_a_cell_of_several_lines_is_not_taken_for_a_stray_quote(bench, cells):
    name = bench.write("a.csv", "prompt,completion\n" + "".join(f'Q,"{cell}"\n' for cell in cells))
    assert bench.texts(name) == [f"Q⟦{cell}</s>⟧" for cell in cells]


def zipped(**members):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as writer:
        for name, text in members.items():
            writer.writestr(name, text)
    return archive.getvalue()


def test_a_zip_of_one_file_is_read_and_only_once(bench):
    for name, content in {"a.jsonl": JSONL, "a.jsonl.zip": zipped(a=JSONL), "b.csv.zip": zipped(b=CSV)}.items():
        bench.write(f"d/{name}", content)
    assert bench.texts("d") == EXPECTED * 2


GOOD = '{"text": "fine"}\n'
REFUSED = {
    "broken.jsonl": (GOOD * 2 + '{"text": "oops\n' + GOOD, "line 3: the row is not valid JSON"),
    "unclosed.jsonl": (GOOD + '{"text": "a"\n' + GOOD, "line 2: the row is not valid JSON"),
    "cut.json": ("[" + GOOD + ",", "line 2: the list from line 1 is never closed"),
    "bare.jsonl": (GOOD + '"just text"\n', "line 2: a row is a JSON object"),
    "typed.jsonl": (GOOD * 20_000 + '{"Text": 7.5}\n', "line 20001: field 'Text' is a number"),
    "one-line.json": ('[{"text": "a"}, {"text": "b"}, {"text": []}]', "line 1, record 3: field 'text' is a list"),
    "null.jsonl": (GOOD + '{"text": null}\n', "line 2: field 'text' is null"),
    "half.jsonl": ('{"text": "\\ud83d"}', "line 1: field 'text' has half of a character"),
    "twice.jsonl": ('{"text": "a", "Text": "b"}', "line 1: the fields 'text', 'Text' have the same name"),
    "missing.jsonl": ('{"prompt": "a"}', "line 1: field 'completion' is missing"),
    "unknown.jsonl": ('{"q": "a", "a": "b"}', r"line 1: the fields \('q', 'a'\) make no known row.*columns"),
    "wrapped.json": ('{"data": [{"text": "a"}]}', "line 1: the rows are wrapped in the field 'data'"),
    "mixed.jsonl": (JSONL + GOOD, "line 3: this is running text, but"),
    "deep.jsonl": (GOOD + '{"text": "a", "x": ' + "[" * 80 + "]" * 80 + "}", "line 2: .*nested more than 64"),
    "abyss.jsonl": ('{"x": ' + "[" * 500_000, "line 1: .*nested more than 64"),
    "bytes.jsonl": (GOOD.encode() * 5000 + b'{"text": "\xff"}', "line 5001: the bytes are not UTF-8"),
    "cut.jsonl.gz": (gzip.compress(GOOD.encode() * 99)[:-12], "is not a whole gzip file"),
    "cut.jsonl.zst": (ZSTD[:-4], "is not a whole zstd file"),
    "short.csv": (CSV + "alone\n", "line 5: the row has 1 cells"),
    "long.csv": (CSV + "a,b,c\n", "line 5: the row has 3 cells"),
    "quote.csv": (CSV + 'a,"b\nc,d\n', "line 5: a quoted cell is broken"),
    "names.csv": ("Title\nq,kind\na,b\nc,text\nd,e\n", r"line 2: as a header, the fields \('q', 'kind'\)"),
    "cell.csv": ("id,type,body\n1,text,Hello\n2,image,cat\n", r"line 1: as a header, .*'body'.*columns"),
    "indexed.csv": (",kind,body\n0,text,Hello\n1,image,cat\n", "line 1: as a header"),
    "two-cells.csv": ("id,from,to\n1,input,output\n2,a,b\n", "line 1: as a header"),
    "column.csv": ("kind\nimage\ntext\naudio\n", "line 1: as a header"),
    "stray.tsv": ('prompt\tcompletion\nQ1\t"An opening\nQ2\tA2\nQ3\t12"\nQ4\tA4\n', "line 2: a quote opens here"),
    "stray.csv": ('prompt,completion\nQ1,"A1\nQ2,A2\nQ3,12"\n', "line 2: a quote opens here"),
    "stray-pair.csv": ('prompt,completion\nQ0,"A, b"\nQ1,"A1\nQ2,12"\n', "line 3: a quote opens here"),
    "two-tables.csv": (CSV + "output,instruction\nA,Q\n", "line 5: this looks like the header of another table"),
    "header.txt": ("prompt\tcompletion\r\nCafé?\tOui\r\n", r"line 1: .*holds a table.*\.csv.*\.log"),
    "tabs.txt": ("q\ta\n" * 5, "line 1: .*holds a table"),
    "objects.txt": ('{"q": "a"}\n{"q": "b"}\n', "line 1: .*holds JSON rows"),
    "two.jsonl.zip": (zipped(a=GOOD, b=GOOD), "holds 2 files"),
    "cut.jsonl.zip": (zipped(a=GOOD)[:-9], "is not a whole zip file"),
    "rows.txt": (GOOD, "line 1: .*Rename it to end in .jsonl"),
    "wide.txt": ("text".encode("utf-16-le"), "line 1: there is a NUL byte"),
    "pointer.parquet": ("version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
    "pointer.txt": ("version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
    "fake.parquet": (GOOD, "is not a whole parquet file"),
    "sheet.xlsx": ("PK", "its name does not tell a format"),
    "tokens.bin": ("ab", "dtype"),
    "empty.jsonl": ("\n", "has no rows to learn from"),
    "empty.txt": ("", "has no rows to learn from"),
    "header.csv": ("text\n", "has no rows to learn from"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_broken_file_is_refused_by_line_and_cause(bench, name):
    content, message = REFUSED[name]
    with pytest.raises(UserError, match=f"^{name}.*{message}"):
        bench.corpus(bench.write(name, content))


@pytest.mark.parametrize(("name", "start"), [("a.jsonl", GOOD + '{"text": "'), ("a.csv", "text\n")])
def test_a_row_past_the_size_limit_is_refused(bench, name, start):
    with pytest.raises(UserError, match="line 2: the row has more than 16,000,000 characters"):
        bench.corpus(bench.write(name, start + "a" * (MAX_ROW_CHARACTERS + 1) + '"}\n'))


def test_parquet_under_the_name_that_pandas_suggests(bench):
    records = [{"prompt": "a", "completion": "b"}]
    pq.write_table(pa.Table.from_pylist(records), "a.parquet.gzip", compression="gzip")
    assert bench.rows("a.parquet.gzip") == bench.rows(bench.write("a.jsonl", records))


def test_a_wrong_type_in_parquet_is_refused_by_row_and_field(bench):
    pq.write_table(pa.table({"prompt": ["a", "b"], "completion": ["c", None], "blob": [b"1", b"2"]}), "a.parquet")
    with pytest.raises(UserError, match=r"a\.parquet, row 2: field 'completion' is null"):
        bench.corpus("a.parquet")


def _records(path, file_format):
    with path.open("rb") as raw:
        yield from read_records(DataFile(path, file_format), raw, FieldNames({}))


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=5,
)
quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)


@quick
@given(st.lists(st.dictionaries(st.text(max_size=3), VALUES, max_size=3), max_size=4), st.integers(1, 9), st.booleans())
def test_json_comes_back_as_written_wherever_the_blocks_end(tmp_path_factory, records, block, as_list):
    path = tmp_path_factory.getbasetemp() / "any.json"
    path.write_text(json.dumps(records, indent=1) if as_list else "\n".join(map(json.dumps, records)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "_BLOCK", block)
        read = list(_records(path, "json"))
    assert [record.content for record in read] == records
    assert as_list or [record.number for record in read] == list(range(1, len(records) + 1))


CELLS = st.text(st.sampled_from(list('ab ,;\t|"\n\u2028é\\')), min_size=1).filter(str.strip)


@quick
@given(st.lists(st.tuples(CELLS, CELLS), max_size=4), st.sampled_from(",;\t|"))
def test_csv_cells_come_back_as_written(tmp_path_factory, rows, separator):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([("prompt", "completion"), *rows])
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_bytes(text.getvalue().encode())
    assert [tuple(record.content.values()) for record in _records(path, "csv")] == rows


@pytest.mark.parametrize(
    ("file_format", "start", "item", "end"),
    [("text", "", "word " * 400, ""), ("json", "[", json.dumps({"text": "a" * 2000}) + ",", "{}]")],
)
def test_one_endless_line_is_read_in_bounded_memory(tmp_path, file_format, start, item, end):
    path = Path(tmp_path / "large")
    path.write_text(start + item * 8000 + end)
    tracemalloc.start()
    size = sum(record.size for record in _records(path, file_format))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert size >= 16_000_000 > 8 * peak
