"""The engine for a layout. Each is imported only when it is used."""

from distrain.engines.base import Engine, EngineContext
from distrain.engines.unused_parameters import anchor_vision


def create_engine(context: EngineContext) -> Engine:
    anchor_vision(context)
    match context.layout.engine:
        case "ddp":
            from distrain.engines.ddp import DdpEngine

            return DdpEngine(context)
        case "fsdp":
            from distrain.engines.fsdp import FsdpEngine

            return FsdpEngine(context)
        case "zero3":
            from distrain.engines.deepspeed.zero3 import Zero3Engine

            return Zero3Engine(context)
        case _:
            from distrain.engines.deepspeed.zero import ZeroEngine

            return ZeroEngine(context)
