"""Sagas: work that spans services, as steps that are all done or else all undone.

A saga is one row (`_records.py`), which holds its plan and its history. `_machine.py` decides from those what comes
next. While a saga is under way it has one message in the queue, and the worker that leases that message runs its steps
(`_runner.py`). To pause for a retry, a sleep or a signal, the worker replaces the message with one that is due later.
`_signals.py` ends a wait early, and `_registry.py` is what callers and operators use.
"""
