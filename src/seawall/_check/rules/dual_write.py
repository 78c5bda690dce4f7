"""Check 11: a change and the message about it are committed together."""

import ast
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import replace

from seawall._check.model.codebase import Codebase
from seawall._check.model.deliveries import is_deferred, is_likely, is_switched_off
from seawall._check.model.entries import is_one_off_task, is_relay, is_task, queued_by
from seawall._check.model.intent import is_best_effort, is_periodic, is_sender, is_tried_later, makes_up_for_losses
from seawall._check.model.outbound import Reach
from seawall._check.model.scopes import LexicalScope, scope_of
from seawall._check.model.summaries import Chain
from seawall._check.model.syntax import (
    LOOPS,
    always_exits,
    ancestors,
    argument,
    can_both_run,
    dotted,
    enclosing,
    find,
    last_name,
    mentions,
    quoted,
    receiver,
    start,
)
from seawall._check.model.transactions import has_atomic_requests, transactions
from seawall._check.rules.contract import RuleVerdict, rule
from seawall._check.rules.remote_writes import remote_writes
from seawall._check.rules.write_pairs import (
    NEARBY,
    belong_together,
    is_incidental,
    marks_as_sent,
    share_subject,
    unsaved_change,
    writes_around,
)

_AFTER_COMMIT = "The publish waits for the commit, but a crash between the two loses it."
_SENDS = r"(^|_)(send|publish|notify|enqueue|queue|dispatch|emit|trigger|schedule)(_|$)"
_OPENING_STATEMENTS = 4
_INTO_OUTBOX = ("publish", "apublish", "send", "asend", "send_task")


@rule(
    "dual-write",
    check="No dual write",
    section="Transactional outbox",
    why="If the process or the broker fails between the two steps, the database and the message disagree for good.",
    fix="Write the message to an outbox table in the same transaction, and let a relay publish it.",
    bad="""
        import redis

        events = redis.Redis(socket_timeout=1)

        def pay(session, order):
            order.paid = True
            session.commit()
            events.publish("order.paid", order.id)
    """,
    good="""
        from seawall.durable import Store

        store = Store("sqlite:///shop.db")

        def pay(session, order):
            order.paid = True
            store.publish(session, "order.paid", {"id": order.id})
            session.commit()
    """,
)
def dual_write(code: Codebase) -> Iterator[RuleVerdict]:
    swept = _queued_again(code)
    yield from remote_writes(code)
    for verdict in (*_verdicts(code), *_before_commit(code)):
        if (
            verdict.level == "defect"
            and verdict.about
            and not swept.isdisjoint(queued_by(verdict.about.outbound.call, code.reader))
        ):
            message = "A publish is apart from the commit, but a periodic job may queue a lost task again."
            yield replace(verdict, level="review", message=message)
            continue
        if (
            verdict.level == "defect"
            and isinstance(verdict.at, ast.Call)
            and (doubt := _doubt(verdict.at, code) or (verdict.about and _doubt(verdict.about.outbound.call, code)))
        ):
            yield replace(verdict, level="review", message=f"A publish is apart from the commit, but {doubt}.")
        else:
            yield verdict


def _queued_again(code: Codebase) -> set[LexicalScope]:
    """The tasks that a periodic one queues for rows that were left behind."""
    jobs = (
        each for each in code.scopes if is_task(each) and not is_one_off_task(each) and makes_up_for_losses(each.name)
    )
    reaches = (reach for job in jobs for reach in code.outbounds.reached(job.node.body) if reach.hops <= 2)
    return {
        task for reach in reaches if reach.outbound.publishes for task in queued_by(reach.outbound.call, code.reader)
    }


def _doubt(publish: ast.Call, code: Codebase) -> str:
    sent = publish.args[0] if last_name(publish) in ("on_commit", "send_task") and publish.args else publish
    if isinstance(sent, ast.Call) and last_name(sent) == "partial" and sent.args:
        sent = sent.args[0]
    names, sender = dotted(sent).split(".")[-2:], scope_of(publish)
    if is_best_effort(*names) or "heartbeat" in sender.name:
        return "the message may be best effort"
    if is_task(sender) and names[0] in (sender.name, "self") and names[-1] in ("delay", "apply_async"):
        return "the task only queues its own next round"
    if any(map(is_periodic, [*names, sender.name])) or is_tried_later(enclosing(publish, ast.Try) or publish):
        return "a later run may make up for a lost one"
    return _doubt_about_task(publish, code)


def _doubt_about_task(publish: ast.Call, code: Codebase) -> str:
    """A schedule makes up for a task that is lost after the commit, and a look at the row for one sent before it."""
    writes = writes_around(publish, code)
    is_committed = [start(each) < start(publish) and not code.database.is_uncommitted(each, publish) for each in writes]
    is_open = code.database.in_transaction(publish)
    is_delayed = argument(publish, "countdown") or argument(publish, "eta")
    for task in queued_by(publish, code.reader) if writes else ():
        if all(is_committed) and not is_open and task in code.scheduled and not is_one_off_task(task):
            return "a schedule also runs this task"
        if (is_open or not any(is_committed)) and is_delayed and _looks_first(task):
            return "the task waits, and then looks whether it is still wanted"
    return ""


