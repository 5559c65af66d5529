"""Figures as a Markdown table, JSON and a chart."""

import json
import os
import platform
import re
import statistics
from pathlib import Path

# Each row's title, and whether more is better.
ROWS = {
    "download": ("Download, MB/s", True),
    "upload": ("Upload, MB/s", True),
    "cpu": ("CPU seconds per GiB downloaded", False),
    "requests 1": ("Requests a second, 1 connection", True),
    "requests 32": ("Requests a second, 32 connections", True),
    "connections": ("New connections a second, 8 at a time", True),
    "far connections": ("The same from remote clients", True),
    "far download": ("Download 50 ms from the apiserver, MB/s", True),
    "first byte": ("First byte 50 ms from the apiserver, ms", False),
    "p99 alone": ("p99 of small requests, ms", False),
    "p99 stalled": ("The same beside a stalled download, ms", False),
    "p99 running": ("The same beside a running download, ms", False),
    "cut link": ("Standstill when the link is cut, ms", False),
    "memory": ("Peak memory at 32 connections, MB", False),
    "start-up": ("Start to first byte, ms", False),
    "service start": ("Start to first byte for a Service, ms", False),
    "far service start": ("The same 50 ms from the apiserver, ms", False),
    "login service start": ("The same with a login program of 0.7 s too, ms", False),
    "idle requests": ("Lists and watches in a minute, for four idle Services", False),
    "idle cpu": ("CPU of 100 idle clusters, % of a core", False),
    "burst": ("p99 of a cold burst of 100, ms", False),
    **{f"{n} connections, time": (f"Answering {n:,} held connections, s", False) for n in (100, 1000)},
    **{f"{n} connections, memory": (f"Memory added by {n:,} connections, MB", False) for n in (100, 1000)},
    **{f"{n} endpoints, time": (f"Start to first byte with {n:,} endpoints, s", False) for n in (100, 1000)},
    **{f"{n} endpoints, memory": (f"Memory with {n:,} endpoints, MB", False) for n in (100, 1000)},
    **{
        f"{n} tenants, {row}": (title.format(n), False)
        for row, title in {
            "memory": "Memory with {} tenants, MB",
            "memory each": "Memory for each of {} tenants, kB",
            "opening": "CPU to open each of {} tenants, ms",
            "serving": "CPU in 15 s for each of {} tenants, ms",
        }.items()
        for n in (50, 500)
    },
    "library": ("200 requests in turn, s", False),
}
_CHARTED = ("download", "upload", "cpu", "requests 1", "requests 32", "connections", "first byte", "memory")
_TCP = ("forward", "forward relay", "kubectl", "portforward", "kr8s")
# Each table's columns. The ratio is the first's to the second's.
_COLUMNS = (
    ("forward", "kubectl", "portforward", "kr8s"),
    ("forward relay", "kubectl"),
    ("forward http", "kubectl proxy"),
    ("forward tcp", "kubectl"),
)


def machine():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = model[1] if model else platform.machine()
    return f"{os.cpu_count()} cores of {processor}, Python {platform.python_version()}"


def write_all(figures, errors, folder):
    """`figures[row][contender]` lists each round's figure; `errors[work][contender]`, what went wrong."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "bench.json").write_text(
        json.dumps({"machine": machine(), "figures": figures, "errors": errors}, indent=1)
    )
    (folder / "bench.svg").write_text(chart(figures))
    text = tables(figures, errors)
    (folder / "bench.md").write_text(text)
    return text


def tables(figures, errors):
    lines = [f"Median (least to most) on {machine()}.", ""]
    for ours, baseline, *others in _COLUMNS:
        names = (ours, baseline, *others)
        lines += [f"| | {' | '.join(names)} | {ours} / {baseline} |", "|---" * (len(names) + 2) + "|"]
        for key, (title, _) in ROWS.items():
            if key != "library" and ours in (row := figures.get(key, {})) and len(row) > 1:
                ratio = (
                    f"{statistics.median(row[ours]) / statistics.median(row[baseline]):.2f}"
                    if baseline in row
                    else ""
                )
                lines.append(f"| {title} | {' | '.join(cell(row.get(name)) for name in names)} | {ratio} |")
        lines.append("")
    lines += ["| | | |", "|---|---|---|"]
    tabled = {name for names in _COLUMNS for name in names}
    for key, (title, _) in ROWS.items():
        row = figures.get(key, {})
        rest = [name for name in row if name not in tabled or len(row) == 1 or key == "library"]
        lines += [f"| {title} | {name} | {cell(row[name])} |" for name in rest]
    lines.append("")
    for work, by_name in errors.items():
        lines += [
            f"- {name} failed `{work}` in {len(found)} round(s): {found[0]}"
            for name, found in by_name.items()
        ]
    return "\n".join(lines).strip() + "\n"


def chart(figures):
    panels = [key for key in _CHARTED if key in figures]
    parts = []
    for index, key in enumerate(panels):
        title, more_is_better = ROWS[key]
        x, y = 16 + index % 2 * 430, 26 + index // 2 * 136
        hint = "more" if more_is_better else "less"
        parts.append(
            f'<text x="{x}" y="{y}"><tspan font-weight="bold">{title}</tspan> ({hint} is better)</text>'
        )
        medians = {name: statistics.median(figures[key][name]) for name in _TCP if name in figures[key]}
        for line, (name, value) in enumerate(medians.items()):
            top, width = y + 10 + line * 20, 250 * value / max(medians.values())
            colour = "#1a6fc4" if name.startswith("forward") else "#b4bac2"
            parts += [
                f'<text x="{x}" y="{top + 12}">{name}</text>',
                f'<rect x="{x + 84}" y="{top}" width="{width:.0f}" height="15" fill="{colour}"/>',
                f'<text x="{x + 90 + width:.0f}" y="{top + 12}">{number(value)}</text>',
            ]
    size = f'width="880" height="{12 + (len(panels) + 1) // 2 * 136}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12" fill="#222">'
    )
    return "\n".join([head, f'<rect {size} fill="#fff"/>', *parts, "</svg>\n"])


def cell(values):
    if not values:
        return "none"
    return f"{number(statistics.median(values))} ({number(min(values))} to {number(max(values))})"


def number(value):
    return f"{value:,.0f}" if value >= 20 else f"{value:.1f}" if value >= 3 else f"{value:.2f}"
