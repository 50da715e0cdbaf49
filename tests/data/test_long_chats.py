"""A long chat takes work in proportion to its length, and each answer still follows the prompt of inference."""

import numpy as np
import pytest

from distrain.data.encode.template import ChatTemplate

TURN = "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>"
OPEN = "{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
TEMPLATES = {
    "keeps turns": TURN,
    "numbers turns": "{{ loop.index if m.role == 'user' }}" + TURN,
    "rewrites some turns": TURN.replace("m.content", "m.content if loop.last else m.content.replace('7', '')"),
    "forgets early turns": "{% if loop.revindex < 40 %}" + TURN + "{% endif %}",
}


def chat(count, asker="user"):
    turns = [{"role": ("assistant", asker)[at % 2], "content": f"Text {at}"} for at in range(count - 1)]
    return [{"role": "user", "content": "Begin"}, *turns]


def corpus_of(bench, messages, turn):
    template = bench.write("t.jinja", "{% for m in messages %}" + turn + "{% endfor %}" + OPEN)
    return bench.corpus(bench.write("a.jsonl", [{"messages": messages}]), chat_template=template, max_length=10**6)


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_answer_follows_the_prompt_of_inference(bench, name):
    messages = chat(60)
    messages[21]["weight"] = 0
    corpus = corpus_of(bench, messages, TEMPLATES[name])
    stock, found = corpus.tokenizer, []
    for ids, labels in bench.rows_of(corpus):
        edges = np.flatnonzero(np.diff(np.array(labels) != -100, prepend=False, append=False)).reshape(-1, 2)
        found += [(ids[:start], stock.decode(ids[start:end])) for start, end in edges]
    assert found == [
        (stock.apply_chat_template(messages[:at], add_generation_prompt=True)["input_ids"], f"Text {at - 1}<|im_end|>")
        for at in range(1, 60, 2)
        if at != 21
    ]


@pytest.mark.parametrize("asker", ["user", "tool"])
def test_the_messages_rendered_grow_in_proportion(bench, monkeypatch, asker):
    render, rendered = ChatTemplate.render, []

    def counted(self, messages, *arguments, **keys):
        rendered.append(len(messages))
        return render(self, messages, *arguments, **keys)

    def work(count):
        rendered.clear()
        [(_, labels)] = bench.rows_of(corpus_of(bench, chat(count, asker), TURN))
        assert np.count_nonzero(np.diff(np.array(labels) != -100)) == count - 1
        return sum(rendered)

    monkeypatch.setattr(ChatTemplate, "render", counted)
    assert work(2000) < 11 * work(200)
