"""How to bound work on a DB-API connection, free of any ORM.

An adapter makes a `ProtectedDatabase` and hands it each step.
"""
