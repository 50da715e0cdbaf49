"""Start-up, in the three steps that every command shares: `prepare`, `plan` and `build`."""

from distrain.training.setup.building import build
from distrain.training.setup.planning import Plan, plan, plan_with
from distrain.training.setup.preparing import Job, prepare

__all__ = ["Job", "Plan", "build", "plan", "plan_with", "prepare"]
