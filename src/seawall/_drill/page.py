"""The results as one HTML page that needs nothing else: no script, font or picture is fetched."""

import inspect
import os
import platform
from collections.abc import Sequence
from importlib.metadata import version

from seawall._drill import charts, with_seawall, with_tenacity
from seawall._drill.comparison import Comparison
from seawall._drill.scenarios import SEAWALL, SECONDS_PAST_THE_TIMEOUT, TENACITY
from seawall._drill.templates import render


def page(comparisons: Sequence[Comparison]) -> str:
    sources = {TENACITY: inspect.getsource(with_tenacity.caller), SEAWALL: inspect.getsource(with_seawall.caller)}
    return render(
        "page.html",
        comparisons=comparisons,
        panels=charts.panels,
        ours=SEAWALL,
        seconds_past_the_timeout=SECONDS_PAST_THE_TIMEOUT,
        sources=sources if any(not comparison.trial.is_overload for comparison in comparisons) else {},
        machine=(
            f"Seawall {version('seawall')}, tenacity {version('tenacity')}, Python {platform.python_version()}, "
            f"{platform.system()} on {os.cpu_count()} {platform.machine()} cores"
        ),
    )
