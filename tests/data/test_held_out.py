"""What belongs together stays on one side of the split. All sample text here is model-written."""

import numpy as np
import pytest
import xxhash

from distrain import UserError
from distrain.data import prepare_eval, splits
from distrain.data.history import DataHistory

FLAT = {"path": "*.bin", "dtype": "uint16"}


def numbered(numbers):
    return [{"input_ids": [n, 5]} for n in numbers]


def questions(numbers, **fields):
    return [{"prompt": f"Question {n}?", "completion": f" Answer {n}.", **fields} for n in numbers]


def letters(bench, corpus):
    """The characters of each side."""
    sides = ([token for row in side for token in row] for side in bench.sides(corpus))
    return [set(corpus.tokenizer.decode(ids, skip_special_tokens=True)) for ids in sides]


def assert_apart(bench, corpus, trained, evaluated):
    train, held = bench.sides(corpus)
    assert (len(train), len(held)) == (trained, evaluated)
    assert not set(train) & set(held)
    return set(train), set(held)


def test_copies_stay_on_one_side_whatever_their_metadata(bench):
    rows = questions(range(100), id=1) + questions(range(100), id=2)
    assert_apart(bench, bench.corpus(bench.write("a.jsonl", rows), eval_rows=20), 180, 20)


def test_a_file_that_two_sources_read_stays_on_one_side(bench):
    bench.write("d/a.jsonl", numbered(range(10, 60)))
    bench.write("d/b.jsonl", numbered(range(60, 110)))
    train, held = bench.sides(bench.corpus(["d/*.jsonl", "d/b*.jsonl"], eval_rows=20))
    assert not set(train) & set(held)
    assert len(train) + len(held) == 150
    assert 18 <= len(held) <= 24


@pytest.mark.parametrize("weight", [None, 1])
def test_the_rows_of_data_eval_are_left_out_of_training(bench, caplog, weight):
    a, b = bench.write("a.jsonl", numbered(range(10, 60))), bench.write("b.jsonl", numbered(range(50, 70)))
    corpus = bench.corpus([{"path": name, "weight": weight} for name in (a, b)], eval=b)
    train, _ = assert_apart(bench, corpus, 40, 20)
    assert set(bench.taken(corpus, 0, 40)) == train
    assert "a.jsonl: 10 row(s) are left out of training, as data.eval has them" in caplog.text
    assert "WARNING" not in caplog.text


def test_evaluating_on_all_of_the_training_rows_is_meant(bench):
    name = bench.write("a.jsonl", numbered(range(10, 20)))
    train, held = bench.sides(bench.corpus(name, eval=name))
    assert train == held
    assert len(train) == 10


def test_the_documents_of_data_eval_are_left_out_of_running_text(bench):
    documents = [{"text": letter * 30} for letter in "BCDEFG"]
    corpus = bench.corpus(bench.write("a.jsonl", documents), eval=bench.write("b.jsonl", documents[1:3]), max_length=16)
    assert letters(bench, corpus) == [set("BEFG"), set("CD")]


def test_a_corpus_loses_only_the_start_that_data_eval_has(bench):
    train, start = bench.write("a.txt", "B" * 5000 + "C" * 5000), bench.write("b.txt", "B" * 5000)
    assert letters(bench, bench.corpus(train, eval=start)) == [{"C"}, {"B"}]


@pytest.mark.parametrize("form", ["text", "chats", "whole texts"])
def test_the_pairs_of_a_prompt_stay_on_one_side(bench, form):
    def pair(n, wrong):
        prompt = f"What is number {n}?"
        if form == "whole texts":
            return {"chosen": f"{prompt} It is good", "rejected": prompt + wrong}
        asked = [{"role": "user", "content": prompt}] if form == "chats" else prompt
        return {"prompt": asked, "chosen": " It is good", "rejected": wrong}

    name = bench.write(
        "a.jsonl", [pair(n, wrong) for wrong in (" It is bad", " It was", " No", " Bad") for n in range(50)]
    )
    corpus = bench.corpus(name, eval_rows=20, objective="dpo", chat_template="chatml" if form == "chats" else None)
    train, held = ({corpus.tokenizer.decode(row).partition("?")[0] for row in side} for side in bench.sides(corpus))
    assert (len(train), len(held), len(train | held)) == (45, 5, 50)


