"""A model of the queue's protocol for one ordering key, and an explorer that tries every interleaving of it.

Each step is one SQL statement under READ COMMITTED. A transaction's writes are hidden until it commits, and it holds
its row locks until then. At any moment a lease may run out while its worker goes on, a worker may die, and a handler
may fail. A failed message is retried or discarded.

The row locks are PostgreSQL's four. MariaDB has only the stronger of each pair, and so allows fewer interleavings.
The model leaves out delays, batch handlers, and the handlers that write nothing in their transaction. With one key,
it cannot show a deadlock between two. The database undoes one of the cycles then, and its worker tries again.

`rules` says which of the protocol's safeguards are in force, so that a test can show that each is needed.
"""

from collections import defaultdict, deque
from itertools import pairwise
from typing import NamedTuple

NEW, HEAD, BEHIND = "new", "head", "behind"

RULES = frozenset(
    {
        "no overtaking in the outbox",
        "no overtaking of a new row",
        "lease at once only when caught up",
        "one head",
        "lock the head to get behind it",
        "find the successor under the lock",
        "check the lease to commit",
        "write a deduplication record",
    }
)


class Setting(NamedTuple):
    """`ids` has each message's id, in the order of publishing. An id that comes again is a copy."""

    ids: str
    workers: int = 2
    faults: int = 1
    publishers_take_turns: bool = True
    rules: frozenset = RULES


class Row(NamedTuple):
    message: int
    place: str
    lease: int | None = None


class Worker(NamedTuple):
    step: str = "idle"
    row: int | None = None  # the row that its transaction is about
    seen: object = None  # what its last statement read
    exclusive: frozenset = frozenset()  # FOR UPDATE
    claimed: frozenset = frozenset()  # FOR NO KEY UPDATE
    shared: frozenset = frozenset()  # FOR SHARE
    kept: frozenset = frozenset()  # FOR KEY SHARE, which only FOR UPDATE conflicts with
    writes: tuple = ()  # each a message and its new row, or None to delete it
    job: tuple = ()  # the leased head, and the rows that follow it
    done: int = 0


class State(NamedTuple):
    unpublished: tuple
    outbox: tuple
    queue: tuple
    effects: tuple  # of ids. Each has committed together with its deduplication record
    workers: tuple
    faults: int
    discarded: frozenset = frozenset()  # the ids of dead letters that an operator has discarded


class Violation(AssertionError):
    pass


def explore(setting):
    """Returns the number of states. Raises `Violation` if one is wrong, or if the work cannot be finished from one."""
    start = State(tuple(range(len(setting.ids))), (), (), (), (Worker(),) * setting.workers, setting.faults)
    sources, unexplored, finished = defaultdict(list, {start: []}), deque([start]), []
    while unexplored:
        state = unexplored.pop()
        check(setting, state)
        if not (state.unpublished or state.outbox or state.queue):
            finished.append(state)
            continue
        for successor in successors(setting, state):
            if successor not in sources:
                unexplored.append(successor)
            sources[successor].append(state)
    can_finish = set(finished)
    while finished:
        new = set(sources[finished.pop()]) - can_finish
        can_finish |= new
        finished += new
    if len(can_finish) < len(sources):
        raise Violation(f"stuck: {next(state for state in sources if state not in can_finish)}")
    return len(sources)


def check(setting, state):
    places = [row.place for row in state.queue]
    waiting = {setting.ids[each] for each in (*state.unpublished, *state.outbox, *(row.message for row in state.queue))}
    kept = [id for id in dict.fromkeys(setting.ids) if id in state.effects or id not in state.discarded]
    # A copy of a discarded message may be handled in its own, later turn.
    copied = {id for id in state.discarded if setting.ids.count(id) > 1}
    handled, in_order = ([id for id in ids if id not in copied] for ids in (state.effects, kept))
    faults = {
        "doubled": len(set(state.effects)) < len(state.effects),
        "reordered": setting.publishers_take_turns and handled != in_order[: len(handled)],
        "lost": waiting | set(state.effects) | state.discarded != set(setting.ids),
        "two heads": places.count(HEAD) > 1,
        "left behind no head": BEHIND in places and HEAD not in places,
    }
    for fault in filter(faults.get, faults):
        raise Violation(f"{fault}: {state}")


