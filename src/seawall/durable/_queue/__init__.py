"""The queue, as SQL: every change that a message's row goes through.

A publisher writes a row to the outbox. `dispatch.py` copies it to each subscription, `claims.py` leases it to a worker,
and `settling.py` records how its delivery ended. `poll_cycle.py` runs those steps for one worker.
"""
