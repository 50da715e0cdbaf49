"""Rows with images: their forms, their tokens and pixels beside stock transformers', bad input, and the cache."""

import base64
import functools
import http.server
import importlib.util
import io
import os
import shutil
import struct
import threading
import zlib
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from PIL import Image

from distrain.data import changed_content, changed_files
from distrain.data.images.decoding import ImageDecoder
from distrain.data.images.files import BadImage, decode, encode
from distrain.data.prompt_rows import PromptEncoder
from distrain.errors import RunError, UserError
from tests.support.vision_models import picture, save_processor, stock_inputs

IMAGE = {"type": "image"}
FIRST, SECOND = picture(24, 16, 1), picture(9, 30, 2)


def text(words):
    return {"type": "text", "text": words}


def chat(*contents):
    return [{"role": ("user", "assistant")[at % 2], "content": content} for at, content in enumerate(contents)]


def encoded(image, format="PNG", **options):
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def uri(image):
    return "data:image/png;base64," + base64.b64encode(encoded(image)).decode()


def about(*images, question="<image>Why?", answer="So."):
    return {"messages": chat(question, answer), "images": list(images)}


@pytest.fixture(scope="session")
def processor_of(tmp_path_factory):
    @functools.cache
    def saved(family):
        folder = tmp_path_factory.mktemp(family)
        return folder, save_processor(folder, family).image_token_id

    return saved


@pytest.fixture
def corpus_of(bench, processor_of):
    """`data/a.png` and `data/b.png` lie beside the rows."""
    bench.write("data/a.png", encoded(FIRST))
    bench.write("data/b.png", encoded(SECOND))

    def corpus(rows, family="qwen3_vl", **keys):
        folder, token_id = processor_of(family)
        source = bench.write("data/rows.jsonl", rows) if isinstance(rows, list) else rows
        limits = {"processor_source": str(folder), "image_token_id": token_id}
        return bench.corpus(source, kind=str(folder), limits=limits, **keys)

    return corpus


def rows_in(corpus):
    return [corpus.train.row(int(id)) for id in corpus.train.in_file_order(np.arange(corpus.train.rows_per_epoch))]


def assert_like_stock(corpus, row, folder, messages, images):
    assert row.input_ids.tolist() == stock_inputs(folder, messages, images)["input_ids"][0].tolist()
    for ours, image in zip(corpus.images.decoded(row).images, images, strict=True):
        stock = stock_inputs(folder, chat([IMAGE]), [image])
        assert "pixel_values" in ours.inputs and all(torch.equal(ours.inputs[key], stock[key]) for key in ours.inputs)
        assert ours.pixels == stock["pixel_values"].numel() // 3
        assert (row.labels[ours.start : ours.end] == -100).all()


@pytest.mark.parametrize("family", ["smolvlm", "qwen2_5_vl", "gemma3", "gemma4", "mistral3"])
def test_tokens_and_pixels_are_the_stock_processors(corpus_of, processor_of, family):
    messages = chat([text("See"), IMAGE, text(" this")], "One.", [IMAGE, IMAGE], "Two.")
    corpus = corpus_of(
        [{"messages": messages, "images": ["a.png", "b.png", "a.png"]}, {"messages": chat("Hi", "Ho")}], family
    )
    with_images, plain = rows_in(corpus)
    assert_like_stock(corpus, with_images, processor_of(family)[0], messages, [FIRST, SECOND, FIRST])
    assert corpus.tokenizer.decode(with_images.labels[with_images.labels >= 0]) == "One.</s>Two.</s>"
    assert not plain.images


