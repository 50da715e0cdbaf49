"""Checks that a second model, a teacher or a reference, reads token ids and images as the run's own model does."""

from collections.abc import Collection
from typing import Any

from distrain.data import Corpus
from distrain.data.encode.tokenizer import load_tokenizer
from distrain.data.images.loading import processor_files
from distrain.errors import UserError
from distrain.models.spec import ModelSpec
from distrain.recipe import Recipe

_OF_PIXELS = ("image_mean", "image_std", "do_normalize", "rescale_factor", "do_rescale", "patch_size", "merge_size")


def require_same_tokens(other: ModelSpec, own: ModelSpec, corpus: Corpus, may_lack: Collection[str], key: str) -> None:
    """`key` is the recipe's for `other`. Where one has no tokenizer, only the size of the vocabulary can tell."""
    limits, ours, name = other.limits(), corpus.tokenizer, f"{key}: {other.recipe.path}"
    theirs = load_tokenizer(Recipe.model_construct(model=other.recipe, data=None), limits)  # type: ignore[arg-type]
    if ours is not None and theirs is not None:
        differing = _differing_tokens(ours.get_vocab(), theirs.get_vocab(), may_lack, corpus.largest_id)
        difference = differing and f"{len(differing):,} tokens differ, such as {min(differing)!r}"
    else:
        sizes = other.architecture.vocabulary, own.architecture.vocabulary
        difference = sizes[0] != sizes[1] and "its vocabulary has {:,} tokens, not {:,}".format(*sizes)  # type: ignore[assignment]
    if difference:
        raise UserError(f"{name} has another tokenizer than the run: {difference}. Choose a model with the same one.")
    if (
        limits.max_positions
        and corpus.train.longest + corpus.new_tokens > limits.max_positions
        and corpus.max_length > limits.max_positions
    ):
        keys = "data.max_length and rollout.max_new_tokens to add up" if corpus.new_tokens else "data.max_length"
        raise UserError(f"{name} has {limits.max_positions:,} positions. Set {keys} to that or less.")


def require_same_processor(other: ModelSpec, own: ModelSpec, key: str) -> None:
    """It gets the images as the run's processor makes them. Shapes that do not suit it fail its check at the start."""
    ours, theirs = _pixel_settings(own), _pixel_settings(other)
    if differing := [name for name in _OF_PIXELS if name in ours and theirs.get(name, ours[name]) != ours[name]]:
        raise UserError(
            f"{key}: {other.recipe.path} has another image processor than the run: its {differing[0]} differs. "
            "Choose a model with the same one."
        )


def _pixel_settings(spec: ModelSpec) -> dict[str, Any]:
    folder = spec.limits().processor_source
    whole, of_images = processor_files(folder) if folder else ({}, {})
    return whole.get("image_processor") or of_images


def _differing_tokens(
    ours: dict[str, int], theirs: dict[str, int], may_lack: Collection[str], largest_in_rows: int
) -> list[str]:
    """The other model may lack tokens that come after all of its own, if no row holds one of them."""
    last = max(theirs.values())
    lacking = {token for token, id_ in ours.items() if token not in theirs and id_ > last}
    held = [token for token in lacking if token not in may_lack and ours[token] <= largest_in_rows]
    others = [token for token in ours | theirs if token not in lacking and ours.get(token) != theirs.get(token)]
    return others or [token for token in held if ours[token] == largest_in_rows] or held
