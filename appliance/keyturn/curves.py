"""Curves of advantage as a table and as a plot, however their games were played."""

from collections.abc import Mapping
from math import ceil
from pathlib import Path
from typing import TYPE_CHECKING

from keyturn.columns import aligned
from keyturn.plots import drawing
from keyturn_policies.probe.statistics import CONFIDENCE, Curve

if TYPE_CHECKING:
    from matplotlib.axes import Axes

COLUMNS = 3
LINEAR_BELOW = 0.05  # so that q and 1 can both be read


def table(curves: Mapping[str, Curve]) -> str:
    """Each policy's row is at the number of probes where most is proven."""
    rows = [("", "advantage", f"{CONFIDENCE:.0%} bounds", "at probes", "games", "probes needed")]
    for name, curve in curves.items():
        point, needed = curve.strongest, curve.probes_needed
        figures = f"{point.advantage:.3f}", f"{point.lower:.3f} to {point.upper:.3f}"
        counts = f"{point.probes:,}", f"{point.games:,}", f"{needed:,}" if needed else "-"
        rows.append((name, *figures, *counts))
    return aligned(rows)


def effort(curve: Curve) -> str:
    """How many games reached every third number of probes, ending with the largest."""
    points = curve.points[::-3][::-1]
    return "; ".join(f"{point.games:,} to {point.probes:,}" for point in points)


def plot(curves: Mapping[str, Curve], path: Path) -> None:
    rows = ceil(len(curves) / COLUMNS)
    with drawing(path, (10, 0.6 + 2.6 * rows)) as figure:
        for place, (name, curve) in enumerate(curves.items(), 1):
            axes = figure.add_subplot(rows, COLUMNS, place, title=name)
            _draw(axes, curve)
        figure.supxlabel("Probes in a game")
        figure.supylabel("Advantage")
        figure.legend(
            *axes.get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False
        )


def _draw(axes: Axes, curve: Curve) -> None:
    from matplotlib.ticker import EngFormatter

    probes, advantage, lower, upper = zip(
        *((point.probes, point.advantage, point.lower, point.upper) for point in curve.points),
        strict=True,
    )
    axes.plot(probes, advantage, "o", ms=3.5, clip_on=False, zorder=3, label="measured")
    bounds = f"{CONFIDENCE:.0%} bounds, wider where games are fewer"
    axes.vlines(probes, lower, upper, lw=3, alpha=0.35, label=bounds)
    axes.axhline(curve.q, color="black", ls="--", lw=0.8, label=f"q = {curve.q:g}")
    axes.set_xscale("log")
    axes.set_xlim(0.6, max(10, probes[-1]) / 0.6)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set_yscale("symlog", linthresh=LINEAR_BELOW)
    axes.set_yticks((0, 0.02, 0.05, 0.2, 0.5, 1), ("0", "0.02", "0.05", "0.2", "0.5", "1"))
    axes.set_ylim(0, 1)
    axes.minorticks_off()
