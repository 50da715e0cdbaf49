"""Random sources, later runs and branches: nothing is both trained and evaluated, and nothing repeats too early."""

import json
import random
from collections import Counter

import pytest

from distrain import UserError

WIDTH = 8
FIRST_ID = 10  # past the special tokens


@pytest.fixture(autouse=True)
def model_without_a_tokenizer(bench):
    """Loading one would take most of the time."""
    bench.write("model/config.json", '{"eos_token_id": 2}')


class Sources:
    """Files that are added, removed and regrouped at random. Each example, and each token of text, has its own id."""

    def __init__(self, bench, rng, is_text):
        self.bench, self.rng, self.is_text = bench, rng, is_text
        self.files, self.next_id = {}, FIRST_ID

    def add(self):
        name, size = f"{self.rng.randrange(10**6)}", self.rng.randint(12, 40)
        if self.is_text:  # as flat files of whole windows, so that no token is the odd last one
            size *= WIDTH
        ids = list(range(self.next_id, self.next_id + size))
        self.next_id += size
        if self.is_text:
            name = self.bench.write(f"{name}.bin", b"".join(token.to_bytes(2, "little") for token in ids))
        else:
            name = self.bench.write(f"{name}.jsonl", [{"input_ids": [token, 5]} for token in ids])
        self.files[name] = set(ids)

    def drawn(self, folder):
        """A recipe's sources, and the ids of each."""
        names = self.rng.sample(sorted(self.files), self.rng.randint(max(1, len(self.files) - 1), len(self.files)))
        groups = [group for group in (names[at::3] for at in range(3)) if group] if self.rng.random() < 0.7 else [names]
        weighted, sources = self.rng.random() < 0.5, []
        for at, group in enumerate(groups):
            for name in group:
                self.bench.write(f"{folder}/{at}/{name}", (self.bench.folder / name).read_bytes())
            weight = self.rng.randint(1, 4) if weighted else None
            sources.append({"path": f"{folder}/{at}", "weight": weight, "dtype": "uint16" if self.is_text else None})
        return sources, [set().union(*(self.files[name] for name in group)) for group in groups]


def own_ids(rows):
    return [token for row in rows for token in row if token >= FIRST_ID]


@pytest.mark.parametrize("is_text", [False, True], ids=["examples", "text"])
@pytest.mark.parametrize("seed", range(10))
def test_a_line_of_runs_keeps_its_sides_and_reads_unseen_rows_first(bench, seed, is_text):
    rng = random.Random(seed)
    files, corpus, cursor = Sources(bench, rng, is_text), None, 0
    trained, evaluated, seen = set(), set(), set()
    for run in range(5):
        for _ in range(rng.randint(0, 2) if run else 2):
            files.add()
        train, ids_of_sources = files.drawn(f"run{run}")
        keys = {"seed": rng.randrange(2), "shuffle": rng.random() < 0.8, "eval_rows": rng.choice([None, 3, 6])}
        keys |= {"max_length": WIDTH, "kind": "model"}
        is_branch = corpus is not None and rng.random() < 0.75
        start = rng.choice([0, cursor]) if is_branch else 0
        try:
            if corpus is None:
                new = bench.corpus(train, **keys)
            else:
                new = bench.after(corpus, train, branch_at=cursor if is_branch else None, cursor=start, **keys)
        except UserError as error:
            assert "nothing unseen to hold out" in str(error)
            assert set().union(*ids_of_sources) <= trained
            continue
        corpus, count, seen = new, rng.randint(1, 50), seen if is_branch else set()
        for_training, for_evaluation = (set(own_ids(side)) for side in bench.sides(corpus))
        trained, evaluated = trained | for_training, evaluated | for_evaluation
        assert not trained & evaluated
        rows = bench.taken(corpus, start, count)
        for token in own_ids(rows):
            source = next(ids for ids in ids_of_sources if token in ids)
            assert token in for_training
            assert token not in seen or source & for_training <= seen
            seen.add(token)
        cursor = start + count
        assert_resumes(bench, corpus, train, keys, start, rows)


def assert_resumes(bench, corpus, train, keys, start, rows):
    half = len(rows) // 2
    saved = json.loads(json.dumps(corpus.train.positions(start + half)))
    resumed = bench.after(corpus, train, positions=saved, limits={"is_same_run": True}, **keys)
    assert bench.taken(resumed, start + half, len(rows) - half) == rows[half:]
    assert bench.sides(resumed) == bench.sides(corpus)
    assert resumed.notes["held"] == corpus.notes["held"]
    assert resumed.notes["trained"] == corpus.notes["trained"]


@pytest.mark.parametrize("seed", range(5))
def test_copies_and_growing_files_keep_their_sides(bench, seed):
    rng = random.Random(seed)
    numbers, corpus, trained, evaluated = [], None, set(), set()
    for run in range(4):
        numbers += [rng.randrange(FIRST_ID, 100 * (run + 1)) for _ in range(60)]
        rng.shuffle(numbers)
        parts = [numbers[:40], numbers[30:]]
        train = [bench.write(f"{at}.jsonl", [{"input_ids": [n, 5]} for n in part]) for at, part in enumerate(parts)]
        keys = {"seed": run, "kind": "model", **rng.choice([{"eval_rows": 12}, {"eval_fraction": 0.15}])}
        corpus = bench.after(corpus, train, **keys) if corpus else bench.corpus(train, **keys)
        for_training, for_evaluation = map(Counter, bench.sides(corpus))
        trained, evaluated = trained | set(for_training), evaluated | set(for_evaluation)
        assert not trained & evaluated
        assert for_evaluation.total() >= 9
