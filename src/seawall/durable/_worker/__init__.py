"""The worker: the process that takes messages from the queue and delivers them.

`worker.py` runs one loop. Each turn is a cycle of the queue (`_queue/poll_cycle.py`), which writes down the jobs that
have ended and leases new ones. A *job* is the head of one ordering key, and perhaps the rows behind it.

Each subscription has a `ConsumerRunner` (`runner.py`). It says how much work it has room for, groups its jobs into
*deliveries* (`delivery.py`), and runs `concurrency` of those at once. A delivery is a series of *attempts*, each for
one message or one batch. `verdicts.py` decides what a failed attempt means.

The consumer that makes an attempt is a route to a broker (`relay.py`), a saga, or a handler (`handlers.py`). A handler
runs in a transaction (`transactions.py`), under a runner that enforces its timeout (`handler_runner.py`).

Beside the loop, `ingest.py` takes messages in from a broker, and `maintenance.py` deletes what has expired.
"""
