"""Runs with rollouts on tiny models, rewards that record what they score, and GRPO in plain PyTorch."""

import json
import statistics
import time
from collections import defaultdict
from pathlib import Path

import torch
from transformers import AutoTokenizer

from tests.support import tiny
from tests.support.runs import Trial

STOPS = [2, *range(200, 240)]  # so many that a random model's samples differ in length
NEW_TOKENS = 7
# One group ties at every step, and in another the rewards leave some samples unscored.
PROMPTS = [("a", "plain"), ("a much longer prompt", "ties"), ("the third", "some unscored"), ("last one", "plain")]


def save_model(folder, kind="llama", **changes):
    return tiny.save_text_model(folder, kind, eos_token_id=STOPS, **changes)


def low_ids(prompts, completion_ids, kind, folder, trainer_state, **_):
    """Also records each sample in the row's `folder`. While that has a file `hang`, step 3 never ends."""
    step = trainer_state.global_step + 1
    while step == 3 and Path(folder[0], "hang").exists():
        Path(folder[0], "hanging").touch()
        time.sleep(0.05)
    for prompt in set(prompts):
        group = [ids for own, ids in zip(prompts, completion_ids, strict=True) if own == prompt]
        with Path(folder[0], "scored.jsonl").open("a") as file:
            file.write(json.dumps({"step": step, "prompt": prompt, "group": group}) + "\n")
    return list(map(_low_ids, completion_ids, kind))


def _low_ids(ids, kind):
    if kind == "some unscored" and ids[0] % 3 == 0:
        return None
    return 0.1 if kind == "ties" else sum(each < 120 for each in ids) / len(ids)


async def length(completion_ids, kind, **_):
    return list(map(_length, completion_ids, kind))


def _length(ids, kind):
    return len(ids) if kind == "plain" else None


REWARDS, WEIGHTS = [f"{__name__}:low_ids", f"{__name__}:length"], [1, -0.05]


class RolloutTrial(Trial):
    """A GRPO run of three steps, each on all of `PROMPTS`."""

    def __init__(self, folder, model, prompts=PROMPTS, **keys):
        rows = [{"prompt": prompt, "kind": kind, "folder": str(folder)} for prompt, kind in prompts]
        objective = {"objective__name": "grpo", "objective__rewards": REWARDS, "objective__reward_weights": WEIGHTS}
        rollout = {"rollout__samples": 4, "rollout__max_new_tokens": NEW_TOKENS}
        defaults = {"data__eval": None, "log__every": 1} | rollout | ({} if "objective__name" in keys else objective)
        super().__init__(folder, model, rows, **defaults | keys)

    def scored(self):
        return [json.loads(line) for line in (self.folder / "scored.jsonl").read_text().splitlines()]

    def samples(self):
        """By step and prompt. A step that was sampled again must have given the same."""
        found = defaultdict(dict)
        for line in self.scored():
            assert found[line["step"]].setdefault(line["prompt"], line["group"]) == line["group"]
        return found

    def rollouts(self):
        return [json.loads(line) for line in (self.out / "rollouts.jsonl").read_text().splitlines()]

    def evaluations(self):
        return [line for line in self.lines() if "eval_tokens" in line]

    def oracle_rows(self, step, *, scaled=True):
        """The step's samples, each with its reward and advantage."""
        tokenizer, rows = AutoTokenizer.from_pretrained(self.model), []
        for row in self.rows:
            prompt, group = tokenizer.encode(row["prompt"]), self.samples()[step][row["prompt"]]
            rewards = [reward_of(ids, row["kind"]) for ids in group]
            scored = [reward for reward in rewards if reward is not None]
            is_tied = len(set(scored)) < 2
            for ids, reward in zip(group, rewards, strict=True):
                advantage = 0 if is_tied or reward is None else reward - statistics.mean(scored)
                advantage /= statistics.stdev(scored) + 1e-4 if scaled and not is_tied else 1
                facts = {"ids": ids, "reward": reward, "advantage": advantage, "is_tied": is_tied}
                rows.append({"input_ids": prompt + ids, "prompt_ids": prompt} | facts)
        return rows


def reward_of(ids, kind):
    parts = zip((_low_ids(ids, kind), _length(ids, kind)), WEIGHTS, strict=True)
    scored = [value * weight for value, weight in parts if value is not None]
    return sum(scored) if scored else None


def log_softmax_of(model, row, temperature):
    """At each sampled position."""
    logits = model(input_ids=torch.tensor([row["input_ids"]]), use_cache=False).logits[0]
    return (logits[-len(row["ids"]) - 1 : -1] / temperature).log_softmax(1)


def log_probs_of(model, row, temperature):
    return log_softmax_of(model, row, temperature)[range(len(row["ids"])), row["ids"]]


def grpo_batches(trial, average="tokens", scaled=True, beta=0, temperature=1, reference=None):
    """The rows that each step runs, and their `row_loss`, for `oracle.train`."""
    batches = []
    for step in sorted(trial.samples()):
        rows = trial.oracle_rows(step, scaled=scaled)
        for row in rows:
            divisors = {"samples": len(rows) * len(row["ids"]), "constant": len(rows) * NEW_TOKENS}
            row["divisor"] = divisors.get(average, sum(len(each["ids"]) for each in rows))
            row["reference"] = log_probs_of(reference, row, temperature).detach() if beta else None
        batches.append([row for row in rows if beta or not row["is_tied"]])

    def row_loss(model, row, _):
        log_probs = log_probs_of(model, row, temperature)
        losses = -row["advantage"] * log_probs
        if beta:
            difference = row["reference"] - log_probs
            losses = losses + beta * (difference.exp() - difference - 1) * (log_probs - log_probs.detach()).exp()
        return losses.sum() / row["divisor"]

    return batches, row_loss
