"""The examples in docs/guides/clients/http-clients.md that need a server."""

import runpy

import pytest

from tests.support.docs import example
from tests.support.http_server import reply


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def run(name, url):
        monkeypatch.setenv("BILLING_URL", url)
        (tmp_path / name).write_text(example("http-clients.md", name))
        runpy.run_path(tmp_path / name)
        return capsys.readouterr().out

    return run


def test_paying(run, server, refusing_url):
    server.script(reply(503), reply(200), reply(500))
    assert run("pay.py", server.url) == "charged\n"
    assert run("pay.py", server.url) == "ask billing what happened\n"
    assert run("pay.py", refusing_url) == "not charged\n"


def test_the_other_clients(run, server):
    assert run("others.py", server.url) == "ok\nok\n"
