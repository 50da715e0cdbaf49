"""Whether the lowest or the highest value of a metric is the best, as far as its name says."""

import re
from typing import Literal

Mode = Literal["min", "max"]
LAYER_METRICS = ("grad_norm", "weight_norm", "update_norm")  # `log.layers` logs each as METRIC/LAYER

_LAST_WORDS: dict[Mode, str] = {
    "min": r"loss|perplexity|ppl|cross_entropy|nll|kl|bpb|bits_per_byte|error(_rate)?|wer|cer|mae|r?mse",
    "max": r"accuracy|acc(_norm)?|exact_match|(f1|bleu|chrf|rouge_?[\dl])(_score)?|auc|auroc|precision|recall|reward"
    r"|pass(@|_at_)\d+|(pass|win|success)_rate",
}
_NEGATIONS = {"neg", "negative", "minus", "inv", "inverse", "no", "non", "not"}


def is_of_a_layer(metric: str) -> bool:
    return "/" in metric and metric.partition("/")[0] in LAYER_METRICS


def mode_by_name(metric: str) -> Mode | None:
    """None unless the name ends in a well-known metric: `test_accuracy` does, and `accuracy_drop` does not."""
    if metric.startswith("eval/"):  # a task's name says nothing of its metrics
        metric = metric.split("/", 2)[-1]
    name = re.sub(r"[-. ]", "_", metric.lower())
    if _NEGATIONS & set(re.split("[_/]", name)):
        return None
    modes = {mode for mode, words in _LAST_WORDS.items() if re.search(rf"(^|[_/])({words})($|/)", name)}
    return modes.pop() if len(modes) == 1 else None
