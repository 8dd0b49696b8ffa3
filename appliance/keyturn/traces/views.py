"""A bill as a table and as a plot."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from rich.filesize import decimal

from keyturn.columns import aligned
from keyturn.plots import drawing
from keyturn_policies.bill.report import GROUPS, Entry

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Bill = Mapping[str, Entry]

TENTHS = range(1, 11)
STROKES = {"private": "o-", "catalogue": "^-", "pool": "s-", "share-all": "x--"}


def table(bill: Bill) -> str:
    groups = [group.replace("_", " ") for group in GROUPS]
    rates = [["Blocks that hit", *groups]]
    memory = [["Mean memory", *groups, "shared", "peak in all"]]
    sponsors = []
    for name, entry in bill.items():
        rates.append([name, *(f"{entry[group]:.1%}" for group in GROUPS)])
        if spread := entry.get("over_seeds"):
            ranges = ("{min:.1%} to {max:.1%}".format_map(each) for each in spread.values())
            rates.append(["  over seeds", *ranges])
        memory.append([name, *(decimal(each["bytes"]) for each in entry["memory"].values())])
        if "q" in entry:
            sponsors.append(f"Sponsors at q = {entry['q']}: {entry['sponsors']:,}.")
    return "\n\n".join([aligned(rates), aligned(memory), " ".join(dict.fromkeys(sponsors))])


def plot(bill: Bill, path: Path) -> None:
    with drawing(path, (10, 4)) as figure:
        rates, memory = figure.subplots(1, 2)
        draw_rates(rates, bill)
        _draw(memory, bill, "bytes", 1e-9)
        memory.set(ylabel="Mean memory, without what is shared (GB)", ylim=(0, None))
        figure.legend(handles=rates.lines, loc="outside right upper", frameon=False)


def draw_rates(axes: Axes, bill: Bill) -> None:
    _draw(axes, bill, "rate", 100)
    axes.set(ylabel="Blocks that hit (%)", ylim=(0, 100))


def _draw(axes: Axes, bill: Bill, field: str, scale: float) -> None:
    for name, entry in bill.items():
        values = [scale * tenth[field] for tenth in entry["by_tenth"]]
        axes.plot(TENTHS, values, STROKES[name.split()[0]], label=name, ms=4, clip_on=False)
    axes.set(xlabel="Tenth of the tenants, smallest first", xticks=TENTHS)
