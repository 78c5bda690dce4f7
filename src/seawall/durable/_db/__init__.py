"""The store's database: PostgreSQL, MySQL or SQLite.

`schema.py` defines the tables, and `migrations.py` creates and upgrades them. `engines.py` makes engines from the URL
or engine that the application gave. `sql.py` holds the SQL that differs between the three databases.

The store's own work goes through `Database` (`database.py`), on connections apart from the application's. `link.py`
limits how long each such transaction can stay open, so that a dead socket or a frozen process blocks no other worker.
"""
