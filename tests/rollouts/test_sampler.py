"""A sample from a batch is the one that stock `generate` gives its prompt alone, however rows come and go."""

import itertools
import json
import random

import pytest
import torch

from distrain.cli import main
from distrain.commands.generate import generate
from distrain.errors import UserError
from distrain.rollouts.batched import Batching
from distrain.rollouts.caches import CacheSize
from distrain.rollouts.check import Decoding, choose_decoding
from distrain.rollouts.decoder import Decoder
from distrain.rollouts.requests import Request, Sampling
from distrain.runtime.world import World
from tests.support import oracle, tiny
from tests.support.published import edit_json

slow = pytest.mark.slow
CPU = torch.device("cpu")
STOPS = list(range(85, tiny.VOCABULARY))
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4, "rope_theta": 100.0}


class Rows:
    """In place of a plan of memory."""

    def __init__(self, rows):
        self.most_rows = lambda _: rows


def requests(lengths=(25, 23, 12, 3, 2), new_tokens=12, n=3):
    draw = random.Random(0)
    return [Request(draw.choices(range(3, 85), k=length), new_tokens, length, range(n)) for length in lengths]


@torch.no_grad()
def sample(model, decoding, asked, rows=5, stops=STOPS):
    decoder = Decoder(World(CPU), decoding, Rows(rows), 256, {"eos_token_id": stops}, None)
    decoder.finish(model, drafts := decoder.own_drafts(asked), Sampling(temperature=0.8))
    return decoder.completions(asked, drafts)


def assert_as_alone(model, asked, found):
    model.generation_config.eos_token_id = None
    for request, completions in zip(asked, found, strict=True):
        longest = max(completions, key=lambda each: len(each.ids))
        expected = oracle.logprobs_in_generate(model, request.ids, longest.ids, temperature=0.8)
        assert longest.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


def ids_of(found):
    return [each.ids for completions in found for each in completions]


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {}),
        pytest.param("gemma3_text", {}, marks=slow),
        pytest.param("llama4_text", {"floor_scale": 28}, marks=slow),
        pytest.param("qwen3_next", {}, marks=slow),
        pytest.param("mamba", {}, marks=slow),
        pytest.param("bloom", {}, marks=slow),
        pytest.param("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 26}, marks=slow),
    ],
)
def test_rows_join_and_leave_without_changing_each_other(tmp_path, kind, changes):
    model, asked = oracle.load(tiny.save_model(tmp_path, kind, **changes)), requests()
    decoding = choose_decoding(type(model), model.config, CPU)
    assert (decoding.label, decoding.notes) == ("continuous batching", [])
    found = sample(model, decoding, asked)
    assert_as_alone(model, asked, found)
    assert ids_of(found) == ids_of(sample(model, decoding, asked, rows=64))
    assert {each.is_cut_off for completions in found for each in completions} == {True, False}
    assert all(each.is_cut_off == (each.ids[-1] not in STOPS) for completions in found for each in completions)


@pytest.mark.parametrize(
    "batching", [None, Batching(False, True), Batching(True, False), Batching(False, False)], ids=str
)
def test_every_fallback_draws_the_same(model_of, batching):
    model, asked = oracle.load(model_of("mistral")), requests((9, 9, 8, 2), 6, n=2)
    expected = ids_of(sample(model, Decoding(Batching(True, True)), asked, rows=1))
    assert ids_of(sample(model, Decoding(batching), asked)) == expected and len(set(map(tuple, expected))) > 6


def test_a_cache_outgrows_its_buffers(model_of):
    model, asked = oracle.load(model_of("qwen2")), requests((4, 9), 70, n=1)
    assert_as_alone(model, asked, sample(model, Decoding(Batching(True, True)), asked, stops=None))


def test_a_prompt_is_prefilled_once_and_no_finished_sample_is_run(model_of):
    model, asked, shapes = oracle.load(model_of("llama")), requests((20, 10, 5, 2)), []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape))
    lengths = list(map(len, ids_of(sample(model, Decoding(Batching(True, True)), asked, rows=7))))
    assert [length for _, length in shapes if length > 1] == [20, 10, 5, 2]
    rows = [rows for rows, length in shapes if length == 1]
    assert sum(rows) == sum(lengths) - len(lengths) and max(rows) <= 7
    assert any(1 < before < after for before, after in itertools.pairwise(rows))  # they joined a running batch


