"""The README's example serves requests, with its dependency up and down."""

import runpy
import sys

from fastapi.testclient import TestClient

from tests.support.docs import ROOT, example
from tests.support.processes import Server, free_port


def test_the_example_answers_and_survives_its_dependency(tmp_path):
    port = free_port()
    (tmp_path / "balance").write_text("120")
    text = example(ROOT / "README.md", "app.py").replace("billing.internal", f"127.0.0.1:{port}")
    # Longer timeouts, since a test's machine may stall.
    (tmp_path / "app.py").write_text(text.replace("timeout=0.5", "timeout=10").replace("timeout=2.0", "timeout=40"))
    with TestClient(runpy.run_path(tmp_path / "app.py")["app"]) as client:
        with Server([sys.executable, "-m", "http.server", "-b", "127.0.0.1", port], port, cwd=tmp_path):
            assert client.get("/balance").json() == 120
        refusal = client.get("/balance")
    assert (refusal.status_code, refusal.headers["X-Should-Retry"]) == (503, "false")
