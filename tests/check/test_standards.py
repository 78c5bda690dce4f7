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


def numbers(project, text):
    return resolve_standards(project.write({**CONFIG, "team.md": f"## Ours\n\n{text}\n"}).root).numbers


@pytest.mark.parametrize(
    ("value", "statuses"),
    [
        ("429, 502-504 (never 400 or 404)", {429, 502, 503, 504}),
        ("429, 502\N{EN DASH}504; 400 and 404 are never retried", {429, 502, 503, 504}),
        ("429 and 502 to 504, but not 503", {429, 502, 504}),
        ("429, 503. Do not retry 400, 404 or 500.", {429, 503}),
        ("429, 503 \N{EM DASH} never 404", {429, 503}),
        ("429, 503 (never any other 4xx)", {429, 503}),
        ("5xx except 501 and 505", set(range(500, 600)) - {501, 505}),
        ("50x (not 501), 429", {429, *range(500, 510)} - {501}),
        ("404 (Not Found), 501 Not Implemented, 429 (rate limited)", {404, 429, 501}),
        ("429,\n  502, 503\n  (never 404)", {429, 502, 503}),
        ("429, ~~500~~, 503 <!-- and 404? -->", {429, 503}),
        ("500-503\n- Never retry: 501", {500, 502, 503}),
        ("429, 503, connection errors\n- Non-retryable statuses: 4xx", {429, 503}),
        ("[429, 503]", {429, 503}),
        ("429\n- 502\n- 503 and 504", {429, 502, 503, 504}),
        ("429, 502\n  - 503\n  - also 504\n- Jitter is a must.", {429, 502, 503, 504}),
        ("\n  - 429: rate limited, honour Retry-After\n  - 503 Service Unavailable", {429, 503}),
        ("5xx\n  - except 501", set(range(500, 600)) - {501}),
        ("5xx\n- Never retry: 4xx except 429", {429, *range(500, 600)}),
        ("503\n- Never retry:\n  - 4xx (except 408 and 429)\n  - 501", {408, 429, 503}),
        ("connection errors, 502, 503", {502, 503}),
        ("none", set()),
    ],
)
def test_statuses_are_read_as_they_were_meant(project, value, statuses):
    assert numbers(project, f"- Retryable statuses: {value}").retryable_statuses == statuses


@pytest.mark.parametrize(
    ("line", "attempts"),
    [
        ("Max retries: 2", 3),
        ("| `max_retries` | 0 | none at all |", 1),
        ("maxRetries = 2", 3),
        ("Retries: at most 2", 3),
        ("Maximum number of retries: 2 (3 attempts in total)", 3),
        ("Max retries: 2\nMost attempts: 3", 3),
        ("Max tries: 3, the first included", 3),
        ("Most attempts: 3 (not counting the first)", 4),
        ("Retries: only for reads", 10),
        ("Retries: none", 1),
        ("Max tries: 3 (first call included)\n\nOnly the gateway retries.", 3),
        ("For all services:\n- Max retries: 2 per request", 3),
        ("For example:\n- a slow call\n\nSo we say:\n- Max retries: 2", 3),
        ("### Bad example\n### Retry\nMax retries: 2", 3),
    ],
)
def test_retries_are_one_fewer_than_attempts(project, line, attempts):
    assert numbers(project, line).most_attempts == attempts


@pytest.mark.parametrize(
    "aside",
    [
        "<!-- Longest timeout: 60 s -->",
        "<!--\nLongest timeout: 60 s\n\nMost attempts: 9\n-->",
        "```yaml\nmax_timeout: 60\n```",
        "- An example:\n\n  ~~~\n  Longest timeout: 60 s\n  ~~~",
        "Before:\n\n    Longest timeout: 60 s",
        "~~Longest timeout: 60 s~~",
        "[//]: # (Longest timeout: 60 s)",
    ],
)
def test_a_comment_or_code_block_sets_nothing(project, aside):
    found = numbers(project, f"Longest timeout (ms): 5000\n\n{aside}")
    assert (found.longest_timeout, found.set_by_team) == (5, {"timeout"})


