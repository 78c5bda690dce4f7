import inspect
import io
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from rich.console import Console

from seawall._drill import terminal, with_seawall, with_tenacity
from seawall._drill.charts import standalone_svg
from seawall._drill.comparison import compare
from seawall._drill.page import page
from seawall._drill.progress import watching
from seawall._drill.scale import Scale
from seawall._drill.scenarios import Trial
from tests.drill.made_up import SLOW, flood, run_of, storm
from tests.support.docs import example


def printed(comparison, *, encoding="utf-8", width=200):
    pipe = io.TextIOWrapper(io.BytesIO(), encoding=encoding)
    console = Console(file=pipe, width=width, force_terminal=False)
    terminal.print_heading(console, comparison.trial)
    terminal.print_comparison(console, comparison)
    pipe.seek(0)
    return pipe.read()


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.words = [], [], []
        self.feed(html)
        self.text = " ".join(self.words)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes += attrs

    def handle_data(self, data):
        self.words += data.split()


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_the_table_is_whole_at_80_columns_without_colour(encoding):
    text = printed(storm(lag=0.2), encoding=encoding, width=80)
    assert re.search(r"Dependency's load in the fault\W+6.00x\W+MISSED\W+1.00x\W+met\W+at most 1.15x", text)
    assert re.search(r"Recovery to 95% success\W+not in 8 s\W+MISSED\W+1.5 s\W+met\W+at most 3 s", text)
    assert "Seawall met 2 of 2 targets; tenacity met 0 of 2 targets." in text
    assert "the sender itself fell behind" in text
    assert "\x1b" not in text


@pytest.mark.parametrize(
    "trial",
    [
        SLOW,
        Trial("hang", Scale(1, 8, 0.5, 120)),
        Trial("flaky", Scale(0.001, 1, 120, 1)),
        Trial("overload", Scale(), 2),
    ],
    ids=lambda trial: trial.name,
)
def test_no_line_is_over_80_columns_on_a_wide_terminal(trial):
    text = printed(compare(trial, [run_of(stack, trial) for stack in trial.stacks]))
    assert max(map(len, text.splitlines())) <= 80


def test_the_timeline_puts_the_fault_above_its_effect():
    lines = printed(storm()).splitlines()
    fault = next(line for line in lines if "- fault -" in line)
    sunk, saved = lines[lines.index(fault) + 1 :][:2]
    assert sunk.endswith("tenacity " + "█" * 8 + "·" * 52)
    assert saved.endswith("Seawall " + "█" * 8 + "·" * 26 + "█" * 26)
    assert (fault.index("|"), len(fault)) == (sunk.index("·"), sunk.index("·") + 20)


def test_a_trickle_is_told_from_nothing():
    assert terminal.sparkline([0, 1, 250, 500, None], 500) == "·▁▄█ "


def test_progress_on_a_terminal_shows_the_last_second():
    console = Console(file=io.StringIO(), width=80, force_terminal=True, force_interactive=True, _environ={})
    run = run_of("tenacity", SLOW, lambda due: (504, 0), attempts=lambda due: 6)
    with watching(console, SLOW) as watcher:
        watcher(SLOW, [run], 4.001)
    assert re.search(r"fault +successes +0/s +dependency's load 480/s", console.file.getvalue())


def test_the_page_is_complete_and_stands_alone():
    html = page([storm(longest_stall=1, stalled_role="<script>"), flood()])
    parsed = Page(html)
    assert parsed.tags.count("svg") == 6
    assert not {"script", "img", "iframe"} & set(parsed.tags)
    links = [value for name, value in parsed.attributes if name.endswith(("href", "src"))]
    assert all(link.startswith(("#", "data:")) for link in [*links, *re.findall(r"url\((.*?)\)", html)])
    for words in (
        "Recovery to 95% success not in 8 s missed 1.5 s met at most 3 s",
        "Goodput from 5 s on 0% missed 100% met at least 90%",
        "Load on the dependency",
        "the <script> process stood still",
        "tenacity.stop_after_attempt(3)",
    ):
        assert words in parsed.text


def test_the_page_explains_the_wait_that_it_draws(monkeypatch):
    monkeypatch.setattr("seawall._drill.charts.panels", lambda comparison: [])  # only the words matter here
    fault, overload = (" ".join(Page(page([comparison])).text.split()) for comparison in (storm(), flood()))
    assert "have no breaker" in fault
    assert "a wait is for any answer" in fault
    assert "a wait is for any answer" not in overload
    assert "leaves out requests refused with 503" in overload


def test_the_picture_is_small_and_has_no_background():
    svg = standalone_svg([storm()])
    words = set(ElementTree.fromstring(svg).itertext())
    assert {"Seawall", "tenacity", "Requests that succeed", "fault"} <= words
    assert "#ffffff" not in svg
    assert len(svg) < 40_000


@pytest.mark.parametrize("stack", [with_tenacity, with_seawall])
def test_the_docs_show_the_code_that_runs(stack):
    assert example("drill.md", f"{stack.__name__.rpartition('.')[2]}.py") == inspect.getsource(stack.caller)
