import json
from pathlib import Path

import pytest

from tests.support.docs import example

FILE = "seawall-baseline.json"
BAD = "import requests\n\ndef rates():\n    return requests.get('https://rates.example/')\n"
ENTRY = {"path": "app.py", "rule": "timeout", "fingerprint": "ed94fcfbae8e99464914"}
MANIFEST = """
    containers:
      - name: shop
        livenessProbe: {httpGet: {path: /health, port: 80}}
        readinessProbe: {httpGet: {path: /health, port: 80}}
"""


def stored(*entries, version=1):
    return json.dumps({"version": version, "findings": list(entries)})


def accept(project, files):
    assert project.write(files).run("check", "--write-baseline").exit_code == 0


def reported(project, files):
    findings = json.loads(project.write(files).run("check", "--format", "json").stdout)["findings"]
    return [(each["level"], each["line"]) for each in findings if each["rule"] == "timeout"]


def test_it_survives_moved_lines_and_lets_no_new_defect_by(project, monkeypatch):
    accept(project, {"shop/app.py": BAD})
    moved = "# new\n\n" + BAD.replace("get('https://rates.example/')", 'get(\n        "https://rates.example/",\n    )')
    project.write({"shop/app.py": moved})
    monkeypatch.chdir("shop")
    assert project.run("check").exit_code == 0
    assert json.loads(project.run("check", "--format", "json").stdout)["checklist"][0]["status"] == "needs review"
    assert project.run("check", "--no-baseline").exit_code == 1
    assert "1 defect " in project.write({"shop/app.py": moved + "    requests.get('again')"}).run("check").stdout


def test_it_survives_a_line_with_two_defects_being_split(project):
    accept(project, {"app.py": "import requests\nboth = [requests.get(one), requests.get(other)]"})
    assert reported(project, {"app.py": "import requests\nboth = [\nrequests.get(one),\nrequests.get(other)]"}) == []


def test_a_review_does_not_take_an_accepted_defects_entry(project):
    accept(project, {"app.py": "import requests\nrequests.get(url)"})
    longer = "import requests\nrequests.get(url, timeout=600)\nrequests.get(url)"
    assert reported(project, {"app.py": longer}) == [("review", 2)]


@pytest.mark.parametrize("url", ["f'{host}/{page:0{width}}'", "f'{host!r}/{page=}' f'{f\"{size}\"}'"])
def test_it_is_the_same_whether_or_not_the_syntax_had_to_be_restated(project, url):
    source = f"import requests\nrequests.get({url})\n"
    accept(project, {"app.py": source})
    assert reported(project, {"app.py": source + "newer = t'{x}'"}) == []


def test_a_newer_string_has_the_fingerprint_that_a_newer_python_gives_it(project):
    accept(project, {"app.py": "import requests\nrequests.get(f'{row[\"a\"]:>{width}.{digits}f}')"})
    assert reported(project, {"app.py": "import requests\nrequests.get(f'{row['a']:>{width}.{digits}f}')"}) == []


def test_writing_it_for_some_paths_keeps_the_others(project):
    accept(project, {"a/app.py": BAD, "b/app.py": BAD})
    project.run("check", "a", "--write-baseline")
    assert project.run("check").exit_code == 0


def test_writing_it_keeps_the_entries_of_a_skipped_file(project):
    accept(project, {"app.py": BAD})
    accept(project, {"app.py": BAD + "<<<<<<< HEAD"})
    assert reported(project, {"app.py": BAD}) == []


def test_writing_it_drops_what_was_mended(project):
    accept(project, {"app.py": BAD})
    accept(project, {"app.py": "x = 1"})
    assert json.loads((project.root / FILE).read_text()) == json.loads(stored())


def test_version_1_is_written_and_read(project):
    accept(project, {"app.py": BAD})
    assert json.loads((project.root / FILE).read_text()) == json.loads(stored(ENTRY))
    assert json.loads(example("check.md", FILE)) == json.loads(stored(ENTRY))
    assert project.write({FILE: stored(ENTRY)}).run("check").exit_code == 0