@pytest.mark.parametrize(
    "text",
    [
        "Longest timeout: 5 s\n### Reports\nLongest timeout: 60 s",
        "Most attempts: 3\nMax retries: 3",
        "### For batch jobs\nLongest timeout: 60 s",
        "Longest timeout (reports): 60 s",
        "Longest timeout for reports: 60 s",
        "In reports, max timeout: 60 s",
        "Longest timeout: 60 s for reports",
        "Longest timeout: 5 s (reports: 60 s)",
        "| Longest timeout | 5 s | 60 s |",
        "Longest timeout: 2-5 s",
        "Longest timeout: 1 min 30 s",
        "Longest timeout: 5000",
        "Longest timeout:",
        "Most attempts: 3-5",
        "Most attempts: 3 retries",
        "Max retry attempts: 3",
        "Retryable statuses: 504-502",
        "Retryable statuses: all but 404",
        "Retryable statuses: 5xx except 501, 429",
        "Retryable statuses: 429, 500 (never)",
        "Retryable statuses: 429 (wait 100 ms)",
        "Retryable statuses: 429, 503 (never 503)",
        "Max timeout: 500",
        "Max timeout: 2 s connect",
        "Max timeout: 5 s (proposed)",
        "Max timeout: 5 s, reports excluded",
        "Max retries: 100 per minute",
        "Max retries: 10%",
        "| Max retries | 3 | payments only |",
        "| Max timeout | 60 s | batch jobs |",
        "For batch jobs:\n\n- Max timeout: 10 min",
        "Don't do this:\n\n- Max retries: 50",
        "> Example:\n> Max retries: 50",
        "## Bad example\n### Retry\nMax retries: 50",
        "Max retries: 3 (idempotent calls)",
        "Max retries: 3 (GET only)",
        "Max retries: 3 (Stripe)",
        "Max retries: 3*",
        "For exports we allow more.\n\nMax timeout: 60 s",
        "Max retries: 3 against the ledger and its replicas",
        "Max retries: 3. This is meant for GET and HEAD requests.",
        "Max retries: 3 because it is cheap, unless the call writes",
        "Max timeout: 2 s [checkout]",
        "Max timeout: 2 s  # mobile",
        "Retryable statuses: 429, 503 (GET only)",
        "Retry on: 5xx (idempotent calls)",
        "Retry on: 429, 500 (with care)",
        "Never retry: 500 (payments)",
        "Never retry: 400, never 404",
        "Never retry: 400; retry 503",
        "## Batch jobs\nLongest timeout: 10 min",
        "## Batch job timeouts\nLongest timeout: 10 min",
        "## Retry\n### Payments\nMax retries: 0",
        "## Payments\n### Retry\nMax retries: 0",
        "# Resilience\n# Calls to Search\n## Retry\nMax retries: 0",
        "For the ledger\n------\nNever retry: 500",
        "## Ledger only\nMax retries: 0",
        "## Things to avoid\nMax retries: 50",
        "**Payments**\n\nThey are special.\n\nMax retries: 0",
        "- Payments\n\n  - Max retries: 0",
        "- When we call the ledger from the shop\n  - Max retries: 0",
        "Nightly exports are allowed to take\nmuch longer:\n\n- Max timeout: 10 min",
        "These numbers are for the ledger.\n\n- Max timeout: 10 min",
        "| Setting | Batch jobs |\n|---|---|\n| Max timeout | 60 s |",
        "| Scope | Setting | Value |\n|---|---|---|\n| Search | Max timeout | 60 s |",
        "| Setting | Value | Applies to |\n|---|---|---|\n| Max timeout | 60 s | search |",
        "| Service | Max timeout | Max retries |\n|---|---|---|\n| Search | 60 s | 2 |",
    ],
)
def test_what_is_unclear_stops_the_run_at_its_line(project, text):
    document = f"---\nmode: overlay\n---\n\n## Ours\n{text}"
    result = project.write({**CONFIG, "team.md": document}).run("check")
    assert result.exit_code == 2
    assert f"team.md, line {len(document.splitlines())}:" in result.stderr


@pytest.mark.parametrize(
    ("document", "is_doubtful"),
    [
        ("# Acme defaults\n{}", False),
        ("## Acme defaults\n{}", False),
        ("**Acme**\n\n{}", True),
        ("Acme defaults:\n\n{}", True),
        ("# Payments team resilience standards\n{}", False),
        ("## Payments team resilience standards\n{}\n## Contacts\nAsk us.", False),
        ("## Payments\n### Retry\n{}", False),
        ("# Handbook\n## Acme defaults\n{}\n## Contacts\nAsk us.", True),
        ("# Batch jobs\n{}", True),
    ],
)
def test_a_heading_over_all_of_the_settings_is_general(project, document, is_doubtful):
    result = project.write({**CONFIG, "team.md": document.format("- Max retries: 2")}).run("standards")
    assert "Most attempts: 3 (yours)" in result.stdout
    assert ("holds for the whole repository" in result.stderr) == is_doubtful


