"""A driver that is written in C blocks a whole gevent or eventlet worker. Its statements still end on time."""

import subprocess
import sys
from pathlib import Path

import pytest
import sqlalchemy as sa

from tests.sql.conftest import SLOW, kept_database


@pytest.mark.parametrize("library", ["gevent", "eventlet"])
def test_a_statement_ends_with_its_deadline(library, tmp_path):
    command = [sys.executable, "-P", Path(__file__).with_name("green.py"), library]
    for driver in ("psycopg2", "psycopg"):
        url = sa.make_url(kept_database("postgresql")[0]).set(drivername=f"postgresql+{driver}")
        command += [url.render_as_string(hide_password=False), SLOW["postgresql"]]
    command += [f"sqlite:///{tmp_path}/test.db", SLOW["sqlite"]]
    done = subprocess.run(command, capture_output=True, text=True, timeout=25)
    assert done.returncode == 0, done.stderr
