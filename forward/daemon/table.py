"""The live table on a terminal, with the log scrolling by above it.

A thread does the drawing, so that a slow terminal, or a terminal stopped with Ctrl-S, delays no connection.
"""

import io
import logging
import threading
from collections import deque
from contextlib import suppress
from typing import NamedTuple

import trio
from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from forward.daemon.rows import HEADINGS, Row, cells, column_widths, notes, size
from forward.daemon.state import State
from forward.daemon.status import describe
from forward.system.stdio import OUTPUT_ENCODING

REFRESH_SECONDS = 1
MAX_LOG_LINES = 1000
CLOSE_SECONDS = 1
# An error is shown beside its row only if this many columns are free. Otherwise it gets its own line.
ERROR_WIDTH = 40
# Wide enough for any rate, so that the layout does not change with the traffic.
RATE_WIDTH = len("999kB/s")

_COLOURS = {"ready": "green", "degraded": "yellow", "waiting": "red", "draining": "blue"}
_ERROR = HEADINGS[-1]
_GAP = "  "


class _Frame(NamedTuple):
    rows: list[Row]
    notes: list[str]


class Table(logging.Handler):
    """Draws the table, and acts as the log handler between `start` and `close`."""

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self._descriptor = descriptor
        self._lines: deque[str] = deque(maxlen=MAX_LOG_LINES)
        self._frame: _Frame | None = None
        self._news = threading.Event()
        self._closing = False
        self._painter = threading.Thread(target=self._paint, name="forward table", daemon=True)

    def start(self) -> None:
        self._painter.start()

    def close(self) -> None:
        if self._painter.is_alive() and not self._closing:
            self._closing = True
            self._news.set()
            self._painter.join(CLOSE_SECONDS)
        super().close()

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.append(self.format(record))  # printed at the next refresh, to save a redraw per line

    async def follow(self, state: State) -> None:
        totals: dict[str, dict[str, int]] = {}
        then = trio.current_time()
        while True:
            with trio.move_on_after(REFRESH_SECONDS):
                await state.changed.wait()
            status, now, rows = describe(state), trio.current_time(), []
            for forward in status["forwards"]:
                moved, before = forward["bytes"], totals.get(forward["name"], forward["bytes"])
                rates = (
                    max(moved[way] - before[way], 0) / max(now - then, 0.001) for way in ("received", "sent")
                )
                rows.append(cells(forward, *(f"{size(rate)}/s" for rate in rates)))
            totals, then = {forward["name"]: forward["bytes"] for forward in status["forwards"]}, now
            self._frame = _Frame(rows, notes(status))
            self._news.set()

    def _paint(self) -> None:
        # Do not write through `sys.stderr`. If this thread blocked on the terminal while it held the lock of
        # `sys.stderr`, Python could not exit.
        raw = open(self._descriptor, "wb", closefd=False)  # noqa: SIM115
        console = Console(
            file=io.TextIOWrapper(raw, OUTPUT_ENCODING, "replace"), markup=False, emoji=False, highlight=False
        )
        live = Live(
            console=console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
        )
        shown, closing = None, False
        with suppress(OSError), live:
            console.show_cursor()  # `Live` hides the cursor, and after Ctrl-Z the shell would have none
            while not closing:
                self._news.wait()
                self._news.clear()
                closing, frame = self._closing, self._frame
                if lines := [self._lines.popleft() for _ in range(len(self._lines))]:
                    console.print(Text("\n".join(lines)), soft_wrap=True)
                if frame and (frame, console.size) != shown:
                    shown = frame, console.size
                    live.update(Group(*_layout(frame, *console.size)), refresh=True)


def _layout(frame: _Frame, width: int, height: int) -> list[Text]:
    """Return the table's lines, cut to fit the screen.

    If not all rows fit, forwards in trouble come first.
    """
    widths = _fitted_widths(frame.rows, width)
    beside = _span(widths) + len(_GAP) + ERROR_WIDTH <= width

    def lines_of(row: Row, style: str = "") -> list[Text]:
        line = Text(style=style)
        for heading, room in widths.items():
            colour = _COLOURS.get(row[heading]) if heading == "STATE" else None
            line.append(_shortened(row[heading], room).ljust(room) + _GAP, colour)
        if beside:
            line.append(row[_ERROR])
        line.rstrip()
        return [line] if beside or not row[_ERROR] else [line, Text(_GAP + row[_ERROR], "dim")]

    head = lines_of({heading: heading for heading in HEADINGS}, "bold")[:1]
    foot = [Text(note, "red") for note in frame.notes]
    blocks = [lines_of(row) for row in frame.rows]
    room = height - len(head) - len(foot) - 1
    if sum(map(len, blocks)) > room:
        by_trouble = sorted(frame.rows, key=lambda row: (row["STATE"] == "ready", not row[_ERROR]))
        blocks = [lines_of(row) for row in by_trouble]
        while blocks and sum(map(len, blocks)) >= room:
            blocks.pop()
        blocks.append([Text(f"and {len(frame.rows) - len(blocks)} more; see forward status", "dim")])
    lines = [*head, *(line for block in blocks for line in block), *foot]
    for line in lines:
        line.truncate(width, overflow="ellipsis")
    return lines


def _fitted_widths(rows: list[Row], width: int) -> dict[str, int]:
    """Return the width of each column except LAST ERROR.

    On a narrow screen, the least useful columns are dropped first, and then the widest columns shrink.
    """
    widths = column_widths(rows) | {"IN": RATE_WIDTH, "OUT": RATE_WIDTH}
    del widths[_ERROR]
    for spare in (("TRANSPORT",), ("IN", "OUT")):
        if _span(widths) > width:
            widths = {heading: room for heading, room in widths.items() if heading not in spare}
    while _span(widths) > width and widths[widest := max(widths, key=widths.__getitem__)] > len("degraded"):
        widths[widest] -= 1
    return widths


def _span(widths: dict[str, int]) -> int:
    return sum(widths.values()) + len(_GAP) * (len(widths) - 1)


def _shortened(text: str, room: int) -> str:
    """Shorten text by cutting out its middle, which keeps the port at the end of a name or an address."""
    if len(text) <= room:
        return text
    tail = min(room // 2, len(":65535"))
    return f"{text[: room - tail - 1]}…{text[-tail:]}"