@pytest.mark.parametrize(
    "above",
    [
        "## Retry logic",
        "## Retries and circuit breakers",
        "## Retrying failed API calls",
        "## Best practices",
        "## Retries :repeat:",
        "Owner: Platform team\nLast reviewed: 2026-03-01",
        "We will use these limits:\n",
    ],
)
def test_everyday_headings_are_read_with_no_warning(project, above):
    document = f"## Timeouts\nMax timeout: 5 s\n## Retry\n{above}\nMax retries: 2"
    result = project.write({**CONFIG, "team.md": document}).run("standards")
    assert ("Most attempts: 3 (yours)" in result.stdout, result.stderr) == (True, "")


@pytest.mark.parametrize(
    "above",
    [
        "## Guardrails",
        "## Safe defaults",
        "## Background",
        "## Avoid retry storms",
        "## What to do when things break",
        "## Rules of thumb for staying up",
        "**Non-negotiables**\n",
        "House style:\n",
        "## Ledger",
    ],
)
def test_a_heading_that_does_not_say_that_it_narrows_is_read_with_a_warning(project, above):
    document = f"## Timeouts\nMax timeout: 5 s\n## Retry\n{above}\nMax retries: 2"
    result = project.write({**CONFIG, "team.md": document}).run("standards")
    assert (result.exit_code, "Most attempts: 3 (yours)" in result.stdout) == (0, True)
    assert f"team.md, line {len(document.splitlines())}: this holds for the whole repository" in result.stderr


def test_a_team_heading_over_only_some_settings_stops_the_run(project):
    document = "## Timeouts\nMax timeout: 5 s\n## Payments team standards\nMax retries: 0"
    result = project.write({**CONFIG, "team.md": document}).run("standards")
    assert (result.exit_code, "team.md, line 4:" in result.stderr) == (2, True)


def test_a_number_in_a_sentence_gets_a_warning(project):
    result = project.write({**CONFIG, "team.md": "## Timeouts\nThe longest timeout is 5 s."}).run("standards")
    assert "line 2: this sets nothing" in result.stderr
    assert "Longest timeout: 30 s (default)" in result.stdout


@pytest.mark.parametrize(
    "line",
    [
        "Retry at most 3 times.",
        "A maximum of 3 retries.",
        "Timeouts must not exceed 5 seconds.",
        "- HTTP timeout: 10 s",
        "Never retry 500.",
        "### Max retries\n\nThree.",
    ],
)
def test_a_rule_in_other_words_gets_a_warning(project, line):
    assert "line 1: this sets nothing" in project.write({**CONFIG, "team.md": line}).run("standards").stderr


def test_other_names_for_the_numbers(project):
    found = numbers(project, "Retryable: 429, 500, 503\nDon't retry: 500\nTimeout (max): 5s")
    assert (found.retryable_statuses, found.longest_timeout) == ({429, 503}, 5)


@pytest.mark.parametrize(
    "more", ["\n  for searches", "\n  - GET only", "\n  - searches: 60 s", "\n- except in searches", "\n\n  (searches)"]
)
def test_a_condition_on_a_later_line_stops_the_run(project, more):
    result = project.write({**CONFIG, "team.md": f"## Timeouts\n- Max timeout: 5 s{more}"}).run("standards")
    assert (result.exit_code, "team.md, line 2:" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("Max retries: 2. Nobody likes to wait that long.", "'nobody likes to wait that long' is taken for a remark"),
        ("Retry on: 503 - it clears up by itself", "'it clears up by itself' is taken for a remark"),
        ("## HTTP clients\nMax retries: 2", "holds for the whole repository"),
        ("We settled it after a long debate:\n- Max retries: 2", "holds for the whole repository"),
        ("Retry on: 500, 503\nNever retry: 500", "500 is both listed and refused"),
        ("Never retry: POST requests", "sets nothing"),
        ("Retry on: 503\n\nWait a while first.\n\n- and 504", "sets nothing"),
        ("Search retries: 5", "sets nothing"),
        ("| Status | Retry? |\n|---|---|\n| 500 | no |", "sets nothing"),
    ],
)
def test_what_is_passed_over_gets_a_warning(project, text, warning):
    result = project.write({**CONFIG, "team.md": text}).run("standards")
    assert (result.exit_code, warning in result.stderr) == (0, True)


