"""The JSON of `/status` as the cells of a table, for `forward status` and the live one. All are printable."""

from typing import Any

from forward.model.errors import printable

HEADINGS = ("NAME", "ADDRESS", "STATE", "PODS", "TRANSPORT", "CONNS", "IN", "OUT", "LAST ERROR")


def cells(forward: dict[str, Any], received: str, sent: str) -> list[str]:
    problems = (target["problem"] for target in forward["targets"] if target["problem"])
    values = (
        forward["name"],
        forward["address"],
        forward["state"],
        len(forward["endpoints"]) if forward["targets"] else "-",
        forward["transport"] or "-",
        "{active}/{total}".format_map(forward["connections"]),
        received,
        sent,
        next(problems, forward["lastError"] or ""),
    )
    return [printable(str(value)) for value in values]


def notes(status: dict[str, Any]) -> list[str]:
    """What is wrong with the process as a whole."""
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
