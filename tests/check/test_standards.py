import pytest

from seawall._check.rules import RULES
from seawall._check.standards import DEFAULTS, resolve_standards
from tests.support.docs import example

CONFIG = {".msskills/config.yaml": "language: python\npaths:\n  testing: other.md\n  resilience: team.md\n"}
STACK = """
    ## Resilience
    | Aspect | Value | Confidence |
    |---|---|---|
    | **Library** | {} | high |
    | Service mesh | Istio | low |

    ## Messaging
    | Aspect | Value | Confidence |
    |---|---|---|
    | Broker | RabbitMQ | high |
    | Outbox mechanism | none | high |
"""


def origins(project):
    return {each.heading: each.origin for each in resolve_standards(project.root).sections if each.heading}


@pytest.mark.parametrize("config", [None, "", "paths:\n", "paths:\n  testing: other.md", "paths:\n  resilience:"])
def test_with_no_file_or_key_the_defaults_apply(project, config):
    project.write({} if config is None else {".msskills/config.yaml": config})
    assert list(origins(project).values()) == [DEFAULTS] * 10
    assert {rule.section for rule in RULES.values()} < set(origins(project))


@pytest.mark.parametrize("front", ["", "---\nmode: overlay\n---\n", "---\nowner: us\n---\n"])
def test_an_overlay_replaces_and_appends(project, front):
    text = front + "## 1. TIMEOUTS\nOurs.\n```\n## Retry\n```\n### Detail\nMore.\n## Queues\nNew."
    found = origins(project.write({**CONFIG, "team.md": text}))
    assert list(found)[::10] == ["1. TIMEOUTS", "Queues"]
    assert (found["1. TIMEOUTS"], found["Retry"]) == ("team.md", DEFAULTS)
    explained = project.run("check", "--explain", "timeout").stdout
    assert "(from team.md)" in explained
    assert "More." in explained
    assert "<!-- from team.md -->" in project.run("standards").stdout


def test_a_pasted_no_break_space_reads_as_a_space(project):
    project.write({".msskills/config.yaml": "paths:\n  resilience:\xa0team.md", "team.md": "## Retry\nNever."})
    assert origins(project)["Retry"] == "team.md"


def test_an_override_stands_alone(project):
    project.write({**CONFIG, "team.md": "\ufeff---\r\nmode: Override\r\n---\r\n## Retry\r\nNever.\r\n"})
    assert origins(project) == {"Retry": "team.md"}
    assert "no section 'Timeouts'" in project.run("check", "--explain", "timeout").stdout


@pytest.mark.parametrize("command", ["standards", "check"])
def test_a_missing_file_is_named_and_the_defaults_apply(project, command):
    result = project.write(CONFIG).run(command)
    assert result.exit_code == 0
    assert "team.md is missing" in result.stderr


def test_a_file_outside_the_repository_is_not_read(project):
    assert "outside" in project.write({".msskills/config.yaml": "paths: {resilience: ../x.md}"}).run("standards").stderr


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("---\nmode: replace\n---\n", "overlay or override"),
        ("---\nmode: [\n---\n", "team.md"),
        ("## Retry\n- Most attempts: few", "whole number"),
        ("## Timeouts\nLongest timeout: 2 weeks", "duration"),
        ("## Timeouts\nLongest timeout: 2,5 s", "duration"),
    ],
)
def test_a_bad_document_names_the_cause(project, text, cause):
    result = project.write({**CONFIG, "team.md": text}).run("standards")
    assert result.exit_code == 2
    assert cause in result.stderr


@pytest.mark.parametrize(
    ("line", "seconds"),
    [
        ("- **Longest timeout:** 500 ms", 0.5),
        ("| `max_timeout` | 2.5s |", 2.5),
        ("Longest timeout: 1 minute, ever", 60),
    ],
)
def test_spellings_of_a_number(project, line, seconds):
    project.write({**CONFIG, "team.md": f"## Timeouts\n{line}"})
    assert resolve_standards(project.root).numbers.longest_timeout == seconds


def test_the_documented_numbers_change_what_is_a_defect(project):
    source = """
        import requests, urllib3
        requests.get(url, timeout=10)
        urllib3.Retry(total=4, backoff_jitter=1, backoff_factor=1)
        urllib3.Retry(total=2, backoff_jitter=1, backoff_factor=1, status_forcelist=[500])
    """
    assert project.write({"app.py": source}).defects() == []
    project.write({**CONFIG, "team.md": example("standards.md", "docs/resilience.md")})
    assert [each.rule for each in project.check().defects] == ["timeout", "unbounded-retry", "retry-classification"]


def fix(project, rule):
    return next(each.fix for each in project.write({"app.py": RULES[rule].bad}).check().findings if each.rule == rule)


def test_advice_names_the_teams_stack(project):
    project.write({".msskills/stack.md": STACK.format("`tenacity` 9")})
    assert "wait_random_exponential" in fix(project, "jitter")
    assert "Istio" in fix(project, "timeout")
    assert "x-dead-letter-exchange" in fix(project, "dead-letter")
    assert "choice of library is open" in fix(project, "dual-write")
    assert "in-house kit" in fix(project.write({".msskills/stack.md": STACK.format("in-house kit")}), "jitter")


def test_a_pasted_stack_is_read(project):
    project.write({".msskills/stack.md": STACK.format("tenacity").replace("Service mesh", "Service\xa0mesh")})
    assert "Istio" in fix(project, "timeout")


@pytest.mark.parametrize("value", ["none", "Unknown", "", None])
def test_advice_never_invents_a_library(project, value):
    project.write({} if value is None else {".msskills/stack.md": STACK.format(value)})
    assert fix(project, "jitter") == f"{RULES['jitter'].fix} The choice of library is open."
