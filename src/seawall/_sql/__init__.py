"""Puts time limits and a breaker on the work of a SQL connection. The SQLAlchemy and Django adapters share it.

An adapter makes a `ProtectedDatabase` (`database.py`), and hands it each connect, statement, commit and rollback. A
driver cannot be told a deadline, so `runners.py` watches the clock while the driver works. When time is up, it stops
the statement on the server, in the way that `drivers.py` has for that driver. If the server does not answer that
either, the connection is closed.

Work that has committed must never run again. `statements.py` tells from a statement's text whether it commits or
writes, and `commits.py` reports each commit to the protected calls around it. `watching.py` sees the SQL that an
application runs on the driver itself.
"""
