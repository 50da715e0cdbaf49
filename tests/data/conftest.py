"""Tiny tokenizers, and a short way to make a corpus. All sample text here is model-written."""

import json
import logging
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from distrain import load_recipe
from distrain.data import ModelLimits, positions_of_a_branch, prepare_corpus

SPECIAL = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|call|>"]
LESSON = [
    "The cat sat on the mat, and the dog ran to the old red barn.\n\n",
    "What is the capital of France? Paris is the capital of France.\n\n",
    "Hello there! How are you today? Fine, thanks: the answer is four.\nuser assistant system think\n",
] * 5


def _byte_level(special):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=400, special_tokens=special, initial_alphabet=alphabet)
    tokenizer.train_from_iterator(LESSON, trainer)
    return tokenizer


def _sentencepiece(legacy):
    """Llama's kind: a space is put before the text; in the legacy form, after each special token too."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
    alphabet = [chr(code) for code in (10, *range(33, 127))]
    trainer = trainers.BpeTrainer(vocab_size=250, special_tokens=SPECIAL, initial_alphabet=alphabet)
    tokenizer.train_from_iterator([line for text in LESSON for line in text.split("\n")], trainer)
    if legacy:
        tokenizer.pre_tokenizer = None
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return tokenizer


@pytest.fixture(scope="session")
def tokenizer_folders(tmp_path_factory):
    """`bytes` and `base` add no BOS, and `base` has no chat tokens."""
    kinds = {
        "bytes": _byte_level(SPECIAL),
        "base": _byte_level(SPECIAL[:3]),
        "bytes+bos": _byte_level(SPECIAL),
        "pieces": _sentencepiece(legacy=False),
        "legacy pieces": _sentencepiece(legacy=True),
    }
    folders = {}
    for kind, backend in kinds.items():
        if kind not in ("bytes", "base"):
            backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
        folders[kind] = str(tmp_path_factory.mktemp("tokenizer"))
        PreTrainedTokenizerFast(
            tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>", unk_token="<unk>"
        ).save_pretrained(folders[kind])
    return folders


class Bench:
    """A working directory with a cache of its own."""

    def __init__(self, folder, tokenizer_folders):
        self.folder, self.tokenizer_folders = folder, tokenizer_folders

    def write(self, name, content):
        """Bytes, text, or a list of records as JSON lines."""
        if isinstance(content, list):
            content = "".join(json.dumps(record) + "\n" for record in content)
        path = Path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return name

    def stock(self, kind="bytes"):
        return AutoTokenizer.from_pretrained(self.tokenizer_folders[kind])

    def recipe(self, train, *, seed=0, model=None, objective="lm", **data):
        data = {"train": train, "cache_dir": "cache", "workers": 1, **data}
        return load_recipe(
            {"seed": seed, "model": model or {"path": "model"}, "data": data, "objective": {"name": objective}}
        )

    def limits(self, kind="bytes", **changes):
        source = self.tokenizer_folders.get(kind, kind)
        usual = {"tokenizer_source": source, "vocab_size": None, "max_positions": None, "growable": False}
        return ModelLimits(**usual | changes)

    def corpus(self, train, *, kind="bytes", limits=None, positions=None, **keys):
        return prepare_corpus(self.recipe(train, **keys), self.limits(kind, **limits or {}), positions=positions)

    def after(self, earlier, train, *, branch_at=None, cursor=None, limits=None, **keys):
        """The corpus of a later run on `earlier`'s result; or of a branch, once that has taken `branch_at` rows."""
        notes = json.loads(json.dumps({"data": earlier.notes, "prompt_style": earlier.prompt_style}))
        if branch_at is not None:
            saved = json.loads(json.dumps(earlier.train.positions(branch_at)))
            keys["positions"] = positions_of_a_branch(saved, branch_at if cursor is None else cursor)
        return self.corpus(train, limits={"notes": notes, **(limits or {})}, **keys)

    @staticmethod
    def taken(corpus, cursor, count):
        """The ids of those rows of the order, as tuples."""
        return [tuple(corpus.train.row(row).input_ids.tolist()) for row in corpus.train.pick(cursor, count)]

    @classmethod
    def sides(cls, corpus):
        """The ids of the training rows and of the evaluation rows, as tuples."""
        evaluated = [tuple(rows.row(at).input_ids.tolist()) for rows in corpus.eval for at in range(len(rows))]
        return [tuple(ids) for ids, _ in cls.rows_of(corpus)], evaluated

    @staticmethod
    def rows_of(corpus):
        ids = corpus.train.in_file_order(np.arange(corpus.train.rows_per_epoch))
        return [(row.input_ids.tolist(), row.labels.tolist()) for row in map(corpus.train.row, ids)]

    def rows(self, train, **keys):
        """(ids, labels) of every training row, in file order."""
        return self.rows_of(self.corpus(train, **keys))

    def texts(self, train, **keys):
        """Each row decoded, with ⟦ ⟧ round what is learned. For byte-level tokenizers."""
        corpus = self.corpus(train, **keys)
        return [_marked(corpus.tokenizer, ids, labels) for ids, labels in self.rows_of(corpus)]

    def cached(self):
        """The cached token files, and when each was written."""
        return {path: path.stat().st_mtime_ns for path in Path("cache/tokens").glob("*/tokens.bin")}


def _marked(tokenizer, ids, labels):
    edges = [0, *(at for at in range(1, len(ids)) if (labels[at] < 0) != (labels[at - 1] < 0)), len(ids)]
    pieces = [(tokenizer.decode(ids[a:b]), labels[a] >= 0) for a, b in zip(edges, edges[1:], strict=False)]  # noqa: RUF007
    return "".join(f"⟦{text}⟧" if learned else text for text, learned in pieces)


@pytest.fixture
def bench(tmp_path, monkeypatch, tokenizer_folders, caplog):
    monkeypatch.chdir(tmp_path)
    logger = logging.getLogger("distrain")  # a command run by another test leaves its own handler there
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "propagate", True)
    caplog.set_level(logging.INFO, logger="distrain")
    return Bench(tmp_path, tokenizer_folders)