def test_every_form_of_a_row_gives_the_same(corpus_of, processor_of, bench):
    raw = base64.b64encode(encoded(FIRST)).decode()
    parts = [
        IMAGE | {"image": "a.png"},
        IMAGE | {"url": uri(FIRST)},
        IMAGE | {"path": "data/a.png"},  # from the working directory
        {"type": "image_url", "image_url": {"url": uri(FIRST), "detail": "low"}},
        {"type": "input_image", "image_url": Path("data/a.png").absolute().as_uri()},
        IMAGE | {"source": {"type": "base64", "media_type": "image/png", "data": raw}},
        {"image": {"format": "png", "source": {"bytes": raw}}},
        {"inlineData": {"mimeType": "image/png", "data": raw}},
    ]
    marked = chat([IMAGE, text("Why?")], "So.")
    rows = [{"messages": chat([part, text("Why?")], "So.")} for part in parts] + [
        {"messages": marked, "image": "a.png"},
        {"messages": chat([IMAGE | {"index": 0, "text": None}, text("Why?")], "So."), "images": [{"path": "a.png"}]},
        {"messages": chat([parts[0], text("Why?")], "So."), "image": uri(FIRST)},
        about("a.png"),
        about("a.png", question="Why?"),
        {
            "conversations": [{"from": "human", "value": "<image>Why?"}, {"from": "gpt", "value": "So."}],
            "image": "a.png",
        },
        {"prompt": marked[:1], "completion": marked[1:], "images": '["a.png"]'},
        {"instruction": "<image>Why?", "output": "So.", "images": ["a.png"]},
    ]
    table = datasets.Dataset.from_list(
        [{"messages": chat("Why?", "So."), "photo": {"bytes": encoded(FIRST), "path": "x"}}]
    )
    table.cast_column("photo", datasets.Image()).to_parquet("rows.parquet")
    for corpus, count in [
        (corpus_of(rows), len(rows)),
        (corpus_of({"path": "rows.parquet", "columns": {"images": "photo"}}), 1),
    ]:
        assert len(rows_in(corpus)) == count
        for row in rows_in(corpus):
            assert_like_stock(corpus, row, processor_of("qwen3_vl")[0], marked, [FIRST])
    in_memory = [about(FIRST), about(encoded(FIRST)), about(Path("data/a.png"))]
    for row in corpus.encoder.encode(in_memory).rows:
        assert_like_stock(corpus, row, processor_of("qwen3_vl")[0], marked, [FIRST])


def test_prompts_and_ids_are_those_of_training(corpus_of):
    corpus = corpus_of(
        [about("a.png"), {"prompt": "It is <image>:", "completion": " so", "image": "b.png"}], learn="all"
    )
    templated, plain = rows_in(corpus)
    assert corpus.tokenizer.decode(plain.labels[plain.labels >= 0]) == "t is : so</s>"
    (prompt, _) = PromptEncoder(corpus.tokenizer, {"kind": "chat"}, images=corpus.images).read("data/rows.jsonl", None)
    assert prompt.ids == templated.input_ids[: len(prompt.ids)].tolist() and prompt.images == templated.images
    (again,) = corpus.encoder.encode([{"input_ids": templated.input_ids, **prompt.image_column}]).rows
    assert [(image.start, image.end) for image in again.images] == [(prompt.images[0].start, prompt.images[0].end)]
    with pytest.raises(UserError, match=r"rows\[0\].*lacks the tokens"):
        corpus.encoder.encode([{"input_ids": prompt.ids, "images": [picture(64, 64)]}])


def test_a_template_for_text_alone_gets_the_models_markers(corpus_of):
    corpus = corpus_of([about("a.png")], chat_template="chatml")
    shown = corpus.tokenizer.decode(rows_in(corpus)[0].input_ids)
    assert "user\n<|vision_start|><|image_pad|>" in shown and "<|image_pad|><|vision_end|>Why?" in shown


@pytest.mark.parametrize(
    "pair",
    [
        {"prompt": chat([IMAGE, text("Why?")]), "chosen": "So.", "rejected": "No.", "images": ["a.png"]},
        {"chosen": chat("<image>Why?", "So."), "rejected": chat("<image>Why?", "No."), "image": "a.png"},
    ],
    ids=["prompt", "whole chats"],
)
def test_both_answers_of_a_pair_follow_the_image(corpus_of, processor_of, pair):
    (row,) = rows_in(corpus_of([pair], objective="dpo"))
    folder = processor_of("qwen3_vl")[0]
    sides = [
        stock_inputs(folder, chat([IMAGE, text("Why?")], answer), [FIRST])["input_ids"] for answer in ("So.", "No.")
    ]
    assert row.input_ids.tolist() == torch.cat(sides, 1)[0].tolist()
    assert row.images[1] == row.images[0].moved(row.starts[1])


