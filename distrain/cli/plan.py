"""`distrain plan`: will a run fit, and on which layout."""

import argparse
import json
from typing import Any

from distrain.cli.arguments import add_recipe, positive_int
from distrain.errors import UserError
from distrain.recipe import load_recipe


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe(parser)
    parser.add_argument("--ranks", type=positive_int, metavar="N", help="default: one a GPU here, or one")
    parser.add_argument("--memory", type=float, metavar="GIB", help="one rank's memory; default: this machine's")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: this machine's")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    recipe = load_recipe(args.recipe, args.overrides)
    if args.memory is not None and not 0 < args.memory < 1e6:
        raise UserError("--memory is one rank's memory in GiB, such as 80.")
    from distrain.commands.plan import forecast

    plan = forecast(recipe, ranks=args.ranks, memory_gib=args.memory, device=args.device)
    print(json.dumps(plan) if args.json else "\n".join(_lines(plan)))


def _verdict(plan: dict[str, Any]) -> str:
    limit, total = plan["memory_limit_gib"], plan["memory_gib"]
    needs = f"Needs {plan['estimated_memory_gib']:,.1f} GiB per {'GPU' if plan['device'] == 'cuda' else 'rank'}."
    fix = (
        "it fits."
        if plan["fits"]
        else "it does not fit. Add ranks, or set layout.offload, model.lora or model.quantize."
    )
    return f"{needs} The limit is {limit:,.1f} ({limit / total:.0%} of {total:,.4g}), so {fix}"


def _lines(plan: dict[str, Any]) -> list[str]:
    chosen = {key: json.dumps(value).strip('"') for key, value in plan["layout"].items() if value is not None}
    facts = {
        "for": f"{plan['ranks']} rank(s) on {plan['device']} (--device), {plan['precision']}",
        "parameters": ", ".join(f"{count:,} {kind.replace('_', ' ')}" for kind, count in plan["parameters"].items()),
        "length": f"{plan['steps']:,} steps, about {plan['tokens']:,} tokens",
        "epochs": ", ".join(f"{epochs:,.2f} over {source}" for source, epochs in plan["passes"].items()),
        "checkpoint": f"{plan['checkpoint_gib']:,.2f} GiB each",
        "layout": " ".join(f"layout.{key}={value}" for key, value in chosen.items()),
        "traffic": f"{plan['sent_gib_per_step']:,.2f} GiB sent by each rank in a step",
        "memory": _verdict(plan),
    }
    lines = [f"{name:11} {fact}" for name, fact in facts.items()]
    return lines + [f"  {part:16}{size:8.2f}" for part, size in plan["memory_by_part_gib"].items()]
