"""The hash of a user's function follows its code, and nothing else in its file."""

import pytest

from distrain.recipe.code_digest import code_digest

CODE = '''
import torch
from neighbour import shifted

SCALE = 1
STEPS = 4

def helper(x):
    return SCALE * shifted(x)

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
