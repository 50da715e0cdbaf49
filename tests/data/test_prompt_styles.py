"""Prompts of text are put as the run before put them, so that a later run keeps the format that the model knows."""

import pytest

from distrain import UserError
from distrain.data import prepare_corpus
from distrain.data.encode.prompts import with_inherited_style
from distrain.data.prompt_rows import PromptEncoder

TEXTS, PAIR = {"prompt": "Q?", "completion": "A."}, {"prompt": "Q?", "chosen": "A.", "rejected": "B."}
CHAT = {"messages": [{"role": "user", "content": "Q?"}, {"role": "assistant", "content": "A."}]}
ALPACA = {"instruction": "Q?", "output": "A."}
TEMPLATE = "{{ mood }}{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"
TEMPLATE += "{{ '<|im_start|>' if add_generation_prompt }}"
EARLIER = {
    "chat": (CHAT, {"chat_template": "t.jinja", "chat_template_kwargs": {"mood": "!"}}),
    "own format": (ALPACA, {"prompt_format": "<{instruction}>"}),
    "plain format": (ALPACA, {}),
    "plain": (TEXTS, {}),
}


@pytest.fixture
def later(bench):
    """The corpus of a first run, and that of a later one on its tokenizer."""

    def corpora(kind, record, **keys):
        bench.write("t.jinja", TEMPLATE)
        first = bench.corpus(bench.write("first.jsonl", [EARLIER[kind][0]]), **EARLIER[kind][1])
        first.tokenizer.save_pretrained("first")
        recipe = bench.recipe(bench.write("later.jsonl", [record]), **keys)
        data = with_inherited_style(recipe.data, first.prompt_style)
        return first, prepare_corpus(recipe.model_copy(update={"data": data}), bench.limits("first"))

    return corpora


@pytest.mark.parametrize("kind", EARLIER)
@pytest.mark.parametrize(("record", "objective"), [(TEXTS, "lm"), (PAIR, "dpo")])
def test_text_rows_get_the_earlier_runs_format(bench, caplog, later, kind, record, objective):
    first, second = later(kind, record, objective=objective)
    [(ids, labels)], [(later_ids, later_labels)] = bench.rows_of(first), bench.rows_of(second)
    assert (later_ids[: len(ids)], later_labels[: len(ids)]) == (ids, labels)
    assert (second.prompt_style, "WARNING" in caplog.text) == (first.prompt_style, False)
    assert PromptEncoder(second.tokenizer, second.prompt_style).encode("Q?").ids == ids[: labels.count(-100)]


def test_instructions_keep_the_earlier_runs_own_format(bench, later):
    first, second = later("own format", ALPACA)
    assert bench.rows_of(second) == bench.rows_of(first)


def test_a_prompt_that_is_already_in_the_format_is_left_alone(bench, later):
    rendered = {"prompt": "!<|im_start|>Q?<|im_end|><|im_start|>", "completion": "A."}
    for kind, record in (("chat", rendered), ("own format", TEXTS | {"prompt": "<Q?>"})):
        first, second = later(kind, record)
        [(ids, _)] = bench.rows_of(second)
        assert second.tokenizer.decode(ids) == f"{record['prompt']}A.</s>"
        assert second.prompt_style == first.prompt_style


def test_the_plain_style_keeps_text_as_it_is(bench, later):
    _, second = later("chat", TEXTS, prompt_style="plain")
    assert second.tokenizer.decode(bench.rows_of(second)[0][0]) == "Q?A.</s>"


def test_a_pair_of_whole_texts_is_refused_after_a_chat_run(later):
    with pytest.raises(UserError, match=r"chat template.*data\.prompt_style=plain"):
        later("chat", {"chosen": "The cat", "rejected": "The dog"}, objective="dpo")
