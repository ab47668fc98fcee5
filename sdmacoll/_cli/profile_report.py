"""The profile's table and JSON."""

import json
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._base.sizes import format_bytes
from .profile_waits import Summary, all_waits


@dataclass
class Totals:
    calls: int = 0
    bytes: int = 0
    seconds: float = 0


Report = tuple[float, dict[tuple[str, str], Totals], Summary]  # one rank's: its run time first


def write_report(reports: list[Report], path: str) -> None:
    document = _merged(reports)
    sys.stdout.flush()
    sys.stderr.write(_table(document))
    if path:
        Path(path).write_text(json.dumps(document, indent=1) + "\n")


def _merged(reports: list[Report]) -> dict[str, Any]:
    summaries = [summary for *_, summary in reports]
    sites = {number: site for summary in summaries for number, site in summary.sites.items()}
    split = {site[:2] for site in sites.values()}
    waiting: dict[tuple[str, str], Counter[tuple[int, int]]] = {key: Counter() for key in split}
    for (site, late, theirs), seconds in all_waits(summaries).items():
        waiting[sites[site][:2]][late, theirs] += seconds

    def most_awaited(seconds: Counter[tuple[int, int]]) -> dict[str, Any] | None:
        for (rank, site), waited in seconds.most_common(1):
            call, _, file, line = sites[site]
            return {"rank": rank, "call": call, "file": file, "line": line, "seconds": waited}
        return None

    rows = []
    for key in {key for _, totals, _ in reports for key in totals}:
        parts = [totals[key] for _, totals, _ in reports if key in totals]
        row: dict[str, Any] = {"call": key[0], "path": key[1] or None}
        row |= {name: sum(vars(part)[name] for part in parts) for name in vars(parts[0])}
        if key in split:
            row["waiting"] = sum(waiting[key].values())
            row["moving"] = max(row["seconds"] - row["waiting"], 0)
            row["most_awaited"] = most_awaited(waiting[key])
        rows.append(row)
    return {
        "ranks": len(reports),
        "seconds": sum(seconds for seconds, *_ in reports),
        "calls": sorted(rows, key=lambda row: -row["seconds"]),
        "most_awaited": most_awaited(sum(waiting.values(), Counter())),
    }


def _table(document: dict[str, Any]) -> str:
    inside, whole = sum(row["seconds"] for row in document["calls"]), document["seconds"]
    lines = [
        f"sdmacoll: sums over {document['ranks']} ranks, which spent {inside:.3f} s of "
        f"{whole:.3f} s ({inside / whole:.0%}) in these calls",
        f"{'call':<22}{'path':<6}{'calls':>10}{'bytes':>11}{'seconds':>11}{'waiting':>11}"
        f"{'moving':>11}",
    ]
    for row in document["calls"]:
        times = [f"{row[name]:11.4f}" for name in ("seconds", "waiting", "moving") if name in row]
        lines.append(
            f"{row['call']:<22}{row['path'] or '':<6}{row['calls']:>10}"
            f"{format_bytes(row['bytes']):>11}{''.join(times)}"
        )
    if late := document["most_awaited"]:
        lines.append(
            f"Most waited for: rank {late['rank']}, {late['seconds']:.4f} s in all, on its way to "
            f"{late['call']} at {late['file']}:{late['line']}"
        )
    return "\n".join([*lines, ""])