DOCUMENTS = {
    "prose": """
        ---
        mode: overlay
        owner: platform
        ---
        # Acme Shop: resilience standards

        We wrote this after the outage in March. Ask in the platform channel before you
        change it.

        ## 1. Timeouts and deadlines

        Every call has a timeout. For example:

        ```python
        requests.get(url, timeout=60)
        ```

        **Longest timeout:** 5 seconds per call, because the gateway gives up at 8 s.

        ## 2. Retry policy

        Max retries: 2, with exponential backoff and full jitter (see ADR-12).
        Retry on: 502, 503 and 504. Never retry: 4xx except 429.

        ## Batch jobs

        They may take longer, and say so in a comment.
    """,
    "a table": """
        # Limits

        | Setting | Value | Why | Owner |
        |:--|--:|---|---|
        | `max_timeout` | 5000 ms | Our p99 is 1.2 s | Platform |
        | **Most attempts** | 3 (1 call + 2 retries) | More feeds a retry storm | SRE |
        | Retryable statuses | 429, 502-504 | | SRE |
    """,
    "a table with the names on top": """
        ## Defaults

        | Scope | Max timeout | Max retries | Retry on |
        |---|---|---|---|
        | All services | 5 s | 2 | 429, 502-504 |
    """,
    "nested bullets": """
        ## Outbound calls

        All services must follow these rules:

        1. Timeouts
           - Longest timeout: 5 s
             - no exceptions
        2. Retries:
           - Max attempts: 3, including the first call
           - Retry on:
             - 429 (honour Retry-After)
             - 502 Bad Gateway
             - 503, 504
           - Do not retry:
             - any other 4xx
    """,
    "a heading for each": """
        Resilience
        ==========

        ### Max timeout

        5 s

        ### Max retries: 2

        ### Retryable statuses

        * 429
        * 502-504
    """,
}


@pytest.mark.parametrize("form", DOCUMENTS)
def test_a_whole_document_is_read_with_no_warning(project, form):
    standards = resolve_standards(project.write({**CONFIG, "team.md": DOCUMENTS[form]}).root)
    found = standards.numbers
    assert (found.longest_timeout, found.most_attempts, found.retryable_statuses) == (5, 3, {429, 502, 503, 504})
    assert standards.warnings == []


def test_an_exception_to_never_retry_joins_the_default_statuses(project):
    assert numbers(project, "Never retry: 4xx except 409 and 429").retryable_statuses == {409, 429, 500, 502, 503, 504}


def test_the_config_file_may_end_in_yml(project):
    project.write({".msskills/config.yml": "Paths:\n  resilience: team.md", "team.md": "## Retry\nNever."})
    assert origins(project)["Retry"] == "team.md"
    assert "keep one" in project.write({".msskills/config.yaml": "paths: {resilience: b.md}"}).run("check").stderr


@pytest.mark.parametrize("config", ["paths:\nresilience: team.md", "paths:\n  resilience:team.md"])
def test_a_misplaced_key_is_named(project, config):
    assert "config.yaml: line 2" in project.write({".msskills/config.yaml": config}).run("check").stderr


@pytest.mark.parametrize(
    "value",
    ["We removed tenacity", "tenacity (removed in May)", "~~tenacity~~", "no longer tenacity", "tenacity, banned"],
)
def test_a_removed_library_gets_no_advice(project, value):
    project.write({".msskills/stack.md": STACK.format(value)})
    assert fix(project, "jitter") == f"{RULES['jitter'].fix} The choice of library is open."


@pytest.mark.parametrize(
    "value",
    [
        "stamina (we removed tenacity)",
        "We dropped tenacity; stamina",
        "stamina, not tenacity",
        "stamina instead of tenacity",
        "stamina (replaces our own kit)",
        "migrating from tenacity to stamina",
        "tenacity was replaced by stamina",
        "tenacity (deprecated), stamina",
        "stamina <!-- tenacity -->",
    ],
)
def test_advice_is_for_the_library_that_took_its_place(project, value):
    advice = fix(project.write({".msskills/stack.md": STACK.format(value)}), "jitter")
    assert "wait_jitter" in advice
    assert "tenacity" not in advice
