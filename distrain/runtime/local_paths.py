"""Refuses a URL where distrain writes. It would become a local folder such as `s3:`, which goes with the node."""

import os
import re

from distrain.errors import UserError

# A `Path` has already made one slash of the two. fsspec chains schemes with `::`.
_URL = re.compile(r"((?:\w+::)*[A-Za-z][\w+.-]+:)//?(.*)", re.DOTALL)


def local_path(text: str) -> str:
    """The validator of a recipe key."""
    if url := _URL.fullmatch(text):
        raise ValueError(
            f"{url[1]}//{url[2]} is a URL, and distrain writes only to local paths. Name one on a disk or a mounted "
            "bucket, and upload from there"
        )
    return text


def refuse_url(path: str | os.PathLike[str]) -> None:
    """For a command's argument."""
    try:
        local_path(os.fspath(path))
    except ValueError as error:
        raise UserError(f"{error}.") from None
