"""Whether Weights & Biases is set up here. Importing wandb to ask would cost every run seconds, and can prompt."""

import configparser
import netrc
import os
from pathlib import Path
from urllib.parse import urlsplit

_PUBLIC_HOSTS = {"api.wandb.ai", "api.forge.coreweave.com"}


def is_set_up() -> bool:
    return bool(os.environ.get("WANDB_MODE")) or has_key()


def is_disabled() -> bool:
    return os.environ.get("WANDB_MODE") == "disabled"


def has_key() -> bool:
    """In the environment, or where `wandb login` leaves it."""
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    try:
        logins = netrc.netrc(Path(os.environ.get("NETRC") or "~/.netrc").expanduser()).hosts
        return any(password for host, (_, _, password) in logins.items() if host in _hosts())
    except (OSError, RuntimeError, ValueError, netrc.NetrcParseError, configparser.Error):
        return False


def _hosts() -> set[str]:
    settings = configparser.ConfigParser(interpolation=None)
    settings.read(Path(os.environ.get("WANDB_CONFIG_DIR") or "~/.config/wandb").expanduser() / "settings")
    own_server = os.environ.get("WANDB_BASE_URL") or settings.get("default", "base_url", fallback=None)
    return {urlsplit(own_server).netloc} if own_server else _PUBLIC_HOSTS
