import json

import pytest

from tests.support.docs import example

SCRIPT = "import requests\nif __name__ == '__main__':\n    requests.get('https://a.example/')\n"
PAYMENT = """
    import stripe, tenacity
    from fastapi import FastAPI

    app = FastAPI()

    @app.post("/pay")
    @tenacity.retry(stop=tenacity.stop_after_attempt(3))
    def pay():
        stripe.Charge.create(amount=1)
"""


def test_a_repeated_payment_comes_before_a_scripts_timeout(project):
    text = project.write({"a_script.py": SCRIPT, "web.py": PAYMENT}).run("check").stdout
    headings = [line for line in text.splitlines() if ": defect [" in line]
    assert "[retry-safety]" in headings[0]
    assert headings[-1].startswith("a_script.py")


def test_one_client_is_one_group_in_text_and_a_finding_for_each_site_in_json(project):
    calls = "".join(f"def get_{n}():\n    return session.get('/{n}')\n" for n in range(40))
    project.write({"app.py": f"import requests\nsession = requests.Session()\n{calls}"})
    text = project.run("check").stdout
    assert text.count(": defect [") == 1
    assert "(app.py:2), shared by 40 places" in text
    assert "app.py:82" in project.run("check", "--all").stdout
    findings = json.loads(project.run("check", "--format", "json").stdout)["findings"]
    assert sum(each["level"] == "defect" for each in findings) == 40


def test_a_long_report_is_cut_to_two_screens_and_says_how_to_see_the_rest(project):
    calls = "".join(f"def get_{n}():\n    return requests.get('https://host{n}.example/')\n" for n in range(60))
    text = project.write({"app.py": f"import requests\n{calls}", "web.py": PAYMENT}).run("check").stdout
    assert len(text.splitlines()) <= 100
    assert "57 [timeout]" in text
    assert "--all" in text
    assert project.run("check", "--all").stdout.count("defect [timeout]") == 60


def test_a_pass_is_one_line_that_states_the_protection(project):
    [line] = project.write({"billing.py": example("check.md", "billing.py")}).run("check").stdout.splitlines()
    assert line == (
        "Passes resilience: billing: timeout 0.5 s; retry Seawall, 3 attempts, jittered wait; breaker Seawall; "
        "fallback Seawall's Fallback."
    )


def test_a_pass_claims_no_protection_that_is_missing(project):
    source = "import requests\nrequests.get('https://a.example/')  # seawall: ignore[timeout, breaker] a nightly job"
    text = project.write({"app.py": source}).run("check").stdout
    assert "timeout none; retry none seen; breaker none seen; fallback none seen. Accepted by a comment: 2." in text


@pytest.mark.parametrize(
    "files", [{}, {"a.py": "x = 1", "b.py": "("}, {"a.py": SCRIPT.replace("/')", "/', timeout=1)")}]
)
def test_no_code_an_unread_file_or_a_review_is_no_pass(project, files):
    assert "Passes" not in project.write(files).run("check").stdout


@pytest.mark.parametrize("options", [[], ["--format", "json"], ["--write-baseline"]])
def test_strict_fails_when_a_file_was_skipped(project, options):
    assert project.write({"a.py": "x = 1"}).run("check", "--strict", *options).exit_code == 0
    assert project.write({"b.py": "("}).run("check", *options).exit_code == 0
    assert project.run("check", "--strict", *options).exit_code == 1


SECRETS = '''\
import os, requests, subprocess, redis
TOKEN = "hunter"
requests.get(url, headers={"Authorization": "sk_live_hunter", "X-Custom": f"{user}:hunter"})
requests.get(url, cookies={"session": "hunter"}, params={"key": "hunter"})  # password: hunter
requests.get(url, params=[("k", "hunter")], json={"pin": {"new": ["hunter"]}})
requests.get(f"https://{user}:hunter@a.example/?code=hunter&page={page}")
requests.get("https://a.example/bot1234:AAhunter4xQ9z-Lm3Kq7/send")
requests.get(url, auth=Signer("hunter"), cert=os.getenv("CERT", "hunter"), password="/hunter")
requests.post(
    url,
    headers={"X-Key":
        "hunter" "hunter"},
    data="""
    hunter
    """,
)
subprocess.run(["mysql", "--password", "hunter"]).stdout
subprocess.run("curl -u me:hunter x && mysql -phunter", shell=True).stdout
redis.Redis("cache", 6379, 0, "hunter")
'''
MANIFEST = """
    containers:
      - name: shop
        livenessProbe: {httpGet: {path: /up, port: 80, httpHeaders: [{name: X-Probe, value: hunter}]}}
        readinessProbe: {httpGet: {path: /up, port: 80, httpHeaders: [{name: X-Probe, value: hunter}]}}
"""


@pytest.mark.parametrize(
    "options",
    ["--all", "--format json", "--format sarif", "--format github", "--preview --timeout 5", "--fix --timeout 5"],
)
def test_no_output_has_a_secret(project, options):
    project.write({"broken.yaml": "livenessProbe: {}\npassword: *hunter"})
    output = project.write({"app.py": SECRETS, "shop.yaml": MANIFEST}).run("check", *options.split()).output
    assert "app.py" in output
    assert "hunter" not in output
    assert (project.root / "app.py").read_text().count("hunter") == SECRETS.count("hunter")


def test_a_pass_claims_no_fallback_that_a_call_lacks(project):
    second = "\n@billing.protect(idempotent=True{})\nasync def plans():\n    return await {}\n"
    source = example("check.md", "billing.py")
    text = project.write({"a.py": source + second.format("", "client.get('/plans')")}).run("check").stdout
    assert "fallback none seen; Seawall's Fallback." in text
    bare = "import seawall\nbilling = seawall.Dependency('billing', timeout=1)\n"
    with_one = second.format(", fallback=seawall.Fallback(default=[])", "work()").replace("plans", "offers")
    text = project.write({"a.py": bare + second.format(", fallback=None", "work()") + with_one}).run("check").stdout
    assert "fallback none seen; Seawall's Fallback." in text


def test_a_breaker_that_is_switched_off_is_no_pass(project):
    source = "import seawall\nd = seawall.Dependency('d', timeout=1, breaker=None)\n"
    text = project.write({"a.py": source + "@d.protect(idempotent=True)\nasync def f(): await work()"}).run("check")
    assert "To review [breaker]" in text.stdout
