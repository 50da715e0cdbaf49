"""A pair's prompt is computed once, and nothing that is learned changes. test_losses.py holds it to plain PyTorch."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from distrain.data.images.files import ImageFile
from distrain.data.micro_batch import collate
from distrain.data.row import Row, RowImage
from distrain.data.shared_prefixes import find_shared_prefixes
from distrain.kernels.base import KernelConfig
from distrain.kernels.registry import PACKING
from distrain.models.language_model import LanguageModel
from tests.support import oracle, tiny
from tests.support.runs import Trial, assert_same_run

PAIRS = [
    {"prompt": "A long question, longer than any window or chunk? ", "chosen": "Yes, it is.", "rejected": "Yes, no."},
    {"prompt": "Hi", "chosen": " there", "rejected": " there, and more"},
]
documents = st.lists(st.integers(0, 2), min_size=1, max_size=6)


def row_of(documents):
    ids = np.concatenate(documents)
    return Row(ids, ids, np.cumsum([0, *map(len, documents[:-1])]))


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.lists(documents, min_size=1, max_size=3), min_size=1, max_size=3))
def test_tokens_are_shared_only_after_the_same_tokens(rows):
    histories = [tuple(ids[: n + 1]) for row in rows for ids in row for n in range(len(ids))]
    if places := find_shared_prefixes([row_of(row) for row in rows]):
        tokens, distinct = places
        assert [histories[token] for token in tokens[distinct]] == histories
        if sum(map(len, rows)) <= 2:
            assert len(tokens) == len(set(histories))


def test_sharing_ends_where_the_images_differ():
    def shared(*files):
        images = [(RowImage(2, 4, 1, ImageFile.of(file)),) for file in files]
        return 10 - len(find_shared_prefixes([replace(row_of([[5, 6, 7, 7, 8]]), images=each) for each in images])[0])

    assert (shared(b"cat", b"cat"), shared(b"cat", b"dog")) == (5, 2)


@pytest.mark.parametrize(
    "kind", ["mistral", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("gpt_oss", "gpt2", "deepseek_v3"))]
)
def test_the_run_is_the_same_as_with_two_copies_of_each_prompt(tmp_path, kind):
    base = tiny.save_text_model(tmp_path / "base", kind)
    keys = {"objective__name": "simpo", "train__steps": 2, "layout__recompute": True}
    shared = Trial(tmp_path / "shared", base, PAIRS, **keys).train()
    assert shared.status()["setup"]["kernels"]["prefixes"] == "computed once"
    twice = Trial(tmp_path / "twice", base, PAIRS, **keys).train(layout__kernels__prefixes=False)
    assert_same_run(shared, twice, exactly=False)


def test_the_layers_get_each_prompt_once(model_of):
    model, seen = oracle.load(model_of("llama")), []
    model.model.layers[0].mlp.register_forward_pre_hook(lambda _, args: seen.append(args[0].shape[1]))
    language_model = LanguageModel(model, KernelConfig({PACKING: None}), torch.float32, 64)
    rows = [row_of([[5, 6, 7, 8], [5, 6, 7, 9, 9]]), row_of([[5, 6], [5, 7]])]
    language_model.predict(collate(rows, packed=True, device=torch.device("cpu"), shares_prefixes=True))
    assert seen == [6 + 1]
