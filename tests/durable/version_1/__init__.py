"""What commit 92ab8cc left in each database, when its worker was killed in the middle of its work.

Each JSON file holds every row of every table. The handler `books` had messages that were handled, dead, retrying,
leased, committed but not yet removed, and delayed. The saga `order` had one instance in each state. One request had
been answered under the idempotency key `c-1`.
"""

import json
from importlib import resources

import sqlalchemy as sa


def run_script(engine, script):
    with engine.begin() as tx:
        for statement in script.split(";")[:-1]:
            tx.exec_driver_sql(statement)


def make_tables(engine):
    shipped = resources.files("seawall") / "django" / "migrations" / "sql" / f"0001_{engine.name}.sql"
    run_script(engine, shipped.read_text(encoding="utf-8"))


def rows_of(kind):
    return json.loads((resources.files(__name__) / f"{kind}.json").read_text(encoding="utf-8"))


def restore(engine, kind):
    """Make version 1's tables, with the rows. `effects` is left to the caller."""
    make_tables(engine)
    with engine.begin() as tx:
        for name, rows in rows_of(kind).items():
            if rows and name not in ("effects", "seawall_schema"):
                tx.execute(sa.table(name, *map(sa.column, rows[0])).insert(), rows)
        if kind == "postgresql":
            for name in ("seawall_outbox", "seawall_queue"):
                tx.exec_driver_sql(f"SELECT setval('{name}_seq_seq', 1000)")
