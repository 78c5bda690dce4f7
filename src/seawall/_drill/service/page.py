"""The report as one HTML page that needs nothing else: no script, font or picture is fetched."""

from importlib.metadata import version

from seawall._drill.service import findings, report, scoring
from seawall._drill.templates import render


def page(result: report.DrillReport) -> str:
    return render(
        "service/page.html",
        report=result,
        settings=result.settings,
        outcomes=scoring.OUTCOMES,
        fails=findings.fails,
        wait_in_words=report.wait_in_words,
        failures_in_words=report.failures_in_words,
        version=version("seawall"),
    )