def test_the_size_of_a_cache_is_measured(model_of):
    model = oracle.load(model_of("qwen2"))
    keys = 2 * 8  # heads, and their width
    assert choose_decoding(type(model), model.config, CPU).cache == CacheSize(((keys, None),) * 2 + ((keys, 6),) * 2)


def stock_answers(folder, prompts, new_tokens=8):
    model = oracle.load(folder)
    return [model.generate(torch.tensor([ids]), max_new_tokens=new_tokens)[0, len(ids) :].tolist() for ids in prompts]


@slow
def test_recurrent_state_outside_the_cache_gives_each_prompt_its_own_answer(tmp_path):
    from benchmarks.architectures import shrink

    model, prompts = shrink.tiny_model("recurrent_gemma"), [[70, 71], [80, 90, 100, 110, 120, 130], [99] * 4]
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path)
    tiny.save_tokenizer(tmp_path)
    samples = generate(tmp_path, [{"input_ids": ids} for ids in prompts], 8)
    assert [each.ids for each in samples] == stock_answers(tmp_path, prompts)


@pytest.fixture(scope="module")
def text_model(tmp_path_factory):
    return tiny.save_text_model(tmp_path_factory.mktemp("text"))


def with_generation_keys(folder, **keys):
    edit_json(tiny.save_text_model(folder) / "generation_config.json", _from_model_config=False, **keys)
    return folder


@pytest.mark.parametrize(
    "keys",
    [
        {"repetition_penalty": 3.0, "suppress_tokens": list(range(100))},
        pytest.param({"no_repeat_ngram_size": 1, "min_new_tokens": 5, "eos_token_id": list(range(130))}, marks=slow),
        pytest.param({"num_beams": 3}, marks=slow),
    ],
    ids=lambda keys: next(iter(keys)),
)
def test_the_generation_config_is_obeyed_and_logprobs_stay_the_models(tmp_path, text_model, keys):
    folder, prompts = with_generation_keys(tmp_path, **keys), [[9, 8, 7, 6, 5], [30, 31]]
    samples = generate(folder, [{"input_ids": ids} for ids in prompts], 8)
    assert [each.ids for each in samples] == stock_answers(folder, prompts) != stock_answers(text_model, prompts)
    for each in samples:
        assert -sum(each.logprobs) == pytest.approx(oracle.summed_loss(oracle.load(folder), each.row).item(), rel=1e-4)


@slow
def test_only_the_files_own_filters_narrow_the_draws(tmp_path, text_model):
    def distinct(folder, **options):
        return len({each.ids[0] for each in generate(folder, "Hi", 1, 300, temperature=5, **options)})

    assert distinct(text_model) > 100  # transformers would keep 50
    assert distinct(with_generation_keys(tmp_path, top_k=3, temperature=0.01, do_sample=True)) == 3
    narrow = with_generation_keys(tmp_path, top_p=1e-6, do_sample=True)
    assert distinct(narrow) == 1 and distinct(narrow, top_p=1) > 100


def test_the_command_takes_n_a_seed_and_columns(text_model, tmp_path, capsys):
    file = tiny.write_jsonl(tmp_path / "test.jsonl", [{"q": "One?", "a": "1"}, {"q": "Two?", "a": "2"}])
    words = ["generate", str(text_model), "--prompts", str(file), "--max-new-tokens=6", "--temperature=1", "-n2"]
    assert main([*words, "--top-p=0.9", "--seed=7", "--columns", "prompt=q,completion=a"]) == 0
    lines = [json.loads(line) for line in capsys.readouterr().out.split("\n")[:-1]]
    same, other = (
        [each.text for each in generate(text_model, ["One?", "Two?"], 6, 2, 1, 0.9, seed)] for seed in (7, 8)
    )
    assert [(line["prompt"], line["expected"]) for line in lines] == [("One?", "1")] * 2 + [("Two?", "2")] * 2
    assert [line["generated"] for line in lines] == same and len({*same, *other}) == 8
    for columns, cause in {"prompt=question": "the fields are q, a", "q=prompt": "which no prompt reads"}.items():
        assert main([*words, "--columns", columns]) == 2 and cause in capsys.readouterr().err


@pytest.mark.parametrize(
    "wrong", [{"n": 0}, {"temperature": -1}, {"top_p": 0}, {"max_new_tokens": 1.5}, {"seed": None}], ids=str
)
def test_bad_arguments_are_named(text_model, wrong):
    with pytest.raises(UserError, match=f"^{next(iter(wrong))} must be"):
        generate(text_model, "Hi", **wrong)
