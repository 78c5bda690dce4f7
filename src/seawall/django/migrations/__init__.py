"""A released migration and its SQL never change. A new schema version gets new ones.

`sql/0001_DIALECT.sql` is what `seawall db sql DIALECT` printed for version 1 of the schema. `sql/0002_DIALECT.sql` is
what version 2 printed with `--from 1`, followed by the statement that records the version.
"""
