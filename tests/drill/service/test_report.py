"""Scoring, findings and output, from made-up requests with known answers."""

import asyncio
import io
import json
from dataclasses import replace

import pytest
from rich.console import Console

from seawall._drill.errors import DrillError
from seawall._drill.load import RequestSample, evenly
from seawall._drill.service import scoring
from seawall._drill.service.findings import blocking_call_in, findings_of
from seawall._drill.service.page import page
from seawall._drill.service.plan import PlannedRoute
from seawall._drill.service.report import DrillReport
from seawall._drill.service.scoring import DependencyProfile, FaultTrial
from seawall._drill.service.settings import BARE, PROTECTED, DrillSettings
from seawall._drill.service.terminal import print_report
from seawall.auto._calls import blocking, hosts

HOME, PAY, PROBE = (
    PlannedRoute("GET /", "", 4),
    PlannedRoute("[red]<b>pay", "", 4),
    PlannedRoute("GET /live", "", 4, is_probe=True),
)
PAYMENTS = DependencyProfile("pay.invalid:443", "HTTP", (PAY.name,), usual_load=4)
SETTINGS = DrillSettings(("serve",), ("hang",), within=2, timeout=2)  # The hang lasts 8 s, of which 5.5 s are scored.


def samples(answer, seconds=12):
    return [RequestSample(due, 0, latency, status) for due in evenly((seconds, 4)) for status, latency in [answer(due)]]


def well(due):
    return 200, 0.01


def stuck(due):
    return 200, max(0.01, 8 - due)


def trial(stack=PROTECTED, home=well, pay=lambda due: (503, 0.01), probe=well, load=1.0, recovery=0.0, fault="hang"):
    answers = (HOME, home), (PAY, pay), (PROBE, probe)
    cells = [scoring.score_cell(route, samples(answer), PAYMENTS, fault, SETTINGS) for route, answer in answers]
    return FaultTrial(stack, PAYMENTS, fault, cells, load, recovery)


def report(**protected):
    trials = [trial(BARE, stuck, stuck, stuck), trial(**protected)]
    return DrillReport(SETTINGS, [HOME, PAY, PROBE], [PAYMENTS], trials, blocked=["prod.invalid:5432"])


@pytest.mark.parametrize(
    ("status", "latency", "accepted", "outcome"),
    [
        (200, 2.4, True, "good"),
        (200, 2.6, True, "unanswered"),
        (200, 0.1, False, "wrong"),
        (503, 0.1, False, "refused"),
        (504, 2.1, False, "timed_out"),
        (504, 9.0, False, "unanswered"),
        (500, 0.1, False, "error"),
        (None, 0.1, None, "error"),
    ],
)
def test_outcomes(status, latency, accepted, outcome):
    assert scoring.outcome(HOME, RequestSample(0, 0, latency, status, accepted), SETTINGS.in_time) == outcome


def test_requests_that_the_mend_saved_are_not_scored():
    cell = trial(home=stuck).cells[0]
    assert (cell.counts["good"], cell.counts["unanswered"], cell.worst_wait) == (0, 22, 8)


def test_a_fault_too_short_to_score_is_refused():
    with pytest.raises(DrillError, match=r"at least 6\.5 s"):
        DrillSettings(("serve",), within=5, fault_for=5)


def test_recovery_waits_for_the_last_route_to_be_prompt():
    queued = samples(lambda due: (200, 1.5 if due < 10 else 0.01))
    assert scoring.recovery({"a": samples(well), "b": queued}, {"a": 1, "b": 1}, 8, 12) == pytest.approx(2, abs=0.25)
    assert scoring.recovery({"a": samples(well), "b": queued}, {"a": 1, "b": 1}, 8, 10.5) is None


def test_load_is_measured_against_what_was_offered():
    assert scoring.extra_load(list(evenly((10, 12))), PAYMENTS, 8) == 3


@pytest.mark.parametrize(
    ("protected", "kinds", "met"),
    [
        ({}, [], True),
        ({"home": lambda due: (503, 0.01)}, ["spread"], False),
        ({"pay": stuck, "recovery": None}, ["no_recovery", "waiting"], False),
        ({"probe": lambda due: (200, 1.5)}, ["probe"], False),
        ({"probe": lambda due: (500 if due < 0.5 else 200, 0.01)}, ["probe_misses"], True),
        ({"pay": lambda due: (500, 0.01), "load": 3, "recovery": 6}, ["retries", "errors", "slow_recovery"], True),
        ({"fault": "blip", "load": 3}, ["blip"], True),
        ({"pay": well}, ["hidden_failure"], True),
        ({"pay": well, "fault": "slow"}, [], True),
    ],
)
def test_findings_come_worst_first_and_only_the_last_run_is_judged(protected, kinds, met):
    result = report(**protected)
    assert ([finding.kind for finding in result.findings()], result.met) == (kinds, met)


