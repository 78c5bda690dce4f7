import ast
import json
import stat
from textwrap import dedent

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from seawall._check.rules import RULES

GET = "import requests\n\n\ndef rates():\n    return requests.get({})\n"
LOOP = """\
import time

import requests


def rates():
    for attempt in range(3):
        try:
            return requests.get(URL, timeout=1)
        except requests.Timeout:
            time.sleep({})  # Give it a rest.
"""
HIDES = """\
{}import requests


def offers():
    try:
        return requests.get(URL, timeout=1).json()
    except requests.RequestException:{}
"""
LOG = 'warning("A remote call failed in offers: %s", type(error).__name__)'


def fixed(project, source, options=("--timeout", "5")):
    """Whatever is fixed must parse, and a second run must change nothing."""
    file = project.root / "app.py"
    file.write_bytes(source if isinstance(source, bytes) else source.encode())
    assert not project.run("check", "--fix", *options).stderr
    once = file.read_bytes()
    ast.parse(once)
    assert "Fixed 0 of" in project.run("check", "--fix", *options).stdout
    assert file.read_bytes() == once
    return once if isinstance(source, bytes) else once.decode()


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("url", "url, timeout=5"),
        ("'é', params=(a),", "'é', params=(a), timeout=5"),
        ("(url)", "(url), timeout=5"),
        ("\n        url,  # Ours (all).\n    ", "\n        url,  # Ours (all).\n        timeout=5,\n    "),
        ("\n        url  # Ours,\n    ", "\n        url,  # Ours,\n        timeout=5\n    "),
        ("\n        url, verify=False\n    ", "\n        url, verify=False, timeout=5\n    "),
        ("url,\n        verify=False", "url,\n        verify=False, timeout=5"),
    ],
)
def test_a_timeout_follows_the_calls_layout(project, before, after):
    assert fixed(project, GET.format(before)) == GET.format(after)


@settings(max_examples=10, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.sampled_from(["", " ", "\n", "  # a, b)\n", " \\\n"]), min_size=4, max_size=4), st.booleans())
def test_any_layout_gains_just_the_keyword(project, gaps, has_comma):
    source = GET.format("{}({}url){}{comma}{}".format(*gaps, comma="," * has_comma))
    after = fixed(project, source)
    assert ast.dump(ast.parse(after)) == ast.dump(ast.parse(GET.format("url, timeout=5")))
    assert after.count("# a, b)") == source.count("# a, b)")


def test_a_timeout_needs_the_teams_number(project):
    assert fixed(project, GET.format("url"), ()) == GET.format("url")
    project.write({".msskills/config.yaml": "paths: {resilience: a.md}", "a.md": "Longest timeout: 2500 ms"})
    assert fixed(project, GET.format("url"), ()) == GET.format("url, timeout=2.5")
    assert "your standards allow 2.5 s" in project.run("check", "--fix", "--timeout", "9").stderr


@pytest.mark.parametrize("seconds", ["0", "-1", "nan", "inf"])
def test_a_senseless_timeout_is_refused(project, seconds):
    assert project.run("check", "--fix", "--timeout", seconds).exit_code == 2


@pytest.mark.parametrize(
    "body",
    [
        "return requests.get(url, stream=True)",
        "return requests.get(url, timeout=None)",
        "return requests.get(*where)",
        "return subprocess.run(['pg_dump', url], check=True).stdout",
        "async with aiohttp.ClientSession().get(url) as answer:\n        async for line in answer.content: yield line",
        "for each in shop_pb2_grpc.ShopStub(channel).Watch(shop_pb2.Query()): yield each.name",
        "return redis.Redis().get('a'), other.blpop('jobs')",
        "return await asyncio.get_running_loop().run_in_executor(None, requests.get, url)",
        "return f'{requests.get(url)}'",
    ],
)
def test_streams_and_other_doubtful_calls_are_left_alone(project, body):
    source = (
        f"import aiohttp, asyncio, redis, requests, subprocess, shop_pb2, shop_pb2_grpc\nasync def a():\n    {body}"
    )
    assert fixed(project, source) == source
    assert "timeout" in {each.rule for each in project.check().defects}


@pytest.mark.parametrize(
    ("body", "added"),
    [
        ("return await (await aiohttp.ClientSession().get(url)).json()", "timeout=aiohttp.ClientTimeout(total=5)"),
        ("return shop_pb2_grpc.ShopStub(channel).Get(shop_pb2.Query()).name", "timeout=5"),
        ("return redis.Redis().get('a')", "Redis(socket_timeout=5)"),
        ("return psycopg.connect(url)", "connect_timeout=5"),
    ],
)
def test_each_library_gets_its_own_option(project, body, added):
    source = f"import aiohttp, psycopg, redis, shop_pb2, shop_pb2_grpc\nasync def work():\n    {body}\n"
    assert added in fixed(project, source)


