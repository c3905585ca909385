"""`python report.py RESULTS [--publish]` lists the targets that a run missed.

With `--publish` it also rewrites the tables of the README and docs/performance.md, and the chart.
"""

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
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PEERS = (
    *("numpy", "torch", "safetensors", "ztensor", "fastsafetensors", "runai-model-streamer"),
    *("gguf", "datasets", "tensordict", "portal"),
)
# The work that the README and the chart show.
HEADLINES = (
    "open 100,000 tensors, get one",
    "cold mapped load, 1 GiB",
    "owned load, first in its process, 1 GiB",
    "owned load, first in its process, no memory prepared, 1 GiB",
    "owned load, repeated with an allocator that keeps freed memory, 1 GiB",
    "cold owned load, 1 GiB",
    "cold owned load from a mount with 2 ms a read, SmolLM2-135M",
    "replace 1 MiB of 1 GiB in place, durably",
    "cold gather of 2,048 rows",
    "1,000 shuffled batches of 32 rows in Python",
)
MARKED = re.compile(r"(?<=<!-- results -->\n).*(?=<!-- end of results -->)", re.DOTALL)


class Row(NamedTuple):
    section: str
    work: str
    peer: str
    target: float | None
    ours: list[float]
    theirs: list[float]
    ceiling: bool = False

    @property
    def ratios(self) -> list[float]:
        return [theirs / ours for ours, theirs in zip(self.ours, self.theirs, strict=True)]

    @property
    def ratio(self) -> float:
        return statistics.median(self.ratios)


class Cost(NamedTuple):
    section: str
    work: str
    found: float
    limit: float
    unit: str


def read(results: Path) -> tuple[list[Row], list[Cost]]:
    rows, costs, section = [], [], ""
    for line in map(json.loads, results.read_text().splitlines()):
        if "section" in line:
            section = line["section"]
        elif "peer" in line:
            rows.append(Row(section, **line))
        else:
            costs.append(Cost(section, **line))
    return rows, costs


def misses(rows: list[Row], costs: list[Cost]) -> Iterator[str]:
    for row in rows:
        if row.target is not None and row.ratio < row.target:
            yield f"{row.work}: {figure(row.ratio)} times {row.peer}; the target is {row.target:g}"
    for cost in costs:
        if cost.found >= cost.limit:
            yield f"{cost.work}: {figure(cost.found)} {cost.unit}; the limit is {cost.limit:g}"


def against_the_best(rows: list[Row]) -> list[Row]:
    """For each piece of work, the row of its fastest peer, and that of its ceiling."""
    best: dict[tuple[str, bool], Row] = {}
    for row in rows:
        key = row.work, row.ceiling
        best[key] = min(best.get(key, row), row, key=lambda it: it.ratio)
    return list(best.values())


def figure(value: float) -> str:
    """Three significant digits, or all that a large number has."""
    return f"{value:,.{min(max(2 - math.floor(math.log10(value or 1)), 0), 3)}f}"


def milliseconds(seconds: list[float]) -> str:
    return figure(statistics.median(seconds) * 1e3)


def tables(rows: list[Row], costs: list[Cost]) -> Iterator[str]:
    yield machine()
    for section in dict.fromkeys(row.section for row in rows):
        yield f"\n### {section}\n"
        yield "| Work | Against | Ours, ms | Theirs, ms | Times as fast | Range |"
        yield "| --- | --- | ---: | ---: | ---: | ---: |"
        for row in (row for row in rows if row.section == section):
            peer = f"*{row.peer}*" if row.ceiling else row.peer
            spread = f"{figure(min(row.ratios))}–{figure(max(row.ratios))}"
            times = f"{milliseconds(row.ours)} | {milliseconds(row.theirs)}"
            yield f"| {row.work} | {peer} | {times} | **{figure(row.ratio)}** | {spread} |"
    yield "\n### Memory and other costs\n\n| Cost | Measured |\n| --- | ---: |"
    for cost in costs:
        yield f"| {cost.work} | **{figure(cost.found)} {cost.unit}** |"


def headline_table(rows: list[Row]) -> Iterator[str]:
    yield f"On {processor()}:\n\n| Work | Best peer | Times as fast |\n| --- | --- | ---: |"
    for row in rows:
        yield f"| {row.work} | {name_of_peer(row)} | {figure(row.ratio)} |"


def name_of_peer(row: Row) -> str:
    return row.peer.partition(", the best of")[0]


def processor() -> str:
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    name = re.sub(r"\((R|TM)\)| Processor", "", named[1]) if named else platform.machine()
    return f"{len(os.sched_getaffinity(0))} cores of {name}"


def machine() -> str:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    kernel = ".".join(platform.release().split(".")[:2])
    modes = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    mode = modes.read_text().partition("[")[2].partition("]")[0] if modes.exists() else "never"
    peers = ", ".join(f"{peer} {version(peer)}" for peer in PEERS)
    return (
        f"Measured on {processor()}, with {memory:.0f} GiB of memory and Linux {kernel}.\n"
        f"Transparent huge pages are set to `{mode}`.\n"
        f"Python {platform.python_version()}, {peers}."
    )


def chart(rows: list[Row]) -> Iterator[str]:
    """A bar for each row, on a logarithmic axis that starts at the peer."""
    width, left, top, step = 1100, 660, 52, 19
    bottom, least, most = top + step * len(rows), 0.5, 500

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
    yield '<text x="12" y="40" fill="#666">Bars are medians and lines are ranges.</text>'
    for tick in (0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500):
        yield line(x(tick), top - 4, x(tick), bottom, "#888" if tick == 1 else "#e4e4e4")
        yield f'<text x="{x(tick)}" y="{top - 10}" text-anchor="middle" fill="#666">{tick}</text>'
    for number, row in enumerate(rows):
        y, (start, end) = top + step * number + step // 2, sorted([x(1), x(row.ratio)])
        colour = "#e8923c" if row.ratio < 1 else "#5b9bd5"
        yield (
            f'<text x="{left - 8}" y="{y + 4}" text-anchor="end">{escape(row.work)} '
            f'<tspan fill="#777">against {escape(name_of_peer(row))}</tspan></text>'
        )
        yield f'<path d="M{start} {y - 6}H{end}v12H{start}z" fill="{colour}"/>'
        yield line(x(min(row.ratios)), y, x(max(row.ratios)), y, "#222")
        after = max(x(max(row.ratios)), x(1)) + 8
        yield f'<text x="{after:.1f}" y="{y + 4}">{figure(row.ratio)}</text>'
    yield "</svg>\n"


def publish(rows: list[Row], costs: list[Cost]) -> None:
    by_work = {row.work: row for row in rows if not row.ceiling}
    headlines = [by_work[work] for work in HEADLINES]
    put_in(ROOT / "README.md", headline_table(headlines))
    put_in(ROOT / "docs/performance.md", tables(rows, costs))
    (ROOT / "docs/performance.svg").write_text("\n".join(chart(headlines)))


def put_in(page: Path, lines: Iterator[str]) -> None:
    text, count = MARKED.subn(lambda _: "\n".join(lines) + "\n", page.read_text())
    assert count == 1, f"{page} does not mark where results go"
    page.write_text(text)


if __name__ == "__main__":
    rows, costs = read(Path(sys.argv[1]))
    print("\nMissed:", *[*misses(rows, costs)] or ["nothing"], sep="\n    ")
    if "--publish" in sys.argv:
        publish(against_the_best(rows), costs)
