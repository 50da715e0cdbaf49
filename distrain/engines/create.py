"""The engine for a layout. Each is imported only when it is used."""

from distrain.engines.base import Engine, Workpiece


def create_engine(work: Workpiece) -> Engine:
    match work.layout.engine:
        case "ddp":
            from distrain.engines.ddp import DdpEngine

            return DdpEngine(work)
        case "fsdp":
            from distrain.engines.fsdp import FsdpEngine

            return FsdpEngine(work)
        case "zero3":
            from distrain.engines.deepspeed.zero3 import Zero3Engine

            return Zero3Engine(work)
        case _:
            from distrain.engines.deepspeed.zero import ZeroEngine

            return ZeroEngine(work)