def header_only(width, height):
    fields = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n\0\0\0\r" + fields + struct.pack(">I", zlib.crc32(fields)) + b"\0\0\0\0IDAT"


BAD = {
    "missing": (about("c.png"), "'c.png' does not exist"),
    "a folder": (about("."), "does not exist"),
    "cut short": (about("short.jpg"), "'short.jpg' is damaged"),
    "no image": (about("rows.jsonl"), "is not an image"),
    "too many pixels": (about("huge.png"), "30,000 x 30,000 pixels, more than the limit"),
    "too thin": (about("thin.png"), "refused by the model's processor"),
    "address": (about("https://user:secret@example.invalid/a.png?key=secret"), "web address"),
    "base64": (about("data:image/png;base64,A"), "base64"),
    "a number": (about(1.5), "must be a path"),
    "more marks": (about("a.png", question="<image><image>"), r"2 mark\(s\).* 1 image"),
    "more images": (about("a.png", "b.png"), r"1 mark\(s\).* 2 image"),
    "no part": (about("a.png", question=[text("Why?")]), r"0 mark\(s\).* 1 image"),
    "part alone": ({"messages": chat([IMAGE], "So.")}, r"1 mark\(s\).* 0 image"),
    "empty column": (about(), r"1 mark\(s\).* 0 image"),
    "no column": ({"messages": chat("<image>Why?", "So.")}, r"1 mark\(s\).* 0 image"),
    "own token": ({"messages": chat("What is <|image_pad|>?", "So.")}, "token for an image"),
    "in an answer": (about("a.png", question="Draw", answer=[IMAGE]), "image in an answer"),
    "mark in an answer": (about("a.png", question="Draw", answer="<image>"), "image in an answer"),
    "mark in a completion": ({"prompt": "Draw", "completion": "<image>", "image": "a.png"}, "image in an answer"),
    "running text": ({"text": "A cat", "image": "a.png"}, "'image' holds images"),
    "video": (about("a.png") | {"videos": ["a.mp4"]}, "'videos' holds"),
    "audio": ({"messages": chat([{"type": "audio", "audio": "a.wav"}], "So.")}, "'audio', which cannot be learned"),
}


@pytest.mark.parametrize("case", BAD)
def test_bad_input_is_refused_by_file_and_line(corpus_of, bench, case):
    bench.write("data/short.jpg", encoded(picture(64, 64), "JPEG")[:1500])
    bench.write("data/huge.png", header_only(30_000, 30_000))
    bench.write("data/thin.png", encoded(picture(900, 2)))
    with pytest.raises(UserError, match=f"rows.jsonl, line 2: .*{BAD[case][1]}") as refusal:
        corpus_of([about("a.png"), BAD[case][0]])
    assert "secret" not in str(refusal.value)


def with_image_column(*paths):
    table = datasets.Dataset.from_list([{"messages": chat("Why?", "So."), "image": path} for path in paths])
    return table.cast_column("image", datasets.Image())


def test_a_dataset_keeps_the_paths_of_its_images(corpus_of, bench):
    dataset = with_image_column("gone.png", "data/a.png", None).select([2, 1, 1])
    first = corpus_of(dataset)
    for rows in (rows_in(first), first.encoder.encode(dataset).rows):
        assert [[image.file.name for image in row.images] for row in rows] == [[], ["data/a.png"], ["data/a.png"]]
    bench.write("data/a.png", encoded(SECOND))
    assert changed_content(first.fingerprints, corpus_of(dataset).fingerprints)
    with pytest.raises(UserError, match=r"row 1: the image 'gone\.png' does not exist"):
        corpus_of(with_image_column("gone.png"))


def test_an_address_in_a_dataset_is_not_fetched(corpus_of):
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def log_message(self, *words):  # every request gets an error, which is logged
            asked.append(words)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        dataset = with_image_column(f"http://127.0.0.1:{server.server_port}/a.png")
        try:
            for read in (corpus_of, corpus_of([about("a.png")]).encoder.encode):
                with pytest.raises(UserError, match="web address"):
                    read(dataset)
        finally:
            server.shutdown()
    assert not asked