def test_the_caller_of_a_wrapper_gives_the_timeout(project):
    source = "import requests\ndef get(url, timeout=None):\n    return requests.get(url, timeout=timeout)\nget(home)\n"
    assert fixed(project, source) == source.replace("get(home)", "get(home, timeout=5)")


def test_a_write_that_would_be_sent_twice_gets_no_timeout(project):
    source = LOOP.format("1").replace("get(URL, timeout=1)", "post(URL)")
    assert "post(URL)" in fixed(project, source)
    assert "timeout=5" in fixed(project, source.replace("URL", "URL, headers={'Idempotency-Key': key}"))


def test_a_sleep_gains_jitter_and_never_gets_shorter(project):
    after = LOOP.format("(2**attempt + 1) * random.uniform(1, 1.5)")
    assert fixed(project, LOOP.format("2**attempt + 1")) == f"import random\n{after}"


def test_an_import_does_not_take_a_name_that_is_in_use(project):
    after = fixed(project, LOOP.format("2") + "random = 4\n")
    assert after.startswith("from random import uniform\n")
    assert "sleep(2 * uniform(1, 1.5))" in after


def test_tenacity_gains_a_wait_that_runs(project):
    pytest.importorskip("tenacity")
    names = {}
    exec(fixed(project, RULES["jitter"].bad), names)
    waits = {names["rates"].retry.wait(None) for _ in range(20)}
    assert len(waits) > 1
    assert all(2 <= wait <= 3 for wait in waits)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("\n        return []", f"\n        logging.getLogger(__name__).{LOG}\n        return []"),
        (" return []  # None.", f"\n        logging.getLogger(__name__).{LOG}\n        return []  # None."),
        ("\n        pass\n    return []", f"\n        logging.getLogger(__name__).{LOG}\n    return []"),
    ],
)
def test_a_swallowed_error_is_logged(project, before, after):
    header = '#!/usr/bin/env python\n"""Offers."""\nfrom __future__ import annotations\n'
    expected = HIDES.format(f"{header}import logging\n", after).replace("Exception:", "Exception as error:")
    assert fixed(project, HIDES.format(header, before)) == expected


def test_every_handler_is_logged_with_the_files_own_logger(project):
    handlers = "\n        return []\n    except requests.ConnectionError:\n        return {}"
    source = HIDES.format("import logging\nlog = logging.getLogger('shop')\n", handlers)
    after = fixed(project, source.replace("RequestException", "Timeout"))
    assert after.count(f"log.{LOG}") == 2


@pytest.mark.parametrize(
    ("header", "encoding", "ending"),
    [("", "utf-8-sig", "\r\n"), ("# coding: latin-1\n", "latin-1", "\n"), ("# \f\u2028\n", "utf-8", "\r")],
)
def test_encoding_and_line_endings_are_kept(project, header, encoding, ending):
    def saved(text):
        return (header + text).rstrip().replace("    ", "\t").replace("\n", ending).encode(encoding)

    before = LOOP.format("2").replace("URL, timeout=1", "'é'")
    after = "import random\n" + LOOP.format("2 * random.uniform(1, 1.5)").replace("URL, timeout=1", "'é', timeout=5")
    assert fixed(project, saved(before)) == saved(after)


def test_newer_syntax_is_kept(project):
    source = GET.format("url").replace("rates()", "rates[T]()") + "type Rates = list[int]\n"
    project.write({"app.py": source}).run("check", "--fix", "--timeout", "5")
    assert (project.root / "app.py").read_text() == source.replace("url", "url, timeout=5")


def test_a_preview_shows_the_change_and_makes_none(project):
    result = project.write({"app.py": GET.format("url")}).run("check", "--fix", "--preview", "--timeout", "5")
    assert "-    return requests.get(url)\n+    return requests.get(url, timeout=5)\n" in result.stdout
    assert (result.exit_code, (project.root / "app.py").read_text()) == (1, GET.format("url"))


