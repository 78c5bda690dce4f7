"""Turns a subscription's samples into the coordinates of an SVG chart, 100 units wide and 100 high."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from seawall.durable._queue.samples import Sample

# Samples that are further apart than this many minutes are not joined, since no worker ran between them.
_LONGEST_GAP = 3


@dataclass(frozen=True)
class Chart:
    """`lines` has an SVG path for each series. `top` is the count at the upper edge."""

    lines: dict[str, str]
    area: str
    top: int
    minutes: int


def chart(samples: Sequence[Sample], minutes: int) -> Chart:
    series = ("dead_letters", "retrying", "backlog")
    top = max((getattr(sample, name) for sample in samples for name in series), default=0)
    runs = [[sample] for sample in samples[:1]]
    for before, sample in itertools.pairwise(samples):
        if before.minutes_ago - sample.minutes_ago > _LONGEST_GAP:
            runs.append([])
        runs[-1].append(sample)

    def x(sample: Sample) -> str:
        return f"{100 - 100 * sample.minutes_ago / minutes:.2f}"

    def points(run: Sequence[Sample], name: str) -> str:
        return " ".join(f"{x(sample)},{100 - 100 * getattr(sample, name) / (top or 1):.1f}" for sample in run)

    # With `h0`, a sample that stands alone is drawn as a dot.
    lines = {
        name: "".join(f"M{points(run, name)}h0" for run in runs)
        for name in series
        if name == "backlog" or any(getattr(sample, name) for sample in samples)
    }
    area = "".join(f"M{x(run[0])},100 {points(run, 'backlog')} {x(run[-1])},100z" for run in runs)
    return Chart(lines, area, top, minutes)