def test_a_damaged_pil_image_is_refused_by_its_row(corpus_of):
    def rows():
        return [about(FIRST), about(Image.open(io.BytesIO(encoded(FIRST)[:300])))]

    with pytest.raises(UserError, match=r"rows\[1\].* is damaged"):
        corpus_of([about("a.png")]).encoder.encode(rows())
    with pytest.raises(UserError, match=r"data.train\[1\].* is damaged"):
        corpus_of({"path": rows()})


def test_marks_beside_a_field_of_another_name_get_a_warning(corpus_of, caplog):
    marked, plain = {"messages": chat("<image>Why?", "So."), "photo": "a.png"}, {"messages": chat("Hi", "Ho")}
    corpus_of([marked, plain, plain])
    assert "<image>" not in caplog.text
    corpus_of([marked, marked, plain])
    assert "2 record(s) have the mark <image>" in caplog.text


def test_a_run_without_images_has_no_processor_and_keeps_its_text(corpus_of):
    corpus = corpus_of([{"messages": chat("Is <image> in SVG?", "Yes."), "id": 1}])
    assert corpus.images is None and "<image>" in corpus.tokenizer.decode(rows_in(corpus)[0].input_ids)
    assert corpus_of([{"image": "debian", "output": "apt"}], prompt_format="FROM {image}").images is None
    with pytest.raises(UserError, match="without its vision tower"):
        corpus.encoder.encode([about(FIRST)])


def test_truncation_stops_before_an_image(corpus_of):
    record = {"messages": chat("<image>", "So.", "And <image>", "No."), "images": ["data/a.png", "data/b.png"]}
    (whole,) = rows_in(corpus_of([record]))
    second = whole.images[1]
    for limit, kept in [(second.start + 1, second.start), (second.end - 1, second.start), (second.end, second.end)]:
        corpus = corpus_of([record], max_length=limit)
        for (row,) in (rows_in(corpus), corpus.encoder.encode([record]).rows):
            assert len(row) == kept and [image.end for image in row.images] == [
                i.end for i in whole.images if i.end <= kept
            ]


def test_rows_are_copies_only_with_the_same_images(corpus_of, bench):
    for number in range(20):
        bench.write(f"data/{number}.png", encoded(picture(8, 8, number % 10)))
    corpus = corpus_of([about(f"{number}.png") for number in range(20)], eval_rows=6)
    held = {corpus.eval[0].row(at).images[0].file.digest for at in range(len(corpus.eval[0]))}
    assert len(held) == 3 and held.isdisjoint(row.images[0].file.digest for row in rows_in(corpus))


@pytest.mark.parametrize("family", ["qwen3_vl", "smolvlm", "mistral3"])
def test_max_pixels_saves_tokens(corpus_of, family):
    whole, smaller = (corpus_of([about("a.png")], family, max_pixels=limit) for limit in (None, 128))
    (image,) = smaller.images.decoded(rows_in(smaller)[0]).images
    assert len(rows_in(smaller)[0]) < len(rows_in(whole)[0])
    assert image.pixels == image.inputs["pixel_values"].numel() // 3 < rows_in(whole)[0].images[0].pixels


def with_classes(bench, processor_of, processor, image_processor):
    """The corpus of SmolVLM's tokenizer and settings, under other classes."""
    folder = shutil.copytree(processor_of("smolvlm")[0], Path(processor))
    for file in folder.glob("*processor_config.json"):
        text = file.read_text().replace("Idefics3Processor", processor)
        file.write_text(text.replace("Idefics3ImageProcessor", image_processor))
    return bench.corpus("data/rows.jsonl", kind=str(folder), limits={"processor_source": str(folder)})


def test_smolvlm_2_needs_no_package_for_video(corpus_of, processor_of, bench):
    (first,) = rows_in(corpus_of([about("a.png")], "smolvlm"))
    (second,) = rows_in(with_classes(bench, processor_of, "SmolVLMProcessor", "SmolVLMImageProcessor"))
    assert second.input_ids.tolist() == first.input_ids.tolist()