def test_a_good_answer_with_the_text_that_the_plan_requires_is_a_working_fallback():
    cell = scoring.score_cell(replace(PAY, contains="paid"), samples(well), PAYMENTS, "hang", SETTINGS)
    assert findings_of([FaultTrial(BARE, PAYMENTS, "hang", [cell], 1, 0)], SETTINGS) == []


def test_a_blocking_call_that_seawall_run_reports_comes_before_other_advice(capsys):
    async def handler():
        blocking.report(hosts.name_of("pay.invalid", 443))

    asyncio.run(handler())
    result = report(pay=stuck, recovery=6)
    result.blocking_calls.append(blocking_call_in(capsys.readouterr().err.partition("]: ")[2], [PAYMENTS]))
    assert [finding.kind for finding in result.findings()] == ["waiting", "blocking_call", "slow_recovery"]
    assert {finding.dependency for finding in result.findings()} == {PAYMENTS.name}
    assert result.findings()[1].problem.startswith(f"At {__file__}:")


def missing(*spans):
    return lambda due: (200, 1.5 if any(start <= due < end for start, end in spans) else 0.01)


@pytest.mark.parametrize(
    ("fault", "within", "answer", "is_wrong"),
    [
        pytest.param("hang", 10, missing((0, 10), (20, 21), (31, 33)), False, id="stalls, then only now and then"),
        pytest.param("hang", 10, missing((37, 40)), False, id="a short stall as the fault ends"),
        pytest.param("blip", 10, lambda due: (503 if due < 1 else 200, 0.01), False, id="misses a whole blip"),
        pytest.param("blip", 10, missing((0, 25)), True, id="stays away long after a blip"),
        pytest.param("hang", 30, missing((0, 30)), True, id="one stall that is long enough"),
        pytest.param("hang", 2, missing((0, 8)), True, id="stuck through a short fault"),
        pytest.param("hang", 10, missing((28, 40)), True, id="stuck once the workers have run out"),
        pytest.param("outage", 2, lambda due: (503 if due < 4.5 else 200, 0.01), True, id="follows the dependency"),
        pytest.param("slow", 2, lambda due: (200 if due % 1 == 0 else 500, 0.01), True, id="mostly wrong"),
    ],
)
def test_a_probe_fails_only_if_an_orchestrator_would_act(fault, within, answer, is_wrong):
    settings = DrillSettings(("serve",), (fault,), within=within)
    cell = scoring.score_cell(PROBE, samples(answer, 5 * within), PAYMENTS, fault, settings)
    assert (cell.is_wrong_probe, cell.counts["good"] < sum(cell.counts.values())) == (is_wrong, True)


def test_misses_that_do_not_fail_the_drill_are_still_shown():
    result = report(probe=missing((0, 2.1)))
    assert result.met and "GET /live missed for up to 2 s at a time" in result.findings()[0].problem
    assert "right, with misses" in page(result)
    [trial] = result.as_json()["runs"]["protected"]["trials"]
    assert trial["routes"]["GET /live"]["probe_misses"] == {"count": 9, "longest": 2, "persist": False}


def test_json_has_both_runs():
    runs = json.loads(json.dumps(report().as_json(), allow_nan=False))["runs"]
    assert [run["trials"][0]["routes"]["GET /"]["served"] for run in runs.values()] == [0, 1]
    assert [finding["kind"] for finding in runs["bare"]["findings"]] == ["spread", "probe", "waiting"]


def test_the_terminal_shows_both_runs_side_by_side():
    console = Console(file=io.StringIO(), width=80)
    print_report(console, report())
    lines = [" ".join(line.split()) for line in console.file.getvalue().splitlines()]
    assert {"GET / 0%, 8 s ! 100%, 10 ms", "100% no answer 100% refused", "Probes wrong ! right"} <= set(lines)
    assert any(line.startswith(PAY.name) for line in lines)
    assert "--allow prod.invalid:5432" in " ".join(lines)


def test_the_page_escapes_names_and_fetches_nothing():
    html = page(report(pay=stuck))
    assert "[red]&lt;b&gt;pay" in html and PAY.name not in html
    assert "What to fix first" in html
    assert "<script" not in html and "src=" not in html