def successors(setting, state):
    for message in state.unpublished[: 1 if setting.publishers_take_turns else None]:
        unpublished = tuple(each for each in state.unpublished if each != message)
        yield state._replace(unpublished=unpublished, outbox=tuple(sorted((*state.outbox, message))))
    for number, worker in enumerate(state.workers):
        turn = Turn(setting, state, number)
        yield from getattr(turn, worker.step)()
        if state.faults and worker.job:  # without a job, a death is only a rollback before anything was shown
            yield turn.then(Worker())._replace(faults=state.faults - 1)


class Turn:
    """One worker's next statement. Each method is a step, and yields the states that it can lead to."""

    def __init__(self, setting, state, number):
        self.setting, self.state, self.number, self.me = setting, state, number, state.workers[number]
        self.others = state.workers[:number] + state.workers[number + 1 :]
        self.rows = {row.message: row for row in state.queue}
        self.head = next((row for row in state.queue if row.place == HEAD), None)

    def idle(self):
        free = [message for message in self.state.outbox if self.can_lock(("outbox", message))]
        for batch in [*zip(free), *pairwise(free)]:  # any rows, since topics take turns
            locks = frozenset(("outbox", message) for message in batch)
            yield self.go("look_for_older_in_outbox", row=batch[0], exclusive=locks)
        due = [row for row in self.state.queue if row.place != BEHIND and row.lease is None]
        for row in [row for row in due if self.can_claim(row.message)][:1]:
            step = "lease" if row.place == HEAD else "look_for_older_new_row"
            yield self.go(step, row=row.message, claimed=frozenset({row.message}))
        if (head := self.head) and head.lease is not None and self.can_claim(head.message):
            # The lease of a dead worker always runs out. That of a live one does so only as a fault.
            is_alive = head.message in self.state.workers[head.lease].job[:1]
            if self.state.faults >= is_alive:
                recovering = self.go("lock_to_recover", row=head.message, claimed=frozenset({head.message}))
                yield recovering._replace(faults=self.state.faults - is_alive)

    # Dispatch.

    def look_for_older_in_outbox(self):
        batch = self.to_place()
        overtakes = self.obeys("no overtaking in the outbox") and self.state.outbox[: len(batch)] != batch
        yield self.then(Worker()) if overtakes else self.go("take_snapshot")

    def take_snapshot(self):
        has_due = any(row.place == NEW for row in self.state.queue) and self.obeys("lease at once only when caught up")
        yield self.go("copy_to_queue", seen=not has_due)

    def copy_to_queue(self):
        yield self.go("commit", seen=None, writes=tuple((each, Row(each, NEW)) for each in self.to_place()))
        if self.me.seen:
            yield from self.find_head()

    # Claim. From `find_head` on, a dispatch that has caught up takes the same steps.

    def look_for_older_new_row(self):
        first = next(row for row in self.state.queue if row.place == NEW)
        overtakes = self.obeys("no overtaking of a new row") and first.message != self.me.row
        yield self.then(Worker()) if overtakes else self.go("find_head")

    def find_head(self):
        yield self.go("lock_head", seen=self.head.message) if self.head else self.go("lease", seen=None)

    def lock_head(self):
        behind = tuple((each, Row(each, BEHIND)) for each in self.to_place())
        if not self.obeys("lock the head to get behind it"):
            yield self.go("commit", seen=None, writes=behind)
        elif self.me.seen in self.rows and self.can_keep(self.me.seen):
            yield self.go("commit", seen=None, writes=behind, kept=frozenset({self.me.seen}))
        else:
            yield self.then(Worker())

    def lease(self):
        message, *later = self.to_place()
        if self.obeys("one head") and not (self.head and self.head.message == message):
            if self.another_is_making_a_head():
                return  # the unique index makes it wait
            if self.head:
                yield self.then(Worker())
                return
        behind = tuple((each, Row(each, BEHIND)) for each in later)
        yield self.go("commit", seen=None, writes=((message, Row(message, HEAD)), *behind))  # placed ahead of need
        for followers in {(), (*self.behind(), *later)}:
            writes = ((message, Row(message, HEAD, self.number)), *behind)
            yield self.go("commit", seen=None, writes=writes, job=(message, *followers))

    def lock_to_recover(self):
        row = self.me.row
        yield self.go("recover", exclusive=frozenset({row})) if self.can_lock(row) else self.then(Worker())

    def recover(self):
        if self.setting.ids[self.me.row] in self.state.effects:
            yield self.go("remove_head", seen=self.behind())
        else:
            yield self.go("commit", writes=((self.me.row, Row(self.me.row, HEAD)),))

    # The handler's transaction.

    def handle(self):
        me, head = self.me, self.me.job[0]
        if me.done:  # a run may end early
            yield self.go("lock_to_settle")
        if me.done == len(me.job):
            return
        if self.state.faults:  # the handler fails
            yield self.go("lock_to_settle")._replace(faults=self.state.faults - 1)
        if self.can_share(head):
            if self.obeys("check the lease to commit") and not self.has_lease():
                yield self.go("lock_to_settle")
            else:
                yield self.go("commit_effect", shared=frozenset({head}))

    def commit_effect(self):
        id, effects = self.setting.ids[self.me.job[self.me.done]], self.state.effects
        if id not in effects or not self.obeys("write a deduplication record"):
            effects = (*effects, id)
        yield self.go("handle", shared=frozenset(), done=self.me.done + 1)._replace(effects=effects)

    # Settling.

    def lock_to_settle(self):
        me, head = self.me, self.me.job[0]
        seen = me.seen if me.seen is not None else self.behind()
        if not self.can_lock(head):
            if me.seen is None and not self.obeys("find the successor under the lock"):
                yield self.go("lock_to_settle", seen=seen)  # one statement waits for the lock, with its old snapshot
        elif not self.has_lease():
            yield self.then(Worker())
        elif not me.done:
            yield self.go("commit", exclusive=frozenset({head}), writes=((head, Row(head, HEAD)),), job=(), seen=None)
            discarding = self.go("remove_head", row=head, exclusive=frozenset({head}), job=(), seen=seen)
            yield discarding._replace(discarded=self.state.discarded | {self.setting.ids[head]})
        else:
            passed = tuple((message, None) for message in me.job[1 : me.done])
            yield self.go("remove_head", row=head, exclusive=frozenset({head}), writes=passed, job=(), seen=seen)

    def remove_head(self):
        behind = self.behind() if self.obeys("find the successor under the lock") else self.me.seen
        successor = [message for message in behind if (message, None) not in self.me.writes][:1]
        writes = (*self.me.writes, (self.me.row, None), *((each, Row(each, HEAD)) for each in successor))
        yield self.go("commit", seen=None, writes=writes, exclusive=self.me.exclusive | set(successor))

    def commit(self):
        rows = self.rows | dict(self.me.writes)
        outbox = tuple(each for each in self.state.outbox if ("outbox", each) not in self.me.exclusive)
        state = self.then(Worker("handle", job=self.me.job) if self.me.job else Worker())
        yield state._replace(queue=tuple(filter(None, rows.values())), outbox=outbox)

    # What the steps share.

    def obeys(self, rule):
        assert rule in RULES
        return rule in self.setting.rules

    def to_place(self):
        """A dispatch's batch, or a claim's row."""
        return tuple(each for each in self.state.outbox if ("outbox", each) in self.me.exclusive) or (self.me.row,)

    def behind(self):
        return tuple(row.message for row in self.state.queue if row.place == BEHIND)

    def has_lease(self):
        return self.me.job[0] in self.rows and self.rows[self.me.job[0]].lease == self.number

    def can_keep(self, row):
        return not any(row in other.exclusive for other in self.others)

    def can_share(self, row):
        return self.can_keep(row) and not any(row in other.claimed for other in self.others)

    def can_claim(self, row):
        return self.can_share(row) and not any(row in other.shared for other in self.others)

    def can_lock(self, row):
        return self.can_claim(row) and not any(row in other.kept for other in self.others)

    def another_is_making_a_head(self):
        return any(row and row.place == HEAD for other in self.others for _, row in other.writes)

    def go(self, step, **changes):
        return self.then(self.me._replace(step=step, **changes))

    def then(self, worker):
        workers = self.state.workers
        return self.state._replace(workers=(*workers[: self.number], worker, *workers[self.number + 1 :]))
