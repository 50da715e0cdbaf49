"""`generate --prompts` gives, in batches, what stock `generate` gives for each prompt alone."""

import json

import pytest
from transformers import AutoTokenizer

from distrain.cli import main
from tests.support import oracle, tiny
from tests.support.runs import Trial

QUESTIONS = ["Hi", "What is seven times eight, please?", "Why?"]
TEMPLATE = (
    "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
TOOLS = [{"type": "function", "function": {"name": "multiply", "parameters": {"type": "object", "properties": {}}}}]


def chat(question, *answer, system=None):
    turns = [*[("system", system)] * bool(system), ("user", question), *(("assistant", each) for each in answer)]
    return [{"role": role, "content": content} for role, content in turns]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("chat"), [{"messages": chat(each, each[::-1])} for each in QUESTIONS]
    (template := folder / "template.jinja").write_text(TEMPLATE)
    return Trial(folder, tiny.save_text_model(folder / "model"), rows, data__chat_template=template).train().out


def stock_answer(run, messages, tools=None):
    model, tokenizer = oracle.load(run / "final"), AutoTokenizer.from_pretrained(run / "final")
    inputs = tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=True, return_tensors="pt")
    new = model.generate(**inputs, max_new_tokens=8, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    return tokenizer.decode([token for token in new.tolist() if token != tokenizer.eos_token_id])


def answers(run, file, *flags):
    output = file.with_name("answers.jsonl")
    assert main(["generate", str(run), "--prompts", str(file), "--max-new-tokens=8", "-o", str(output), *flags]) == 0
    return [json.loads(line) for line in output.read_text().split("\n")[:-1]]


def test_lines_of_text_with_a_system_prompt(run, tmp_path):
    (file := tmp_path / "prompts.txt").write_text("\ufeff" + "\r\n\r\n".join(QUESTIONS))
    expected = [{"prompt": each, "generated": stock_answer(run, chat(each, system="Be brief"))} for each in QUESTIONS]
    assert answers(run, file, "--system", "Be brief") == expected and any(each["generated"] for each in expected)


def test_rows_lose_their_last_answer_and_keep_their_history_and_tools(run, tmp_path):
    messages = [*chat("Hi", "Hello", system="Count"), *chat("Six sevens?", "42")]
    rows = [{"messages": messages, "tools": TOOLS}, {"messages": chat("Why?")}]
    assert answers(run, tiny.write_jsonl(tmp_path / "test.jsonl", rows)) == [
        {"prompt": "Six sevens?", "generated": stock_answer(run, messages[:-1], TOOLS), "expected": "42"},
        {"prompt": "Why?", "generated": stock_answer(run, chat("Why?"))},
    ]


def test_a_table_of_prompts_and_answers(run, tmp_path):
    (file := tmp_path / "test.csv").write_text("Prompt;Completion\nWhy?;007\n")
    assert answers(run, file) == [{"prompt": "Why?", "generated": stock_answer(run, chat("Why?")), "expected": "007"}]


def test_it_replaces_no_file_but_its_own(run, tmp_path, capsys):
    file = tiny.write_jsonl(tmp_path / "test.jsonl", [{"prompt": "Hi"}])
    assert answers(run, file) == answers(run, file)
    assert main(["generate", str(run), "--prompts", str(file), "-o", str(file)]) == 2
    assert "generate did not write it" in capsys.readouterr().err
