"""One look for every plot. matplotlib comes with the `plots` extra."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from keyturn.errors import InputError, KeyturnError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMATS = (".svg", ".png", ".pdf")


def check_can_plot(path: Path) -> None:
    """Call before the work, so that none is lost."""
    if path.suffix.lower() not in FORMATS:
        raise InputError(f"a plot's name ends in {' or '.join(FORMATS)}")
    if not path.parent.is_dir():
        raise InputError(f"there is no folder {path.parent} for the plot")
    if not find_spec("matplotlib"):
        raise KeyturnError("plots need matplotlib; add keyturn's `plots` extra")


@contextmanager
def drawing(path: Path, inches: tuple[float, float]) -> Iterator[Figure]:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    style: Any = {
        "axes.spines.top": False,
        "axes.spines.right": False,
        "svg.fonttype": "none",
        "svg.hashsalt": "keyturn",
        "text.parse_math": False,
    }
    with rc_context(style):
        figure = Figure(inches, layout="constrained")
        yield figure
        undated = {"Date": None} if path.suffix.lower() == ".svg" else {}
        figure.savefig(path, metadata={"Creator": "keyturn", **undated})