@pytest.mark.parametrize(
    ("name", "source", "rule", "fingerprint"),
    [
        (
            "app.py",
            "import requests\nclass A:\n def f(self):\n  requests.get(self.url)",
            "timeout",
            "7a4257ea180142529337",
        ),
        ("app.py", "import requests\nrequests.get(url)\nrequests.get(url)", "timeout", "3f5b63e5506640d54a16"),
        (
            "app.py",
            "import tenacity\n@tenacity.retry(wait=tenacity.wait_fixed(1))\ndef f(): ...",
            "jitter",
            "6b54400d04f554e98adb",
        ),
        (
            "app.py",
            "import requests\nwhile not done:\n try: done = requests.get(u)\n except OSError: pass",
            "jitter",
            "c2506f9843fc230fe1ae",
        ),
        (
            "app.py",
            "import redis\n@app.get('/livez')\ndef alive(): redis.Redis().ping()",
            "probe",
            "c35f0aafb4a8c847ca6e",
        ),
        ("k8s/shop.yaml", MANIFEST, "probe", "f113351145ea212e2ce7"),
    ],
    ids=["method", "second of two", "decorator", "loop", "function", "manifest"],
)
def test_the_fingerprints_of_version_1(project, name, source, rule, fingerprint):
    """Teams have these in their repositories. To change one takes a new version of the file."""
    defects = [each for each in project.write({name: source}).check().defects if each.rule == rule]
    assert defects[-1].fingerprint == fingerprint


def test_a_manifests_entry_does_not_depend_on_the_wording_of_its_finding(project):
    accept(project, {"shop.yaml": MANIFEST})
    assert project.write({"app.py": "from seawall import Health"}).run("check").exit_code == 0
    assert "fails in a drain" in project.run("check", "--no-baseline").stdout


@pytest.mark.parametrize("option", [[], ["--write-baseline"]], ids=["read", "write"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"version": 2, "accepted": {}}', "version 2 baseline, and this Seawall reads version 1; upgrade Seawall"),
        (stored(version=True), "damaged baseline: its version must be a whole number"),
        (stored(version="1"), "its version must be"),
        (stored(version=0), "its version must be"),
        ('{"findings": []}', "its version must be"),
        ("[]", "its version must be"),
        ("", "damaged baseline: line 1"),
        (stored(ENTRY)[:-9], "damaged baseline: line 1"),
        ('{\n"version": 1,\n<<<<<<< HEAD', "damaged baseline: line 3"),
        ("[" * 100_000, "nested too deeply"),
        ('{"version": 1' + "0" * 5000 + "}", "damaged baseline"),
        (b"\xff\xfe{", "not UTF-8"),
        ('{"version": 1}', "no list of findings"),
        ('{"version": 1, "findings": {}}', "no list of findings"),
        (stored(ENTRY, "app.py"), "entry 2 needs a path, a rule and a fingerprint"),
        (stored({**ENTRY, "fingerprint": 7}), "entry 1 needs"),
        (stored({**ENTRY, "fingerprint": "ed94"}), "entry 1 needs"),
        (stored({**ENTRY, "path": None}), "entry 1 needs"),
    ],
    ids=range(18),
)
def test_a_later_or_damaged_one_stops_the_run_and_is_left_alone(project, content, cause, option):
    before = project.write({"app.py": BAD, FILE: content}).root.joinpath(FILE).read_bytes()
    result = project.run("check", *option)
    assert result.exit_code == 2
    assert FILE in result.stderr
    assert cause in result.stderr
    assert (project.root / FILE).read_bytes() == before


def test_one_that_is_named_must_exist(project):
    result = project.write({"app.py": BAD}).run("check", "--baseline", "missing.json")
    assert (result.exit_code, "missing.json" in result.stderr) == (2, True)


def test_one_that_release_0_1_0_wrote_still_accepts_its_defects(project):
    folder = Path(__file__).parent / "release"
    project.write({"app.py": (folder / "app.txt").read_bytes()})
    assert len(project.check().defects) == 7
    assert project.write({FILE: (folder / FILE).read_bytes()}).run("check").exit_code == 0


def test_an_entry_for_a_caller_covers_the_same_dual_write_in_its_helper(project):
    source = """
        from celery import shared_task

        @shared_task
        def send(to): ...

        def invite(session, request):
            {}
            send.delay(request.email)

        def approve(session, request):
            session.add(request)
            session.commit()
            invite(session, request)
    """
    accept(project, {"app.py": source.format("pass")})
    assert len(json.loads((project.root / FILE).read_text())["findings"]) == 1
    assert project.write({"app.py": source.format("session.commit()")}).run("check").exit_code == 0
    project.write({"app.py": source.format("session.commit(); send.delay(request.owner)")})
    assert "1 defect " in project.run("check").stdout


def test_a_fix_does_not_bring_back_an_accepted_defect_on_its_line(project):
    source = """
        import requests, tenacity

        @tenacity.retry(wait=tenacity.wait_fixed(2))
        def rates():
            return requests.get("https://rates.example/", timeout=1)
    """
    accept(project, {"app.py": source})
    entries = json.loads((project.root / FILE).read_text())["findings"]
    project.write({FILE: stored(*(each for each in entries if each["rule"] != "jitter"))})
    result = project.run("check", "--fix")
    assert "Fixed 1 of 1" in result.stdout
    assert result.exit_code == 0
