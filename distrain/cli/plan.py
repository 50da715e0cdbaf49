"""`distrain plan`: will a run fit, on which layout, and how long will it take."""

import argparse
import json
from typing import Any

from distrain.cli.arguments import add_recipe, positive_int
from distrain.errors import UserError
from distrain.recipe import load_recipe
from distrain.runtime.gpus import USUAL_LINK_GBIT


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_recipe(parser)
    add = parser.add_argument
    add("--ranks", type=positive_int, metavar="N", help="default: one for each GPU here, or one")
    add("--gpu", metavar="NAME", help="a known card, such as H100, A100-40 or 4090; gives the memory and the hours")
    add("--memory", type=float, metavar="GIB", help="one rank's memory; default: the card's, or this machine's")
    add("--host-memory", type=float, metavar="GIB", help="one node's; default: this machine's, or enough on another")
    add(
        "--link",
        type=float,
        default=USUAL_LINK_GBIT,
        metavar="GBIT",
        help="what one GPU can send to other nodes, in Gb/s (default: %(default)s)",
    )
    add("--device", choices=["cpu", "cuda"], help="default: this machine's")
    add("--row-tokens", type=positive_int, metavar="N", help="a mean row length, in place of the data")
    add("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    recipe = load_recipe(args.recipe, args.overrides)
    for flag, whose, size in [("--memory", "rank", args.memory), ("--host-memory", "node", args.host_memory)]:
        if size is not None and not 0 < size < 1e6:
            raise UserError(f"{flag} is one {whose}'s memory in GiB, such as 80.")
    if not 1e-3 <= args.link < 1e6:
        raise UserError("--link is what one GPU can send to other nodes, in Gb/s, such as 400.")
    from distrain.commands.plan import forecast

    plan = forecast(
        recipe,
        ranks=args.ranks,
        memory_gib=args.memory,
        device=args.device,
        gpu=args.gpu,
        host_memory_gib=args.host_memory,
        row_tokens=args.row_tokens,
        link_gbit=args.link,
    )
    print(json.dumps(plan) if args.json else "\n".join(_lines(plan)))


def _lines(plan: dict[str, Any]) -> list[str]:
    length = plan["steps"] and f"{plan['steps']:,} steps, about {plan['tokens']:,} tokens"
    facts = [
        ("for", f"{plan['ranks']} rank(s) on {plan.get('gpu', plan['device'])}, {plan['precision']}"),
        ("parameters", ", ".join(f"{count:,} {kind.replace('_', ' ')}" for kind, count in plan["parameters"].items())),
        ("length", length or "unknown without the data; set train.steps or train.tokens"),
        ("rows", f"{plan['mean_row_tokens']:,} tokens on average, and up to {plan['largest_row_tokens']:,}"),
        *(("epochs" if at == 0 else "", line) for at, line in enumerate(_sources(plan))),
        ("time", "gpu" in plan and _time(plan)),
        ("sampling", "kv_cache_gib" in plan and _sampling(plan)),
        ("checkpoint", f"{plan['checkpoint_gib']:,.2f} GiB each"),
        ("layout", _overrides(plan)),
        ("traffic", _traffic(plan)),
        ("host", _host(plan)),
        ("memory", _verdict(plan)),
        *(("", f"{part:16}{size:8.2f}") for part, size in plan["memory_by_part_gib"].items()),
        *(("note", note) for note in plan["notes"]),
        ("refused", plan["refusal"]),
        ("advice", not plan["fits"] and _advice(plan["advice"])),
    ]
    return [f"{name:11} {fact}" for name, fact in facts if fact]


def _sources(plan: dict[str, Any]) -> list[str]:
    return [
        f"{epochs:,.2f} over {source}: about {plan['tokens_by_source'][source]:,} tokens"
        for source, epochs in plan["passes"].items()
    ]


def _overrides(plan: dict[str, Any]) -> str:
    """Without the keys that long rows change: set, they would hold for every micro-batch."""
    chosen = {
        key: json.dumps(value).strip('"')
        for key, value in plan["layout"].items()
        if value is not None and all(rows.get(key, value) == value for rows in plan["long_rows"])
    }
    return " ".join(f"layout.{key}={value}" for key, value in chosen.items())


def _traffic(plan: dict[str, Any]) -> str:
    sent = f"{plan['sent_gib_per_step']:,.2f} GiB sent by each rank in a step"
    if not plan["network_seconds"]:
        return sent
    return (
        f"{sent}; {plan['between_nodes_gib_per_step']:,.2f} of them to other nodes, which takes at least "
        f"{plan['network_seconds']:,.2f} s at {plan['link_gbit']:,g} Gb/s (--link)"
    )


def _time(plan: dict[str, Any]) -> str:
    cause = "as the network allows only" if plan["network_bound"] else "assuming"
    speed = f"{plan['tokens_per_second']:,.0f} tokens/s, {cause} {plan['mfu']:.0%} MFU"
    return f"about {plan['hours']:,.2f} hours at {speed}" if plan["hours"] else speed


def _sampling(plan: dict[str, Any]) -> str:
    samples = f"{plan['samples_per_rank']:,} samples a rank and step, {plan['samples_at_once']:,} at a time"
    time = f", in about {plan['sampling_seconds']:,.1f} s" if "sampling_seconds" in plan else ""
    return f"{samples}, with a KV cache of {plan['kv_cache_gib']:,.2f} GiB{time}, if all take rollout.max_new_tokens"


def _host(plan: dict[str, Any]) -> str:
    needs, limit = plan["host_memory_gib"], plan["host_memory_limit_gib"]
    if limit is None:
        return f"Needs {needs:,.1f} GiB per node, which is taken to be there (--host-memory)."
    return f"Needs {needs:,.1f} GiB per node. The limit is {limit:,.1f}, so {_fit(needs, limit)}."


def _verdict(plan: dict[str, Any]) -> str:
    needs, limit, total = plan["estimated_memory_gib"], plan["memory_limit_gib"], plan["memory_gib"]
    return (
        f"Needs {needs:,.1f} GiB per {'GPU' if plan['device'] == 'cuda' else 'rank'}. "
        f"The limit is {limit:,.1f} ({limit / total:.0%} of {total:,.4g}), so {_fit(needs, limit)}."
    )


def _fit(needs: float, limit: float) -> str:
    return "it fits" if needs <= limit else "it does not fit"


def _advice(changes: list[str]) -> str:
    if not changes:
        return "No single change makes it fit. It needs more memory, or a smaller model."
    return f"It fits with {'any one of these' if len(changes) > 1 else 'this'}: {'; '.join(changes)}"