def _looks_first(task: LexicalScope) -> bool:
    """Whether it begins by fetching a row, and leaves on account of what the row holds."""
    opening = task.node.body[:_OPENING_STATEMENTS]
    fetches = (each for each in opening if isinstance(each, ast.Assign) and isinstance(each.value, ast.Call))
    rows = {dotted(each.targets[0]) for each in fetches}
    tests = [each.test for each in opening if isinstance(each, ast.If) and always_exits(each.body, (ast.Return,))]
    return any(dotted(each.value) in rows for each in find(tests, ast.Attribute))


def _verdicts(code: Codebase) -> Iterator[RuleVerdict]:
    publishes = [Reach(each.call, each) for each in code.outbounds.calls if each.publishes]
    hooks = [call for call in code.calls_named("on_commit") if call.args]
    hooked = {function for hook in hooks for function in _run_by(hook.args[0], code)}
    yield from _through_outbox(code)
    pending = deque(publishes)
    seen = {reach.site for reach in pending}
    while pending:  # A function that only publishes is, to its callers, a publish.
        publish = pending.popleft()
        scope, broker = scope_of(publish.site), code.dependency(publish.outbound)
        if _joins_transaction(publish.outbound.call, code) and publish.hops:
            continue
        verdict = (
            RuleVerdict("defect", publish.site, _AFTER_COMMIT, broker) if scope in hooked else _judge(publish, code)
        )
        yield replace(verdict, about=publish, formerly=code.graph.callers.get(scope, ()))
        if _only_publishes(publish, verdict, code):
            callers = [call for call in code.graph.callers.get(scope, []) if call not in seen]
            callers = [call for call in callers if not is_switched_off(publish.site, call, code)]
            seen.update(callers)
            pending += [
                Reach(call, publish.outbound, Chain(publish.site, publish.chain, publish.hops + 1)) for call in callers
            ]
    for hook in hooks:
        deferred = hook.args[0].args[:1] if isinstance(hook.args[0], ast.Call) else hook.args[:1]
        if any(isinstance(each, ast.Attribute) and each.attr in ("delay", "apply_async") for each in deferred):
            tasks = [f.node for each in deferred for f in code.reader.functions(getattr(each, "value", None))]
            yield RuleVerdict("defect", hook, _AFTER_COMMIT, "Celery", cause=next(iter(tasks), None))


def _before_commit(code: Codebase) -> Iterator[RuleVerdict]:
    """A publish that a helper makes while its caller's transaction has uncommitted writes."""
    for transaction in transactions(code):
        for call in transaction.calls:
            reaches = (each for each in code.outbounds.through(call) if each.outbound.publishes)
            near = (each for each in reaches if is_likely(each, code) and not is_deferred(each))
            publish = next((each for each in near if not _joins_transaction(each.outbound.call, code)), None)
            if publish is None or enclosing(call, ast.ExceptHandler):
                continue
            writes = [each for each in writes_around(call, code) if each in transaction.calls]
            if transaction.opened_by == "session":
                writes = [each for each in writes if code.database.is_uncommitted(each, call)]
            if any(code.database.distance(each) in (0, 1) and not is_incidental(each, code) for each in writes):
                message = f"{quoted(call)} publishes apart from the commit of the transaction around it."
                yield RuleVerdict("defect", call, message, code.dependency(publish.outbound), publish)


def _only_publishes(publish: Reach, verdict: RuleVerdict, code: Codebase) -> bool:
    """Whether publishing is what its function is for, as against a step that a larger job takes on the side."""
    function = scope_of(publish.site)
    if not function.is_function or is_relay(function) or enclosing(publish.site, ast.ExceptHandler):
        return False
    if verdict.level != "pass":  # A sender may keep a record of its own.
        return verdict.level == "review" and is_sender(function.name)
    is_short = len(function.node.body) <= 8 and len(find(function.node.body, ast.stmt)) <= 20
    return not code.database.writes_in(function) and (is_short or re.search(_SENDS, function.name) is not None)


def _through_outbox(code: Codebase) -> Iterator[RuleVerdict]:
    for call in code.calls_named(*_INTO_OUTBOX):
        if not re.match(r"seawall\.(durable|django|celery)", code.reader.path(call.func)):
            continue
        block = enclosing(call, (ast.With, ast.AsyncWith))
        is_alone = (
            len(getattr(block, "body", ())) == 1 and code.database.in_transaction(call) and not enclosing(call, LOOPS)
        )
        earlier = [each for each in code.database.writes_in(scope_of(call))[:NEARBY] if start(each) < start(call)]
        if is_alone and any(last_name(each) == "commit" and can_both_run(each, call) for each in earlier):
            yield RuleVerdict("defect", call, "The message has a transaction of its own, after the commit.", "outbox")
        else:
            yield RuleVerdict("pass", call)


