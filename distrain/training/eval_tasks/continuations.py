"""Scores continuations in packed micro-batches, on any engine."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from distrain.data.micro_batch import MicroBatch
from distrain.data.row import IGNORE_INDEX, Row
from distrain.models.language_model import Predictions
from distrain.training.eval_tasks.requests import Continuation
from distrain.training.train_module import TrainModule, place_of

_TOKENS_AT_A_TIME = 256  # whose logits are held


def score_continuations(module: TrainModule, continuations: Sequence[Continuation]) -> list[tuple[float, bool]]:
    """A collective. For each, its summed log-probability, and whether each of its tokens is the likeliest.

    The last token is only a target. So a row may have all of the model's positions, and choices of one token share one.
    """
    by_input = defaultdict(list)
    for number, (ids, _) in enumerate(continuations):
        by_input[ids[:-1].tobytes()].append(number)
    numbers_by_row = list(by_input.values())
    inputs = [continuations[numbers[0]][0][:-1] for numbers in numbers_by_row]
    sums = np.zeros((len(continuations), 2))  # of the log-probabilities, and of the tokens that are not the likeliest

    def add_scores(batch: MicroBatch) -> None:
        owner_N, predictor_N, target_N = _targets(batch, numbers_by_row, continuations)
        asked = replace(batch, predictor_N=batch.to_device(predictor_N), target_N=batch.to_device(target_N))
        np.add.at(sums, owner_N, _scores(module.objective.language_model.predict(asked)).cpu().numpy())

    module.run_on([Row(ids, np.full_like(ids, IGNORE_INDEX)) for ids in inputs], add_scores)
    return [(logprob, not misses) for logprob, misses in functools.reduce(np.add, module.world.gather(sums)).tolist()]


def _targets(
    batch: MicroBatch, numbers_by_row: list[list[int]], continuations: Sequence[Continuation]
) -> Sequence[np.ndarray]:
    """For each target that this rank's tokens predict: its continuation's number, that token's index, and its id."""
    row_T, position_T = (each.flatten().cpu().numpy() for each in (batch.row_BL, batch.position_ids_BL))
    found = [np.empty((3, 0), np.int64)]
    for index, row in enumerate(batch.host_rows if batch.weight else ()):
        of_row = np.flatnonzero(row_T == index)
        for number in numbers_by_row[place_of(row)]:
            ids, length = continuations[number]
            tokens = of_row[position_T[of_row] >= len(row) - length]
            found.append(np.stack([np.full_like(tokens, number), tokens, ids[position_T[tokens] + 1]]))
    return list(np.concatenate(found, axis=1))


def _scores(predictions: Predictions) -> torch.Tensor:
    """`_N2`: each target's log-probability, and 1 where another token is likelier."""
    parts = [torch.empty(0, 2, device=predictions.target_N.device)]
    for first in range(0, len(predictions.target_N), _TOKENS_AT_A_TIME):
        chunk = slice(first, first + _TOKENS_AT_A_TIME)
        logits_CV, target_C = predictions.logits_of(chunk), predictions.target_N[chunk]
        logprob_C = logits_CV.gather(1, target_C[:, None])[:, 0] - logits_CV.logsumexp(1)
        parts.append(torch.stack([logprob_C, (logits_CV.argmax(1) != target_C).float()], dim=1))
    return torch.cat(parts)
