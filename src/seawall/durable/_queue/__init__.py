"""The queue's protocol: the SQL by which workers share messages, keep each key's order and drop copies.

A message moves through four steps, and `poll_cycle.py` does a batch of steps 1, 2 and 4 in one transaction:

1. `dispatch.py` moves it from the outbox to the queue, as one row for each subscription.
2. `claims.py` gives the row its place among the subscription's rows with the same *ordering key*. The first of them is
   the key's *head*, and only a head is leased to a worker. `ordering.py` holds these rules.
3. The worker delivers it. A handler's writes commit with a deduplication record, and only while the lease holds
   (`inbox.py`).
4. `settling.py` deletes the row and makes the next one the head, or schedules a retry (`retries.py`), or leaves the
   row as a dead letter. It also takes back the rows of a worker that has died (`poison.py`).

Workers lock rows, and pass over the rows that others have locked. Three rules keep a key in order all the same:

- A row does not move on while an older row of its key stays behind, in the outbox or among the queue's new rows.
- A key has at most one head. A unique index enforces that.
- A row is put behind a head only while that head is locked, and the head's successor is looked up only under that lock.
  So no row is left waiting behind a head that has gone.

`tests/durable/protocol_model.py` is a model of these rules, which the tests check in every interleaving.
"""