def test_the_report_after_a_fix_is_of_what_is_left(project):
    project.write({"app.py": GET.format("url")})
    (project.root / "app.py").chmod(0o750)
    result = project.run("check", "--fix", "--timeout", "5", "--format", "json")
    assert (result.exit_code, [each["rule"] for each in json.loads(result.stdout)["findings"]]) == (0, ["breaker"])
    assert stat.S_IMODE((project.root / "app.py").stat().st_mode) == 0o750


def test_accepted_defects_are_not_fixed(project):
    source = GET.format("url") + "requests.get(other)  # seawall: ignore[timeout] a long download\n"
    project.write({"app.py": source}).run("check", "--write-baseline")
    assert fixed(project, source) == source


def test_a_file_outside_the_repository_is_not_written(project, tmp_path_factory):
    outside = tmp_path_factory.mktemp("outside") / "app.py"
    outside.write_text(GET.format("url"))
    (project.root / "app.py").symlink_to(outside)
    assert "outside the repository" in project.run("check", "--fix", "--timeout", "5").stderr
    assert outside.read_text() == GET.format("url")


@pytest.mark.parametrize("rule", sorted(RULES))
def test_every_defect_shows_its_fix_on_the_users_lines(project, rule):
    source = dedent(RULES[rule].bad)
    for finding in project.write({"app.py": source}).check().defects:
        lines = finding.suggestion.split("\n")
        assert any(line.startswith("+") for line in lines)
        assert any(line[1:].strip() in source for line in lines if not line.startswith("+"))


def test_a_probe_in_a_manifest_gets_a_path_of_its_own(project):
    probe = "{httpGet: {path: /health, port: 80}}"
    manifest = f"containers:\n- name: shop\n  livenessProbe: {probe}\n  readinessProbe: {probe}\n"
    [finding] = project.write({"pod.yaml": manifest}).check().defects
    added = [line[1:].strip() for line in finding.suggestion.split("\n") if line[0] == "+"]
    assert added == ["livenessProbe: {httpGet: {path: PATH_THAT_ONLY_SAYS_ALIVE, port: 80}}"]


@pytest.mark.parametrize(
    ("clause", "logged"),
    [
        ("except OSError:", ": OSError"),
        ("except (OSError, ValueError) as problem:", ": OSError"),
        ("except (OSError):", ""),
        ("except:", ""),
    ],
)
def test_the_added_log_leaves_out_the_address_and_shadows_nothing(project, caplog, monkeypatch, clause, logged):
    def fail(url, timeout):
        raise OSError(f"no answer from {url}")

    source = HIDES.format("URL = 'https://a.example/?key=hunter2'\nerror = []\n", "\n        return []")
    source = source.replace("except requests.RequestException:", clause) + "def other():\n    return error\n"
    monkeypatch.setattr("requests.get", fail)
    exec(fixed(project, source), names := {"__name__": "app"})
    assert names["offers"]() == []
    assert caplog.messages == [f"A remote call failed in offers{logged}"]
    assert "hunter2" not in caplog.text


WAITLESS = LOOP.replace("time.sleep({})  # Give it a rest.", "continue")
DROPS = "import logging, requests\ndef send():\n try:\n  requests.post(u)\n except Exception:\n  logging.error('no')"
RETRIED = "@tenacity.retry(stop=tenacity.stop_after_attempt(3))\ndef {}(): {}\n"
HEADERS = "import requests, tenacity\n" + RETRIED.format("pay", "requests.post('https://a/charges', headers=mine)")
NESTED = "import requests, tenacity\n" + RETRIED.format("one", "requests.get(u)") + RETRIED.format("two", "one()")


@pytest.mark.parametrize(
    ("rule", "source", "added"),
    [
        ("jitter", WAITLESS, "time.sleep(random.uniform(0, SECONDS"),
        ("fire-and-forget", DROPS, "raise  #"),
        ("fire-and-forget", "from django.core import mail\nmail.send_mail(s, fail_silently=True)", "=False)"),
        ("fire-and-forget", RULES["fire-and-forget"].bad, "await asyncio.create_task("),
        ("retry-safety", HEADERS, '{**mine, "Idempotency-Key": KEY_MADE_OUTSIDE_THE_RETRY}'),
        ("nested-retry", NESTED, "stop=stop_after_attempt(1)"),
    ],
    ids=["no wait", "only logged", "silent mail", "detached", "headers", "nested"],
)
def test_a_sketch_is_code_where_it_can_be(project, rule, source, added):
    [finding] = (each for each in project.write({"app.py": source}).check().defects if each.rule == rule)
    [line] = (each[1:].strip() for each in finding.suggestion.split("\n") if each[0] == "+")
    assert added in line
    assert not line.startswith("#")
