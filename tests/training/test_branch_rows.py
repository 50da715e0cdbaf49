"""The rows that real runs take. Row n holds only the id n, so the embedding rows that move show which were trained."""

import json

import pytest
from safetensors.torch import load_file

from distrain.cli import main
from tests.support import tiny
from tests.support.runs import Trial, as_overrides

LAST = 5  # every row's target, which is never an input with a target of its own


def trained_ids(trial, start):
    before, after = (
        load_file(f"{at}/model.safetensors")["model.embed_tokens.weight"] for at in (start, trial.out / "final")
    )
    return set((before != after).any(1).nonzero().flatten().tolist()) - {LAST}


@pytest.mark.slow
def test_an_anneal_takes_unseen_rows_across_a_resume_and_keeps_the_held_out_ones(tmp_path, model_of, capsys):
    def sources(*weights):
        rows = [[{"input_ids": [n, LAST]} for n in range(first, first + 40)] for first in (10, 50)]
        return [{"path": tiny.write_jsonl(tmp_path / f"{at}.jsonl", rows[at]), "weight": weights[at]} for at in (0, 1)]

    def held_out(trial):
        capsys.readouterr()
        assert main(["data", str(trial.file), "--json", "--eval", *as_overrides(trial.keys)]) == 0
        return {json.loads(line)["input_ids"][0] for line in capsys.readouterr().out.splitlines()}

    model = model_of("llama", vocab_size=96, tie_word_embeddings=False)
    keys = {"data__eval_rows": 8, "data__shuffle": True, "train__global_batch_size": 8, "optim__weight_decay": 0}
    keys |= {"optim__name": "sgd"}
    first = Trial(tmp_path / "first", model, data__train=sources(1, 1), **keys).train()
    keys |= {"checkpoint__resume_from": first.out, "checkpoint__restart_schedule": True, "seed": 1}
    anneal = Trial(tmp_path / "anneal", model, data__train=sources(3, 1), **keys)
    anneal.train(train__stop_at_step=1).train()
    before, after, held = trained_ids(first, model), trained_ids(anneal, first.out / "final"), held_out(first)
    assert (len(before), len(after), len(held), len(before | after | held)) == (24, 24, 8, 56)
    assert sum(n < 50 for n in after) == 18
    assert held_out(anneal) == held
