"""The hash of a user's function follows its code, and nothing else in its file."""

import functools

import pytest

from distrain.recipe.code_digest import bound_values_digest, code_digest

CODE = '''
import torch
from neighbour import shifted

SCALE = 1
STEPS = 4
WEIGHTS = torch.ones(9)
WEIGHTS[5] = 3

def helper(x):
    return SCALE * shifted(x) * WEIGHTS

def loss(tokens):
    """Words."""
    return helper(tokens.logprobs)  # a comment

recipe = {"objective": {"name": loss}, "train": {"steps": STEPS}}
'''
NEIGHBOUR = "def shifted(x):\n    return x + 1\n\ndef unused():\n    return 5\n"


@pytest.mark.parametrize(
    ("old", "new", "counts"),
    [
        ("helper(tokens", "-helper(tokens", True),
        ("SCALE * shifted", "SCALE + shifted", True),
        ("SCALE = 1", "SCALE = 2", True),
        ("[5] = 3", "[5] = 4", True),
        ("def loss", "@torch.compile\ndef loss", True),
        ("x + 1", "x + 2", True),
        ("return 5", "return 6", False),
        ("STEPS = 4", "STEPS = 8", False),
        ('"train":', '"log": {"every": 1}, "train":', False),
        ("Words.", "Other words.", False),
        ("  # a comment", "\n", False),
    ],
)
def test_an_edit_counts_if_the_function_uses_what_it_changes(tmp_path, old, new, counts):
    digests = []
    for folder, edit in ((tmp_path / "before", (old, old)), (tmp_path / "after", (old, new))):
        folder.mkdir()
        (folder / "recipe.py").write_text(CODE.replace(*edit))
        (folder / "neighbour.py").write_text(NEIGHBOUR.replace(*edit))
        digests.append(code_digest(f"{folder}/recipe.py:loss"))
    assert None not in digests
    assert (digests[0] != digests[1]) == counts


@pytest.mark.parametrize("code", ["dpo", "gone.py:loss", "pydantic:BaseModel", pytest.approx])
def test_what_is_not_the_users_has_none(code):
    assert code_digest(code) is None


def scaled(tokens, by):
    return by * tokens


class Scaled:
    def __call__(self, tokens):
        return tokens


def counting(by):
    calls, seen = 0, []

    def loss(tokens):
        nonlocal calls
        calls += 1
        seen.append(tokens)
        return by * tokens

    return loss


@pytest.mark.parametrize(
    "bind", [counting, lambda by: functools.partial(scaled, by=by), lambda by: lambda tokens, by=by: by * tokens]
)
def test_a_bound_value_counts_and_state_does_not(bind):
    used = bind(1.0)
    used(3)
    assert bound_values_digest(used) == bound_values_digest(bind(1.0)) != bound_values_digest(bind(2.0))


def test_a_partial_or_an_object_has_the_hash_of_its_code():
    assert code_digest(functools.partial(scaled, by=2)) == code_digest(scaled) is not None
    assert code_digest(Scaled()) == code_digest(Scaled) is not None
