"""From a recipe's sources to rows of token ids, in an order that is a pure function of the seed.

read/              sources -> files -> records
encode/            records -> examples -> token ids
tokenize, store    fill the cache, together with the other ranks
examples, windows  cached tokens -> a source's rows (source_rows)
groups, history    what stays on one side of a split, and what earlier runs held out and trained on
held_out, choosing the groups that this run holds out; by_position is the other rule
splits, selections each source's rows for training and for evaluation
positions, order   where a run is in each source; shuffle and mixture (train_rows)
fingerprints       what a resume compares
report             what a start says about each source
source_setup       a recipe's sources, tokenizer and cache
corpus             puts these together
prompt_rows        the same rows as prompts to generate from
"""

from distrain.data.corpus import Corpus, prepare_corpus, prepare_eval, tokenize_shard
from distrain.data.fingerprints import changed_content, changed_files
from distrain.data.limits import ModelLimits
from distrain.data.positions import positions_of_a_branch
from distrain.data.read.in_memory import store_datasets
from distrain.data.selections import EvalSet
from distrain.data.train_rows import TrainRows

__all__ = [
    "Corpus",
    "EvalSet",
    "ModelLimits",
    "TrainRows",
    "changed_content",
    "changed_files",
    "positions_of_a_branch",
    "prepare_corpus",
    "prepare_eval",
    "store_datasets",
    "tokenize_shard",
]