def test_a_processor_that_cannot_be_had_says_why(corpus_of, processor_of, bench):
    with pytest.raises(UserError, match="do_split is no setting"):
        corpus_of([about("a.png")], "smolvlm", processor_kwargs={"do_split": False})
    with pytest.raises(UserError, match="line 1: field 'images' holds images, but the model has no image processor"):
        bench.corpus("data/rows.jsonl", chat_template="chatml")
    if not importlib.util.find_spec("torchvision"):
        with pytest.raises(UserError, match="pip install torchvision"):
            with_classes(bench, processor_of, "Llama4Processor", "Llama4ImageProcessor")


def test_the_cache_has_references_and_notices_a_changed_image(corpus_of, bench):
    bench.write("data/a.png", encoded(picture(200, 200)))
    first = corpus_of([about("a.png"), about("gone.png")], bad_rows="drop")
    cached, data = bench.cached(), bench.recipe("data/rows.jsonl", bad_rows="drop").data
    assert sum(path.stat().st_size for path in Path("cache").rglob("*") if path.is_file()) < 10_000
    shutil.copytree("data", "moved")
    os.utime("data/a.png", (0, 0))
    for path in ("data/rows.jsonl", "moved/rows.jsonl"):
        assert not changed_content(first.fingerprints, corpus_of(path, bad_rows="drop").fingerprints, has_moved=True)
    assert bench.cached() == cached and not changed_files(first.fingerprints, data)

    bench.write("data/a.png", encoded(picture(200, 200, 1)))
    with pytest.raises(RunError, match=r"a\.png has changed"):
        first.images.decoded(rows_in(first)[0])
    (line,) = changed_files(first.fingerprints, data)
    assert "an image" in line
    assert changed_content(first.fingerprints, corpus_of("data/rows.jsonl", bad_rows="drop").fingerprints) == [line]
    bench.write("data/gone.png", encoded(SECOND))
    assert len(rows_in(corpus_of("data/rows.jsonl", bad_rows="drop"))) == 2


def test_decoding_stays_a_bounded_way_ahead(corpus_of, monkeypatch):
    corpus = corpus_of([about("a.png")] * 8)
    groups, decoder, started = [[row] for row in rows_in(corpus)], ImageDecoder(corpus.images, 2), []
    monkeypatch.setattr("distrain.data.images.decoding._PIXELS_AHEAD", 3 * groups[0][0].images[0].pixels)
    monkeypatch.setattr(decoder, "start", lambda rows, start=decoder.start: started.append(rows) or start(rows))
    ahead = decoder.ahead(groups)
    assert len(started) == 3
    assert [len(started) for decoded in ahead if decoded] == [4, 5, 6, 7, 8, 8, 8, 8]
    assert sum(map(len, ahead)) == 8


def with_transparent_black(mode):
    image = Image.new("RGBA", (2, 1), (0, 0, 0, 0))
    image.putpixel((1, 0), (0, 0, 0, 255))
    return image.convert(mode)


def test_an_image_is_what_a_person_sees():
    def seen(image, *format, **options):
        return np.asarray(decode(encoded(image, *format, **options))).tolist()

    exif = Image.Exif()
    exif[0x0112] = 6  # the camera was turned
    assert seen(FIRST, exif=exif) == np.rot90(np.asarray(FIRST), -1).tolist()
    photo = Image.open(io.BytesIO(encoded(FIRST, exif=exif)))
    assert decode(encode(photo)).size == FIRST.size[::-1] and photo.size == FIRST.size
    for mode in ("RGBA", "LA", "P"):
        assert seen(with_transparent_black(mode)) == [[[255] * 3, [0] * 3]]
    assert seen(Image.new("RGB", (1, 1), (9, 99, 199)).quantize(2), "GIF") == [[[9, 99, 199]]]
    assert seen(Image.new("L", (1, 1), 128)) == seen(Image.new("I;16", (1, 1), 128 * 257)) == [[[128] * 3]]
    assert seen(Image.new("CMYK", (1, 1), (0, 255, 255, 0)), "JPEG") == [[[255, 0, 0]]]
    with pytest.raises(BadImage, match="damaged"):  # a phone's largest photo passes the limit
        decode(header_only(16_320, 12_240))
