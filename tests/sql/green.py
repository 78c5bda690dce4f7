"""A program for `test_greenlets.py`. Under gevent or eventlet, it runs a slow statement on each of the URLs given."""

# ruff: noqa: E402

import importlib
import sys

library, *pairs = sys.argv[1:]
if library == "gevent":
    importlib.import_module("gevent.monkey").patch_all()
else:
    importlib.import_module("eventlet").monkey_patch()

import sqlalchemy as sa

import seawall
import seawall.sqlalchemy

for url, slow in zip(pairs[::2], pairs[1::2], strict=True):
    engine = seawall.sqlalchemy.protect(sa.create_engine(url), seawall.Dependency(url.partition(":")[0], timeout=20))
    with engine.connect() as connection:
        try:
            with seawall.deadline(0.1):
                connection.exec_driver_sql(slow).all()
        except seawall.DeadlineExceeded:
            connection.rollback()
        else:
            sys.exit(f"{engine.driver} outlasted its deadline")
        assert connection.exec_driver_sql("SELECT 1").scalar() == 1
