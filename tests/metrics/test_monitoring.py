"""The alerts and the dashboard, against promtool and against a real Prometheus that scrapes the shop."""

import json
import os
import re
import subprocess
import sys

import httpx2
import pytest
import yaml

from seawall._metrics.catalogue import ALL
from tests.examples.support import free_shop_ports
from tests.metrics.support import run
from tests.support.docs import ROOT, find_page
from tests.support.processes import Server, accepts, free_port, program, wait_until
from tests.support.redis_server import redis_server

FOLDER = ROOT / "monitoring"
RULES = yaml.safe_load((FOLDER / "alerts.yml").read_text())["groups"][0]["rules"]
DASHBOARD = json.loads((FOLDER / "dashboard.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]


def test_the_rules_pass_their_tests():
    command = [program("promtool", package="prometheus"), "test", "rules", FOLDER / "alerts.test.yml"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_each_alert_is_seen_to_fire_and_has_a_runbook_entry():
    cases = yaml.safe_load((FOLDER / "alerts.test.yml").read_text())["tests"]
    fired = {check["alertname"] for case in cases for check in case["alert_rule_test"] if check["exp_alerts"]}
    entries = set(re.findall(r"^### (Seawall\w+)$", find_page("runbook.md").read_text(), re.MULTILINE))
    assert fired == entries == {rule["alert"] for rule in RULES}
    assert all(
        rule["annotations"]["runbook"] == f"docs/guides/operating/runbook.md#{rule['alert'].lower()}" for rule in RULES
    )


def test_every_query_names_only_real_metrics_labels_and_values():
    for query in (*QUERIES, *(rule["expr"] for rule in RULES)):
        for name, selector in re.findall(r"(seawall_\w+)(?:\{(.*?)\})?", query):
            metric = ALL[re.sub("_bucket$|_count$", "", name)]
            for label, values in re.findall(r'(\w+)[=!~]+"([^$"]*)"', selector):
                assert set(values.split("|")) <= set(metric.choices[label]), query


class Shop:
    """The shop, its Redis and its Prometheus, as in the runbook's walk-through."""

    def __init__(self, folder, redis):
        self.port, port = free_shop_ports(), free_port()
        self.variables = {"SHOP_DATA": str(folder), "SHOP_PORT": str(self.port), "SEAWALL_REDIS": redis.url}
        self.command, self.env = [sys.executable, "-m", "examples.shop"], os.environ | self.variables
        config = (FOLDER / "prometheus.yml").read_text().replace("8400", str(self.port)).replace(": 2s", ": 1s")
        (folder / "prometheus.yml").write_text(config)
        # Without its waits, which promtool has tested.
        (folder / "alerts.yml").write_text(re.sub(r" +for: .*\n", "", (FOLDER / "alerts.yml").read_text()))
        options = [f"--config.file={folder}/prometheus.yml", f"--web.listen-address=127.0.0.1:{port}"]
        self.prometheus = Server(
            [program("prometheus", package="prometheus"), *options, f"--storage.tsdb.path={folder}/tsdb"], port
        )
        self.services = Server(self.command, self.port, ready=self.is_up, cwd=ROOT, env=self.env)

    def is_up(self):
        return all(accepts(self.port + number) for number in range(4))

    def do(self, *arguments):
        subprocess.run([*self.command, *arguments], cwd=ROOT, env=self.env, check=True, capture_output=True)

    def query(self, query):
        for variable, value in (("$job", ".*"), ("$dependency", ".*"), ("$__rate_interval", "5m")):
            query = query.replace(variable, value)
        url = f"http://127.0.0.1:{self.prometheus.port}/api/v1/query"
        response = httpx2.get(url, params={"query": query}, timeout=30, trust_env=False)
        assert response.status_code in (200, 503), response.text
        return response.json()["data"]["result"] if response.status_code == 200 else []

    def wait_for(self, query):
        return wait_until(lambda: self.query(query), timeout=60, what=query)


@pytest.fixture
def shop(tmp_path):
    with redis_server(tmp_path) as redis:
        shop = Shop(tmp_path, redis)
        with shop.prometheus, shop.services:
            yield shop


def test_the_shops_troubles_reach_the_alerts_and_every_panel_has_data(shop):
    shop.wait_for("seawall_store_up == 1")
    shop.do("break", "mail")
    shop.do("buy", "2")
    shop.wait_for('seawall_deliveries_total{outcome="dead"} > 0')
    done = run("override", "billing", "open", "--for", "10m", "--reason", "a test", **shop.variables)
    assert (done.returncode, done.stderr) == (0, "")
    shop.wait_for('ALERTS{alertname="SeawallOverrideInForce", dependency="billing", action="open"}')
    shop.wait_for('ALERTS{alertname="SeawallDeadLetters", subscription="receipts", alertstate="firing"}')

    assert len(QUERIES) > 30
    for query in QUERIES:
        shop.wait_for(query)
    for variable in DASHBOARD["templating"]["list"][1:]:
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        assert label in shop.wait_for(selector)[0]["metric"]
