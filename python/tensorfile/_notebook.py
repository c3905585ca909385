"""How a store looks in a notebook."""

import html
from collections.abc import Sequence

from ._native import DType

MOST_ROWS = 200
_LONGEST_CELL = 200


def table(caption: str, specs: Sequence[tuple[str, DType, list[int]]], count: int) -> str:
    """The first `specs` of `count` as HTML. Names come from files, so all text is escaped."""
    rows = [_row("th", "name", "dtype", "shape")]
    rows += [_row("td", name, dtype.name, str(tuple(shape))) for name, dtype, shape in specs]
    if count > len(specs):
        rows.append(_row("td", f"and {count - len(specs):,} more", "", ""))
    # The class keeps Jupyter from reading dollar signs as mathematics.
    return (
        f'<table class="tex2jax_ignore mathjax_ignore"><caption>{html.escape(caption)}</caption>'
        f"{''.join(rows)}</table>"
    )


def _row(tag: str, *cells: str) -> str:
    texts = (cell[:_LONGEST_CELL] + "…" * (len(cell) > _LONGEST_CELL) for cell in cells)
    line = "".join(f'<{tag} style="text-align: left">{html.escape(text)}</{tag}>' for text in texts)
    return f"<tr>{line}</tr>"
