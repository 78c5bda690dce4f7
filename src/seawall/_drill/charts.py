"""Timelines as SVG. They have no background and use middle tones, so that they read on light and on dark pages."""

import io
import math
import re
from collections.abc import Sequence

from seawall._drill.comparison import TIMELINE_POINTS, Comparison
from seawall._drill.scenarios import SEAWALL
from seawall._drill.timeline import Series, series_of
from seawall._util.extras import needs_extra

with needs_extra("drill"):
    import matplotlib.style
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, StrMethodFormatter

_INK, _OURS, _THEIRS, _TROUBLE = "#767d87", "#2b83de", "#d9690f", "#e5484d"
_PANEL_INCHES = 3.3, 2.4
_FONTS = "system-ui, 'Segoe UI', Helvetica, Arial, sans-serif"
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "seawall",
    "font.size": 10,
    "text.color": _INK,
    "axes.edgecolor": _INK,
    "axes.labelcolor": _INK,
    "axes.titlesize": 11,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "xtick.color": _INK,
    "ytick.color": _INK,
    "ytick.major.size": 0,
    "legend.frameon": False,
}


def panels(comparison: Comparison) -> list[tuple[str, str]]:
    """The title and the SVG element of each series, for a page to lay out and give a legend."""
    drawn = []
    with matplotlib.style.context(["default", _STYLE]):
        for series in series_of(comparison):
            figure = Figure(_PANEL_INCHES, layout="constrained")
            _draw(figure.subplots(), comparison, series)
            drawn.append((series.title, _as_svg(figure)))
    return drawn


def standalone_svg(comparisons: Sequence[Comparison]) -> str:
    """One picture that stands alone, with a row for each comparison."""
    width, height = _PANEL_INCHES
    with matplotlib.style.context(["default", _STYLE]):
        figure = Figure((3 * width, (height + 0.4) * len(comparisons)), layout="constrained")
        for row, comparison in zip(figure.subfigures(len(comparisons), squeeze=False).flat, comparisons, strict=True):
            row.set_facecolor("none")
            for axes, series in zip(row.subplots(1, 3), series_of(comparison), strict=True):
                _draw(axes, comparison, series)
            row.suptitle(comparison.trial.headline.capitalize(), x=0.005, ha="left", size=12, weight="bold")
            row.legend(*axes.get_legend_handles_labels(), loc="upper right", ncols=2, borderaxespad=0, fontsize=11)
        return _as_svg(figure)


def _draw(axes: Axes, comparison: Comparison, series: Series) -> None:
    trial = comparison.trial
    half_step, top = trial.end / TIMELINE_POINTS / 2, 1.14 * series.top
    axes.axvspan(0, trial.trouble_ends - trial.onset, color=_TROUBLE, alpha=0.11, linewidth=0)
    axes.text((trial.trouble_ends - trial.onset) / 2, 0.99 * top, trial.trouble, ha="center", va="top", size=9)
    if series.mark is not None:
        level, name = series.mark
        axes.axhline(level, color=_INK, linewidth=0.8, linestyle=":")
        axes.annotate(name, (1, level), (2, 0), ("axes fraction", "data"), "offset points", va="center", size=9)
    for stack, points in comparison.timelines.items():
        values = [math.nan if (value := series.value(point)) is None else value for point in points]
        # The lines differ in width too, so that both show where they coincide, and without colour.
        colour, width = (_OURS, 2.4) if stack == SEAWALL else (_THEIRS, 1.4)
        times = [point.at + half_step for point in points]
        axes.plot(times, values, label=stack, color=colour, linewidth=width, zorder=5 - width)
    axes.set(title=series.title, xlim=(-trial.onset, trial.end - trial.onset), ylim=(-0.03 * top, top))
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g} s"))
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}" + series.unit))
    axes.grid(axis="y", color=_INK, alpha=0.2, linewidth=0.6)


def _as_svg(figure: Figure) -> str:
    text = io.StringIO()
    figure.savefig(text, format="svg", transparent=True, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    svg = text.getvalue()
    svg = re.sub(r"font-family: [^;\"]*", f"font-family: {_FONTS}", svg[svg.index("<svg") :])
    svg = re.sub(r'<g id="[^"]*"', "<g", svg)  # unused, and they would repeat on a page
    svg = re.sub(r"(?<=\d\.\d\d)\d{3,}", "", svg)
    return re.sub(r"\s+", " ", svg).strip() + "\n"
