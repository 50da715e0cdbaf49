"""The packages that transformers takes the kernels of recurrent layers from, and the message for one that fails."""

import traceback

# The import's name, and pip's.
RECURRENT_PACKAGES = {"fla": "flash-linear-attention", "mamba_ssm": "mamba-ssm", "causal_conv1d": "causal-conv1d"}


def package_failure(error: BaseException) -> str | None:
    """The cause and the fix, if the error was raised inside one of them."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    imports = (module.partition(".")[0] for module in modules)
    if not (package := next(filter(None, map(RECURRENT_PACKAGES.get, imports)), None)):
        return None
    to_remove = f"{package} fla-core" if package == RECURRENT_PACKAGES["fla"] else package  # which holds its kernels
    cause = str(error).strip().partition("\n")[0][:200].rstrip(".")
    return (
        f"The package {package} fails on this machine ({type(error).__name__}: {cause}). transformers calls it "
        f"whenever it is installed, also with layout.kernels=none. Install a release that works here, or run "
        f"`pip uninstall {to_remove}` to use transformers' own, slower code."
    )
