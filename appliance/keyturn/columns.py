"""Text in columns, for a terminal."""

from collections.abc import Container, Sequence


def aligned(rows: Sequence[Sequence[object]], left: Container[int] = (0,)) -> str:
    """The columns in `left` hold words. The others hold figures, which line up on the right."""
    cells = [[*map(str, row)] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    layout = "  ".join(f"{{:{'<' if at in left else '>'}{size}}}" for at, size in enumerate(widths))
    return "\n".join(layout.format(*row).rstrip() for row in cells)
