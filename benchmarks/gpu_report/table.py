"""The report as Markdown, for docs/hardware.md and docs/performance.md."""

from collections.abc import Sequence

from benchmarks.gpu_report.runner import MACHINE, Part, Report, Result
from benchmarks.jobs import GPU_JOBS


def has_failed(part: Part, result: Result) -> bool:
    return bool(result) and result["status"] != "passed" and not part.may_fail


def markdown(report: Report, parts: Sequence[Part]) -> str:
    results = {part.name: result for part in parts if (result := report.result(part))}
    checks = [
        [name, result["status"], f"{result.get('seconds', 0):.0f}", result.get("summary") or result.get("error", "")]
        for name, result in results.items()
        if "job" not in result
    ]
    timed = [result for result in results.values() if "job" in result]
    speeds = [_speed_row(result, timed) for result in timed if result["side"] == "distrain"]
    columns = ["job", "tokens/s", "MFU", "peak GiB", "fastest peer setting that ran", "speed", "memory", "target"]
    sections = [
        report.result(MACHINE).get("summary", ""),
        _table(["part", "result", "seconds", ""], checks),
        _table(columns, speeds),
    ]
    if waiting := [part.name for part in parts if part.name not in results]:
        sections.append(f"Not reached ({len(waiting)}); the same command goes on with them: {', '.join(waiting)}")
    return "\n\n".join(filter(None, sections)) + "\n"


def _speed_row(ours: Result, timed: list[Result]) -> list[str]:
    peers = [result for result in timed if result["job"] == ours["job"] and result is not ours]
    row = [ours["job"], f"{ours['tokens_per_s']:,.0f}", f"{ours['mfu']:.1%}" if ours["mfu"] else ""]
    row.append(f"{ours['peak_gib']:.1f}")
    if fastest := max(peers, key=lambda peer: peer["tokens_per_s"], default=None):
        row += [fastest["side"], *(f"{ours[key] / fastest[key]:.2f}x" for key in ("tokens_per_s", "peak_gib"))]
    else:
        row += ["none yet", "", ""]
    return [*row, GPU_JOBS[ours["job"]].target]


def _table(columns: list[str], rows: list[list[str]]) -> str:
    lines = [columns, ["---"] * len(columns), *rows] if rows else []
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)
