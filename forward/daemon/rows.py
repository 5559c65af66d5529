"""Turns the JSON of `/status` into table cells, for `forward status` and the live table of `forward run`.

Every cell is safe to print on a terminal.
"""

from typing import Any

from forward.model.errors import printable

HEADINGS = ("NAME", "ADDRESS", "CLUSTER", "STATE", "PODS", "TRANSPORT", "CONNS", "IN", "OUT", "LAST ERROR")

Row = dict[str, str]
"""A forward's cells, by heading."""


def cells(forward: dict[str, Any], received: str, sent: str) -> Row:
    problems = (target["problem"] for target in forward["targets"] if target["problem"])
    names, port = forward.get("hostnames"), forward["address"].rpartition(":")[2]
    values = (
        forward["name"],
        f"{names[0]}:{port}" if names else forward["address"],
        ",".join(dict.fromkeys(target["cluster"] or "-" for target in forward["targets"])) or "-",
        forward["state"],
        len(forward["endpoints"]) if forward["targets"] else "-",
        forward["transport"] or "-",
        "{active}/{total}".format_map(forward["connections"]),
        received,
        sent,
        next(problems, forward["lastError"] or ""),
    )
    return {heading: printable(str(value)) for heading, value in zip(HEADINGS, values, strict=True)}


def column_widths(rows: list[Row]) -> dict[str, int]:
    """Return each column's width, by heading. CLUSTER is left out if all forwards use the default cluster."""
    widths = {heading: max(map(len, [heading, *(row[heading] for row in rows)])) for heading in HEADINGS}
    if all(row["CLUSTER"] == "-" for row in rows):
        del widths["CLUSTER"]
    return widths


def notes(status: dict[str, Any]) -> list[str]:
    """Return the table's footer, which reports a failed reload, an Ingress error or a cluster's outage."""
    errors = {"not reloaded": status["config"]["error"], "ingress": (status["ingress"] or {}).get("error")}
    for cluster in status["clusters"]:
        errors[f"cluster {cluster['name'] or '(default)'} is down"] = cluster["problem"]
    return [printable(f"{subject}: {error}") for subject, error in errors.items() if error]


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.1f}{unit}" if count < 9.95 and unit != "B" else f"{count:.0f}{unit}"
        count /= 1000
    return f"{count:.1f}TB"
