"""The name that a store makes up for itself when the application gives no `source`.

Receivers drop copies by source and id. Two services with the same default source could choose the same id, and lose a
message. So each such store chooses a name once, and its messages get that name as they leave the outbox.
"""

import uuid

import sqlalchemy as sa

from seawall.durable._db.schema import outbox, own_source
from seawall.durable._message import UNNAMED_SOURCE

_OWN = sa.select(sa.func.min(own_source.c.source)).scalar_subquery()
_UNNAMED = sa.literal_column(f"'{UNNAMED_SOURCE}'", sa.String())

OF_OUTBOX_ROW = sa.case((outbox.c.source == _UNNAMED, sa.func.coalesce(_OWN, outbox.c.source)), else_=outbox.c.source)


def read(connection: sa.Connection) -> str | None:
    source: str | None = connection.scalar(sa.select(_OWN))
    return source


def choose_once(connection: sa.Connection) -> None:
    """Call under the queue's lock."""
    if read(connection) is None:
        connection.execute(sa.insert(own_source).values(source=f"{UNNAMED_SOURCE}/{uuid.uuid4().hex[:16]}"))
