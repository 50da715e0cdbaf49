"""The git commit and remote that a tracker may know. wandb's own reading keeps a token that stands as a user name."""

import os
import re
import subprocess
from typing import Any

_SECONDS = 10


def wandb_settings() -> dict[str, Any]:
    """Given a remote, be it empty, wandb reads neither that nor the commit itself."""
    name = os.environ.get("WANDB_GIT_REMOTE", "origin")
    url = os.environ.get("WANDB_GIT_REMOTE_URL") or _git("config", "--get", f"remote.{name}.url")
    commit = os.environ.get("WANDB_GIT_COMMIT") or _git("rev-parse", "--verify", "HEAD")
    return {"git_remote_url": without_credentials(url), "git_commit": commit or None}


def without_credentials(url: str) -> str:
    without_user = re.sub(r"^(?!git@)((?:[\w+.:-]+://)?).*@", r"\1", url, flags=re.DOTALL)
    return re.split("[?#]", without_user)[0]


def _git(*words: str) -> str:
    try:
        done = subprocess.run(["git", *words], capture_output=True, text=True, errors="replace", timeout=_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout.strip()