def test_the_rows_of_a_chat_stay_on_one_side(bench):
    # Earlier answers are rewritten, so each answer needs a row of its own.
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{{ m.content if loop.last or m.role == 'user' else m.content.lower() }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    turns = [[("user", f"Chat {n}?"), ("assistant", "One"), ("user", "More"), ("assistant", "Two")] for n in range(30)]
    chats = [{"messages": [{"role": role, "content": text} for role, text in chat]} for chat in turns]
    corpus = bench.corpus(bench.write("a.jsonl", chats), eval_rows=10, chat_template=bench.write("t.jinja", template))
    train, held = ([corpus.tokenizer.decode(row).partition("?")[0] for row in side] for side in bench.sides(corpus))
    assert (len(train), len(held), len(set(held))) == (50, 10, 5)
    assert not set(train) & set(held)


@pytest.mark.parametrize("flat", [False, True])
def test_whole_documents_are_held_out(bench, flat):
    marks = "BCDEFGHIJKLMNOPQRSTU"
    ids = [token for mark in marks for token in [*bench.stock().encode(mark * 60), 2]]
    np.array(ids, np.uint16).tofile("a.bin")
    train = FLAT if flat else bench.write("a.jsonl", [{"text": mark * 60} for mark in marks])
    corpus = bench.corpus(train, eval_rows=5, max_length=20)
    trained, evaluated = letters(bench, corpus)
    assert (len(trained), len(evaluated), len(trained | evaluated)) == (18, 2, 20)
    assert {len(row) for row in bench.sides(corpus)[0][:-1]} == {20}


def test_a_corpus_in_one_file_gives_one_block_that_stays_as_it_grows(bench):
    text = " ".join(map(str, range(3000)))
    first = bench.corpus(bench.write("a.txt", text), eval_rows=5, max_length=64)
    train, held = bench.sides(first)
    assert len(held) == 5
    assert first.tokenizer.decode([token for row in held + train for token in row]) == text + "</s>"
    grown = bench.after(first, bench.write("a.txt", text + " and more"), eval_fraction=0.03, max_length=64, seed=1)
    assert bench.sides(grown)[1] == held


def test_a_later_run_keeps_the_held_out_rows_under_another_seed_template_and_file_format(bench):
    rows = [{"instruction": f"Question {n}?", "output": "Yes."} for n in range(110)]
    first = bench.corpus(bench.write("a.jsonl", rows[:100]), eval_rows=20)
    table = "instruction,output\n" + "".join(f"{row['instruction']},Yes.\n" for row in reversed(rows))
    keys = {"eval_rows": 20, "seed": 7, "prompt_format": "Q: {instruction}\n"}
    later = bench.after(first, bench.write("a.csv", table), **keys)
    before, after = (
        {corpus.tokenizer.decode(row).partition("Question")[2].partition("?")[0] for row in bench.sides(corpus)[1]}
        for corpus in (first, later)
    )
    assert before == after
    assert len(after) == 20


def test_a_later_run_inherits_the_held_out_rows_until_it_frees_them(bench):
    name = bench.write("a.jsonl", numbered(range(10, 110)))
    first = bench.corpus(name, eval_rows=20)
    on_other_data = bench.after(first, bench.write("b.jsonl", numbered(range(200, 230))))
    assert_apart(bench, on_other_data, 30, 0)
    assert bench.sides(bench.after(on_other_data, name)) == bench.sides(first)
    assert assert_apart(bench, bench.after(first, name, eval_rows=5), 80, 5)[1] < set(bench.sides(first)[1])
    assert_apart(bench, bench.after(first, name, eval="b.jsonl"), 80, 30)
    assert_apart(bench, bench.after(first, name, eval_rows=0), 100, 0)
    limits = bench.limits(notes={"data": first.notes})
    assert bench.sides(prepare_eval(bench.recipe(name), limits))[1] == bench.sides(first)[1]


def test_a_later_run_on_new_rows_meets_its_own_target(bench):
    old = bench.write("a.jsonl", numbered(range(10, 210)))
    new = bench.write("b.jsonl", numbered(range(300, 350)))
    first = bench.corpus(old)
    assert_apart(bench, bench.after(first, new, eval_rows=20), 30, 20)
    _, held = assert_apart(bench, bench.after(first, [old, new], eval_rows=20), 230, 20)
    assert min(held) >= (300, 5)


def test_a_new_source_with_a_name_gets_rows_of_its_own(bench):
    old, new = ({"path": bench.write(f"{n}.jsonl", numbered(range(n, n + 100))), "name": f"s{n}"} for n in (10, 200))
    later = bench.after(bench.corpus(old, eval_rows=10), [old, new], eval_rows=10)
    assert [(rows.name, len(rows)) for rows in later.eval] == [("s10", 10), ("s200", 5)]


def test_no_unseen_rows_are_a_refusal_and_few_a_warning(bench, caplog):
    name = bench.write("a.jsonl", numbered(range(10, 110)))
    with pytest.raises(UserError, match=r"nothing unseen.*this model's training data.*data\.hold_out=position"):
        bench.after(bench.corpus(name), name, eval_rows=10)
    assert len(bench.after(bench.corpus(name), name, eval_rows=10, hold_out="position").eval[0]) == 10
    with pytest.raises(UserError, match=r"nothing unseen.*are copies"):
        bench.corpus(bench.write("b.jsonl", numbered([10] * 20)), eval_rows=4)
    assert_apart(bench, bench.after(bench.corpus(name, eval_rows=4), name, eval_rows=20), 96, 4)
    assert "Only 4 of the 20 rows" in caplog.text


def test_rows_held_out_by_position_are_those_of_the_released_rule_and_are_inherited(bench):
    old = bench.write("a.jsonl", numbered(range(10, 30)))
    first = bench.corpus(old, eval_rows=4, hold_out="position", max_length=64)
    assert [row[0] for row in bench.sides(first)[1]] == [16, 17, 27, 29]  # as the first releases chose them
    assert [row[0] for row in bench.taken(first, 12, 8)] == [24, 21, 13, 19, 13, 26, 23, 21]
    branch = bench.after(first, [old, bench.write("b.jsonl", numbered(range(25, 45)))], eval_rows=8, branch_at=6)
    train, held = bench.sides(branch)
    assert held[:4] == bench.sides(first)[1]
    assert {(27, 5), (29, 5)} < set(held[4:])  # the new source's copies of them
    assert not set(held) & set(train)


def test_a_source_known_only_by_its_path_keeps_its_rows_and_a_changed_one_counts_as_trained(bench):
    name = bench.write("a.jsonl", numbered(range(10, 30)))
    first = bench.corpus(name, eval_rows=4, hold_out="position", max_length=64)
    [settings] = first.notes["by_position"]

    def later(**changes):
        notes = {"data": {"by_position": [settings | {"paths": [xxhash.xxh3_64_hexdigest(name.encode())]} | changes]}}
        return bench.corpus(name, eval_rows=4, limits={"notes": notes})

    assert bench.sides(later(sources=[None])) == bench.sides(first)
    assert later(sources=[None]).notes["by_position"] == [settings]
    bench.write(name, numbered(range(10, 40)))
    with pytest.raises(UserError, match="nothing unseen"):
        later()


def test_a_migrated_run_that_has_lost_a_row_is_told_and_passes_on_no_held_out_rows(bench, caplog):
    name = bench.write("a.jsonl", [{"prompt": f"Q{at}", "completion": "A" if at else ""} for at in range(20)])
    keys = {"eval_rows": 4, "hold_out": "position"}
    [settings] = bench.corpus(name, **keys).notes["by_position"]
    assert "may have been trained on" not in caplog.text
    limits = {"notes": {"data": {"by_position": [settings | {"paths": [xxhash.xxh3_64_hexdigest(name.encode())]}]}}}
    resumed = bench.after(bench.corpus(name, limits=limits, **keys), name, **keys)
    assert (len(resumed.eval[0]), caplog.text.count("may have been trained on")) == (4, 2)
    with pytest.raises(UserError, match="nothing unseen"):
        bench.corpus(name, eval_rows=4, limits=limits)
    with pytest.raises(UserError, match="nothing unseen"):
        bench.after(resumed, name, eval_rows=4)


def test_rows_of_data_eval_that_an_earlier_run_trained_on_are_counted(bench, caplog):
    first = bench.corpus(bench.write("a.jsonl", numbered(range(10, 110))))
    train = bench.write("b.jsonl", numbered(range(200, 230)))
    bench.after(first, train, eval=bench.write("c.jsonl", numbered(range(110, 150))))
    assert "WARNING" not in caplog.text
    bench.after(first, train, eval=bench.write("c.jsonl", numbered(range(100, 150))))
    assert "about 10 of its rows have been in this model's training data" in caplog.text


def test_a_large_corpus_is_split_once_and_in_the_same_way(bench, monkeypatch):
    name = bench.write("a.jsonl", numbered(range(10, 110)))
    direct = bench.corpus(name, eval_rows=10)
    monkeypatch.setattr(splits, "_MOST_MEMBERS_UNCACHED", 50)
    for _ in range(2):
        cached = bench.corpus(name, eval_rows=10)
        assert (bench.sides(cached), cached.notes) == (bench.sides(direct), direct.notes)
    assert len(list((bench.folder / "cache" / "splits").iterdir())) == 1


@pytest.mark.parametrize("count", [1000, 3_000_000])
def test_the_record_of_trained_groups_misses_none_and_stays_small(count):
    rng = np.random.default_rng(0)
    keys, others = (rng.integers(0, 2**64, size, np.uint64) for size in (count, 10_000))
    notes = DataHistory().after_training_on("examples", np.array_split(keys, 30), count).as_json()
    history = DataHistory.from_json(notes)
    assert history.may_be_trained("examples", keys).all()
    assert history.may_be_trained("examples", others).mean() < (0.03 if count == 1000 else 0.6)
    assert not history.may_be_trained("text", keys[:100]).any()
    assert len(str(notes)) < min(3 * count, 750_000)
