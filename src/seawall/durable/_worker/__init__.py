"""The worker: the process that takes messages from the queue and delivers them.

`worker.py` polls the queue and gives each leased message to the `ConsumerRunner` of its subscription. The consumer is
a handler (`handlers.py`), a route to a broker (`relay.py`) or a saga. `ingest.py` takes messages in from a broker.
"""