def _joins_transaction(publish: ast.Call, code: Codebase) -> bool:
    """Seawall's Celery task class and its backend for Django's tasks use the outbox while a transaction is open."""
    if _is_stored_task(publish, code):
        return True
    outbound = code.outbounds.at.get(publish)
    if (outbound and outbound.library.name != "Celery") or last_name(publish) == "send_task":
        return False
    tasks = code.reader.functions(receiver(publish))
    bases = [argument(each, "base") for task in tasks for each in task.decorators if isinstance(each, ast.Call)]
    named = any(code.reader.path(base) == "seawall.django.celery.Task" for base in bases)
    return named or code.anywhere(r"task_cls\s*=\s*.?seawall\.django\.celery")


def _is_stored_task(publish: ast.Call, code: Codebase) -> bool:
    tasks = code.reader.functions(receiver(publish))
    makers = (code.reader.path(getattr(each, "func", each)) for task in tasks for each in task.decorators)
    is_djangos = any(path in ("django.tasks.task", "django_tasks.task") for path in makers)
    return is_djangos and code.anywhere(r"seawall\.django\.tasks\.Backend")


def _run_by(callback: ast.expr, code: Codebase) -> list[LexicalScope]:
    if isinstance(callback, ast.Lambda):
        return code.reader.targets.get(callback.body, []) if isinstance(callback.body, ast.Call) else []
    return code.reader.functions(callback)


def _judge(reach: Reach, code: Codebase) -> RuleVerdict:
    publish, broker = reach.site, code.dependency(reach.outbound)
    scope, called = scope_of(publish), dotted(publish.func).lstrip(".")
    if is_relay(scope):
        return RuleVerdict("pass", publish)
    deferred = any(last_name(n) == "on_commit" and isinstance(n, ast.Call) for n in ancestors(publish))
    if not deferred and _joins_transaction(publish, code):
        if code.database.in_transaction(publish) or has_atomic_requests(code):
            return RuleVerdict("pass", publish)
        if code.database.writes_in(scope) or scope in code.database.listeners:
            return RuleVerdict(
                "review", publish, "The task goes through the outbox only if a transaction is open.", broker
            )
        return RuleVerdict("pass", publish)
    if deferred or "on_commit" in called:
        return RuleVerdict("defect", publish, _AFTER_COMMIT, broker)
    if scope in code.database.listeners:
        return RuleVerdict(
            "defect", publish, f"`{called}` publishes from a database signal, apart from the commit.", broker
        )
    if any(code.reader.path(each).startswith("django_fsm.transition") for each in scope.decorators):
        return RuleVerdict("defect", publish, f"`{called}` publishes before the new state is saved.", broker)
    writes = writes_around(publish, code)
    if not writes and (change := unsaved_change(publish, code)):
        message = f"`{called}` publishes before the change at line {change.lineno} is committed."
        return RuleVerdict("defect", publish, message, broker)
    if not writes and scope.is_function and not scope.decorators and scope not in code.graph.callers:
        return RuleVerdict("review", publish, "Whether a commit comes before this publish cannot be seen.", broker)
    if not writes or not scope.is_function:
        return RuleVerdict("pass", publish)
    if code.database.in_transaction(publish) and not all(is_incidental(each, code) for each in writes):
        message = f"`{called}` publishes inside a transaction, which may not have committed yet or may roll back."
        return RuleVerdict("defect", publish, message, broker)
    if (branch := enclosing(publish, ast.If)) and all(_stands_apart(call, publish, branch) for call in writes):
        return RuleVerdict(
            "review", publish, "A database write follows this publish; the two may be unrelated.", broker
        )
    if not (writes := [call for call in writes if belong_together(call, publish, code)]):
        return RuleVerdict("review", publish, "A function writes and publishes; the two may be unrelated.", broker)
    is_found_again = any(map(marks_as_sent, writes)) or scope in code.periodic
    if is_found_again and all(start(call) > start(publish) for call in writes):
        return RuleVerdict("review", publish, "A message is recorded after it is sent, so it may go twice.", broker)
    nearest = min(writes, key=lambda call: abs(start(call)[0] - publish.lineno))
    message = f"`{called}` and the database write at line {nearest.lineno} are separate steps."
    return RuleVerdict("defect", publish, message, broker)


def _stands_apart(write: ast.Call, publish: ast.Call, branch: ast.If) -> bool:
    """Whether it comes after the branch, and changes an object of which the branch says nothing."""
    subject = dotted(write).partition(".")[0].lower()
    is_later = write.lineno > (branch.end_lineno or 0)
    is_its_row = mentions(branch, f"^{subject}$") or (last_name(write) == "save" and share_subject(write, publish))
    return is_later and last_name(write) != "commit" and not is_its_row
