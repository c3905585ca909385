"""`python report.py RESULTS [PAGE]` prints the table of a run, or puts it and a chart in PAGE."""

import json
import math
import os
import platform
import re
import statistics
import sys
from collections.abc import Iterator
from html import escape
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

PEERS = ("numpy", "torch", "safetensors", "ztensor", "gguf", "datasets", "tensordict", "portal")
MARKED = re.compile(r"(?<=<!-- results -->\n).*(?=<!-- end of results -->)", re.DOTALL)


class Row(NamedTuple):
    work: str
    peer: str
    target: float | None
    ours: list[float]
    theirs: list[float]

    @property
    def ratios(self) -> list[float]:
        return [theirs / ours for ours, theirs in zip(self.ours, self.theirs, strict=True)]

    @property
    def ratio(self) -> float:
        return statistics.median(self.ratios)

    @property
    def falls_short(self) -> bool:
        return self.target is not None and self.ratio < self.target


def figure(value: float) -> str:
    """Three significant digits, or all that a large number has."""
    return f"{value:,.{min(max(2 - math.floor(math.log10(value)), 0), 3)}f}"


def milliseconds(seconds: list[float]) -> str:
    return figure(statistics.median(seconds) * 1e3)


def tables(rows: list[Row], bounds: list[dict[str, Any]]) -> Iterator[str]:
    yield "| Work | Against | Ours, ms | Theirs, ms | Times as fast | Range | Target |"
    yield "| --- | --- | ---: | ---: | ---: | ---: | ---: |"
    for row in rows:
        spread = f"{figure(min(row.ratios))}–{figure(max(row.ratios))}"
        target = "" if row.target is None else f"{row.target:g}" + " (missed)" * row.falls_short
        times = f"{milliseconds(row.ours)} | {milliseconds(row.theirs)}"
        yield f"| {row.work} | {row.peer} | {times} | **{figure(row.ratio)}** | {spread} | {target} |"
    if bounds:
        yield "\n| Cost | Found | Target |\n| --- | ---: | ---: |"
    for bound in bounds:
        unit, missed = bound["unit"], " (missed)" * (bound["found"] >= bound["limit"])
        found = f"**{figure(bound['found'])} {unit}**"
        yield f"| {bound['work']} | {found} | under {bound['limit']} {unit}{missed} |"


def machine() -> str:
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    kernel = ".".join(platform.release().split(".")[:2])
    peers = ", ".join(f"{peer} {version(peer)}" for peer in PEERS)
    return (
        f"Measured on {len(os.sched_getaffinity(0))} cores of "
        f"{named[1] if named else platform.machine()}, with {memory:.0f} GiB of memory and "
        f"Linux {kernel}.\nPython {platform.python_version()}, {peers}."
    )


def chart(rows: list[Row]) -> Iterator[str]:
    """A bar for each row that has a target, on a logarithmic axis that starts at the peer."""
    rows = [row for row in rows if row.target is not None]
    width, left, top, step = 1060, 620, 52, 19
    bottom, least, most = top + step * len(rows), 0.5, 200

    def x(ratio: float) -> float:
        return round(left + 390 * math.log(min(max(ratio, least), most) / least, most / least), 1)

    def line(x1: float, y1: float, x2: float, y2: float, stroke: str) -> str:
        return f'<path d="M{x1} {y1}L{x2} {y2}" stroke="{stroke}"/>'

    yield (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {bottom + 12}" '
        'font-family="Helvetica, Arial, sans-serif" font-size="12" fill="#222">'
    )
    yield '<rect width="100%" height="100%" fill="#fff"/>'
    yield '<text x="12" y="22" font-size="15" font-weight="bold">How many times as fast</text>'
    yield (
        '<text x="12" y="40" fill="#666">Bars are medians and lines are ranges. '
        "A diamond marks the target, and orange a miss.</text>"
    )
    for tick in (0.5, 1, 2, 5, 10, 20, 50, 100):
        yield line(x(tick), top - 4, x(tick), bottom, "#888" if tick == 1 else "#e4e4e4")
        yield f'<text x="{x(tick)}" y="{top - 10}" text-anchor="middle" fill="#666">{tick}</text>'
    for number, row in enumerate(rows):
        y, (start, end) = top + step * number + step // 2, sorted([x(1), x(row.ratio)])
        colour, goal = "#e8923c" if row.falls_short else "#5b9bd5", x(row.target or 1)
        yield (
            f'<text x="{left - 8}" y="{y + 4}" text-anchor="end">{escape(row.work)} '
            f'<tspan fill="#777">against {escape(row.peer)}</tspan></text>'
        )
        yield f'<path d="M{start} {y - 6}H{end}v12H{start}z" fill="{colour}"/>'
        yield line(x(min(row.ratios)), y, x(max(row.ratios)), y, "#222")
        yield f'<path d="M{goal} {y - 4}l4 4l-4 4l-4 -4z" fill="#fff" stroke="#222"/>'
        after = max(x(max(row.ratios)), goal, x(1)) + 8
        yield f'<text x="{after:.1f}" y="{y + 4}">{figure(row.ratio)}</text>'
    yield "</svg>\n"


def main(results: Path, page: Path | None = None) -> None:
    lines = [json.loads(line) for line in results.read_text().splitlines()]
    rows = [Row(**line) for line in lines if "peer" in line]
    table = "\n".join(tables(rows, [line for line in lines if "limit" in line]))
    print(f"\n{table}")
    if page:
        page.write_text(MARKED.sub(lambda _: f"{machine()}\n\n{table}\n", page.read_text()))
        page.with_suffix(".svg").write_text("\n".join(chart(rows)))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
