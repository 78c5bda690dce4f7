"""Check 10: a consumer survives a message that comes twice, and one that always fails."""

import ast
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from seawall._check.model.codebase import Codebase
from seawall._check.model.deliveries import branches, follows_failure, is_likely
from seawall._check.model.entries import ConsumerEntry, queued_by
from seawall._check.model.idempotency_keys import has_key
from seawall._check.model.intent import is_best_effort, is_tried_later
from seawall._check.model.outbound import Reach
from seawall._check.model.retry import FoundRetry
from seawall._check.model.scopes import LexicalScope, scope_of
from seawall._check.model.syntax import (
    always_exits,
    argument,
    can_both_run,
    dotted,
    enclosing,
    find,
    following,
    holds,
    is_constant,
    is_log,
    last_name,
    mentions,
    quoted,
    start,
    words,
)
from seawall._check.rules.contract import Level, RuleVerdict, rule
from seawall._check.rules.lost_messages import stopped_batches, swallowing_webhooks

_MOST_HELPERS, _MOST_WEBHOOK_HELPERS = 30, 10
_DEDUPLICATES = (
    r"idempoten|dedup|duplicate|already|processed|^seen|_seen|inbox|^setnx$|^nx$|on.conflict|or.ignore|insert.ignore"
    r"|integrityerror|uniqueviolation|get_or_create|update_or_create|upsert|^exists$|^a?first_time$"
)
_DEAD_LETTERS = r"(?i)dead.?letter|\bdl[qx]\b|_dl[qx]|dl[qx]_|redrive|max_deliver|delivery.limit|parking.?lot"
_LOOKS_AT_STATE = r"status|state|exist|^first$|^filter$|^sismember$|version"
_COUNTS = r"attempt|retry|retries|redeliver|delivery_count|x-death|receivecount|num_delivered"
_ACKS = ("ack", "basic_ack", "delete_message", "commit", "acknowledge", "xack")
_PARSES = ("loads", "model_validate_json", "parse_raw", "unpackb", "FromString", "from_json")
_CONSUMER = """
    import pika

    def on_order(channel, method, properties, body):
        {}

    channel = pika.BlockingConnection().channel()
    channel.basic_consume("orders", on_order)
"""
_HANDLING = """try:
            ship(body)
        except Exception:
            {}
        else:
            channel.basic_ack(method.delivery_tag)"""


class _Fault(NamedTuple):
    message: str
    at: ast.AST


@rule(
    "idempotent-consumer",
    check="Idempotent consumer",
    section="Idempotency and exactly-once",
    why="Brokers deliver at least once. After a crash or a rebalance the message comes again, and so does its effect.",
    fix="Record the message's id in the transaction that has the effect, and skip an id that is already there.",
    bad=_CONSUMER.format('db.execute("INSERT INTO shipments (body) VALUES (%s)", [body])'),
    good=_CONSUMER.format(
        'db.execute("INSERT INTO shipments (id) VALUES (%s) ON CONFLICT DO NOTHING", [properties.message_id])'
    ),
)
def idempotent_consumer(code: Codebase) -> Iterator[RuleVerdict]:
    retried = {retry.at for retry in code.retries}  # The rule on retried writes judges these tasks' payments.
    yield from (_webhook(each, code) for each in code.webhooks)
    for consumer in code.consumers:
        if not consumer.redelivers:
            continue
        region = _with_helpers(consumer.body, code)
        effects: list[ast.AST] = [r.site for r in code.outbounds.reached(consumer.body) if _has_effect(r, code)]
        if not consumer.has_inbox:
            effects += [*filter(code.database.inserts, find(region, ast.Call)), *code.database.increments(region)]
        payment = next(filter(code.outbounds.is_payment, code.outbounds.reached(consumer.body)), None)
        if _signs_of_deduplication([*region, *consumer.scope.decorators]):
            yield RuleVerdict("pass", consumer.at)
        elif payment and not consumer.has_inbox and not _returns_early(consumer) and consumer.at not in retried:
            message = f"This handler may be run twice, and the payment in {quoted(payment.site)} has no key."
            yield RuleVerdict("defect", consumer.at, message, consumer.broker, payment)
        elif (again := _repeated_when_redelivered(consumer, code)) and consumer.at not in retried:
            message = f"This task is run again if its worker dies, and then {again} a second time."
            yield RuleVerdict("defect", consumer.at, message, consumer.broker)
        elif effects and (consumer.broker in ("task queue", "Seawall") or _returns_early(consumer)):
            yield RuleVerdict("review", consumer.at, "A handler has effects, and may be run twice.", consumer.broker)
        elif effects:
            message = f"This consumer does not deduplicate, and `{dotted(effects[0]) or 'an increment'}` has an effect."
            yield RuleVerdict("defect", consumer.at, message, consumer.broker)
        elif not consumer.has_inbox and any(_is_opaque(call, code) for call in find(consumer.body, ast.Call)):
            yield RuleVerdict(
                "review", consumer.at, "Whether a second delivery is harmless cannot be seen.", consumer.broker
            )
        else:
            yield RuleVerdict("pass", consumer.at)


def _webhook(receiver: ConsumerEntry, code: Codebase) -> RuleVerdict:
    """Most only set a state, which a second delivery does not harm. A task that one queues is queued twice."""
    own = _with_helpers(receiver.body, code, _MOST_WEBHOOK_HELPERS)
    tasks = {task: None for call in find(own, ast.Call) for task in queued_by(call, code.reader)}
    body = [*receiver.body, *(each for task in tasks for each in task.node.body)]
    near = list(dict.fromkeys([*own, *body]))
    reaches = [each for each in code.outbounds.reached(body) if is_likely(each, code) or each.hops <= 2]
    lasting = [each for each in reaches if code.outbounds.is_payment(each) or each.outbound.library.kind == "mail"]
    effects: list[ast.AST] = [each.site for each in lasting if each.outbound.writes]
    rows = [call for call in find(near, ast.Call) if code.database.inserts(call) and not is_best_effort(dotted(call))]
    effects += rows
    effects += code.database.increments(near)
    region = [*_with_helpers(body, code), *receiver.scope.decorators] if effects else []
    signs = _signs_of_deduplication(region)
    ways = [each.calls for each in lasting if each.outbound.writes]
    ways += [[each] for each in rows if scope_of(each) in (receiver.scope, *tasks)]
    unguarded = next((way[-1] for way in ways if _is_unguarded(way, receiver, code)), None)
    is_checked = signs - {"exists"}  # That look-up may be of anything, such as the user.
    if not effects or (is_checked and not unguarded):
        return RuleVerdict("pass", receiver.at)
    if ((signs or _returns_early(receiver)) and not unguarded) or code.anywhere(r"IdempotencyMiddleware"):
        return RuleVerdict("review", receiver.at, "A webhook has effects, and may be delivered twice.", receiver.broker)
    effect = dotted(unguarded or effects[0]).lstrip(".") or "an increment"
    message = f"This webhook may be delivered twice. It does not deduplicate, and `{effect}` has an effect."
    about = next((each for each in lasting if unguarded in (None, each.outbound.call)), None)
    return RuleVerdict("defect", receiver.at, message, receiver.broker, about)


def _is_unguarded(calls: list[ast.Call], receiver: ConsumerEntry, code: Codebase) -> bool:
    """Whether nothing on this way to an effect tells a repeat. A check for another event does not help."""
    if any(map(follows_failure, calls)):
        return False
    way: list[ast.AST] = []
    for call in dict.fromkeys([*_calls_that_queue(scope_of(calls[0]), receiver, code), *calls]):
        function = scope_of(call)
        earlier = [each for each in function.calls if start(each) < start(call) and can_both_run(each, call)]
        helpers = code.graph.below(earlier, _MOST_WEBHOOK_HELPERS)
        way += [*function.decorators, *function.node.body, *(each for helper in helpers for each in helper.node.body)]
    tests = [each.test for each in find(way, ast.If)]
    signs = _signs_of_deduplication(way)
    if not mentions(tests, "created|new"):  # A row that is made once says nothing unless that is looked at.
        signs -= {"get_or_create", "update_or_create"}
    return not signs and not mentions(tests, _LOOKS_AT_STATE)


def _calls_that_queue(task: LexicalScope, receiver: ConsumerEntry, code: Codebase) -> list[ast.Call]:
    calls = find(_with_helpers(receiver.body, code, _MOST_WEBHOOK_HELPERS), ast.Call)
    queueing = [each for each in calls if task in queued_by(each, code.reader)]
    return [*receiver.scope.calls[-1:], *queueing] if queueing else []


def _repeated_when_redelivered(consumer: ConsumerEntry, code: Codebase) -> str:
    """What a task that asks for a late acknowledgement does twice, if that is surely harmful."""
    asks_for_it = consumer.subscription and argument(consumer.subscription, "acks_late")
    if not asks_for_it or consumer.has_inbox or _returns_early(consumer):
        return ""
    for reach in (each for each in code.outbounds.reached(consumer.body) if each.hops <= 2):
        if reach.outbound.library.kind == "mail":
            return "sends its mail"
        creates = any(last_name(each).startswith("create") for each in reach.calls) and code.outbounds.is_write(reach)
        if creates and not any(map(branches, reach.calls)) and not has_key(reach, consumer.body, code):
            return f"calls {quoted(reach.site)}"
    return ""


def _has_effect(reach: Reach, code: Codebase) -> bool:
    return code.outbounds.is_write(reach) and not reach.outbound.publishes


def _signs_of_deduplication(region: list[ast.AST]) -> set[str]:
    """A log line that every message passes, such as "order processed", is no sign of it."""
    routine = [c for c in find(region, ast.Call) if is_log(c) and not enclosing(c, (ast.If, ast.ExceptHandler))]
    left = Counter(words(region).split("\n")) - Counter(words(routine).split("\n"))
    return {word for word in left if re.search(_DEDUPLICATES, word)}


def _is_opaque(call: ast.Call, code: Codebase) -> bool:
    return not (is_log(call) or code.reader.foreign(call.func) or last_name(call) in (*_ACKS, "decode"))


def _returns_early(consumer: ConsumerEntry) -> bool:
    """A look-up that decides whether to go on may be a deduplication."""
    tests = [each.test for each in find(consumer.body, ast.If)]
    return mentions(tests, _LOOKS_AT_STATE)


def _with_helpers(body: list[ast.stmt], code: Codebase, most: int = _MOST_HELPERS) -> list[ast.AST]:
    helpers = code.graph.below(find(body, ast.Call), most)
    return list(dict.fromkeys([*body, *(each for function in helpers for each in function.node.body)]))


@rule(
    "dead-letter",
    check="Idempotent consumer",
    section="Idempotency and exactly-once",
    why="A message that always fails either blocks its queue for ever or vanishes, with nobody told.",
    fix="After a few attempts, move the message to a dead-letter queue that somebody watches.",
    bad=_CONSUMER.format(_HANDLING.format("channel.basic_nack(method.delivery_tag, requeue=True)")),
    good=_CONSUMER.format(_HANDLING.format("channel.basic_nack(method.delivery_tag, requeue=False)"))
    + '    channel.queue_declare("orders", arguments={"x-dead-letter-exchange": "orders.dead"})',
)
def dead_letter(code: Codebase) -> Iterator[RuleVerdict]:
    yield from _given_up(code)
    yield from _never_given_up(code)
    yield from stopped_batches(code)
    yield from swallowing_webhooks(code)
    for consumer in code.consumers:
        if consumer.broker == "task queue":
            continue
        configured = consumer.broker == "Seawall" or code.anywhere(_DEAD_LETTERS)
        faults = [_fault(handler, consumer) for handler in find(consumer.body, ast.ExceptHandler)]
        for call in (call for call in find(consumer.body, ast.Call) if last_name(call) == "process"):
            if code.reader.is_only(argument(call, "requeue"), True) and not argument(call, "reject_on_redelivered"):
                option = next(each for each in call.keywords if each.arg == "requeue")
                faults.append(_Fault("`process(requeue=True)` requeues a failed message for ever.", option))
        for option in consumer.subscription.keywords if consumer.subscription else ():
            if option.arg in ("auto_ack", "no_ack") and code.reader.is_only(option.value, True):
                faults.append(_Fault("Messages are acknowledged on delivery, so one that fails is dropped.", option))
        faults.append(_poison(consumer, code))
        if fault := next(filter(None, faults), None):
            yield RuleVerdict("defect", consumer.at, fault.message, consumer.broker, fix_at=fault.at)
        elif configured:
            yield RuleVerdict("pass", consumer.at)
        else:
            yield RuleVerdict(
                "review", consumer.at, "No dead-letter queue was seen; the broker may have one.", consumer.broker
            )


def _given_up(code: Codebase) -> Iterator[RuleVerdict]:
    """A task that delivers something, and after its last retry only says so in the log."""
    for retry, reaches in code.retries.items():
        sends = [each for each in reaches if code.outbounds.is_write(each) or each.outbound.verbs == {"put"}]
        for at, block in _after_last_retry(retry) if retry.tool == "Celery" and sends else ():
            calls = find(block, ast.Call)
            if not find(block, (ast.Raise, ast.Assign)) and all(is_log(c) or last_name(c) == "str" for c in calls):
                may_be_lost = is_tried_later(at) or is_best_effort(scope_of(at).name)
                level: Level = "review" if may_be_lost or sends[0].hops > 2 else "defect"
                message = "After its last retry this task is dropped, and at most a log says so."
                yield RuleVerdict(
                    level, at, message, code.dependency(sends[0].outbound), sends[0], fix_at=next(iter(block), None)
                )


def _never_given_up(code: Codebase) -> Iterator[RuleVerdict]:
    """After the last attempt, Celery's `retry(exc=error)` raises that error and not `MaxRetriesExceededError`."""
    for retry in (each for each in code.retries if each.tool == "Celery" and isinstance(each.at, ast.Call)):
        given = next((each for each in getattr(retry.at, "keywords", ()) if each.arg == "exc"), None)
        attempt = enclosing(retry.at, ast.Try)
        if given is None or is_constant(given.value, None) or attempt is None or not holds(attempt.body, retry.at):
            continue
        if all(each.type and last_name(each.type) == "MaxRetriesExceededError" for each in attempt.handlers):
            for handler in attempt.handlers[:1]:
                message = f"The last retry raises `exc` itself, so the `except` at line {handler.lineno} never runs."
                yield RuleVerdict("defect", retry.at, message, code.retried_dependency(retry), fix_at=given)


def _after_last_retry(retry: FoundRetry) -> Iterator[tuple[ast.expr, list[ast.stmt]]]:
    """Each `except` or `if` that finds the retries used up, and what then runs."""
    attempt = enclosing(retry.at, ast.Try)
    for handler in attempt.handlers if attempt else ():
        if handler.type and mentions(handler.type, "^maxretriesexceeded"):
            yield handler.type, handler.body
    for branch in find(retry.handlers, ast.If):
        if mentions(branch.test, "^retries$") and isinstance(branch.test, ast.Compare):
            if retry.at in find(branch.body, ast.Call):
                yield branch.test, [*branch.orelse, *following(branch)]
            elif always_exits(branch.body):
                yield branch.test, branch.body


def _poison(consumer: ConsumerEntry, code: Codebase) -> _Fault | None:
    """RabbitMQ gives out again whatever was never acknowledged, and a dead-letter exchange does not change that."""
    if consumer.broker not in ("pika", "aio-pika", "aio_pika", "Kombu") or code.anywhere(
        r"(?i)delivery.limit|on_decode_error"
    ):
        return None
    calls = find(consumer.body, ast.Call)
    acks = [call for call in calls if last_name(call) in _ACKS and last_name(call) != "commit"]
    if (
        not acks
        or consumer.scope.decorators
        or any(dotted(call).endswith(".process") and not call.args for call in calls)
    ):
        return None
    for step in (*(call for call in calls if _parses(call, code)), *find(consumer.body, ast.Raise)):
        if start(step) < start(acks[0]) and not enclosing(step, ast.Try):
            line = start(step)[0]
            return _Fault(
                f"A message that fails at line {line} is never acknowledged, so it comes back for ever.", step
            )
    return None


def _parses(call: ast.Call, code: Codebase) -> bool:
    inner = (each for function in code.reader.targets.get(call, []) for each in function.calls)
    parses = any(last_name(each) in _PARSES and not enclosing(each, ast.Try) for each in (call, *inner))
    return parses or last_name(call) in ("int", "float", "Decimal", "UUID")


def _fault(handler: ast.ExceptHandler, consumer: ConsumerEntry) -> _Fault | None:
    attempt = enclosing(handler, ast.Try)
    if attempt is None or (handler.type and not mentions(handler.type, "^(base)?exception$")):
        return None
    calls = find(handler, ast.Call)
    if mentions(handler, _COUNTS) or re.search(_DEAD_LETTERS, words(handler)):
        return None
    requeues = f"The `except` at line {handler.lineno} requeues a failed message for ever."
    if consumer.broker == "Kombu" and (back := next((call for call in calls if last_name(call) == "requeue"), None)):
        return _Fault(requeues, back)
    for call in (call for call in calls if last_name(call) in ("nack", "basic_nack", "basic_reject", "reject")):
        requeue = argument(call, "requeue")
        again = getattr(requeue, "value", None) is True if requeue else last_name(call) != "reject"
        if again and consumer.broker in ("pika", "aio-pika", "aio_pika", "Kombu"):
            return _Fault(requeues, call)
        return None
    if find(handler, ast.Raise) or not all(
        is_log(call) or last_name(call) in (*_ACKS, "rollback", "str") for call in calls
    ):
        return None
    later = [*attempt.finalbody, *([] if find(handler, (ast.Continue, ast.Return)) else following(attempt))]
    acknowledged = any(last_name(call) in _ACKS for call in [*calls, *find(later, ast.Call)])
    if consumer.broker == "Seawall":  # A return is the acknowledgement, but a lesser step may be best effort.
        acknowledged = all(each is attempt or not find(each, ast.Call) for each in consumer.body)
    if acknowledged or "kafka" in consumer.broker.lower():  # Kafka's next commit passes over the failed record.
        return _Fault(f"The `except` at line {handler.lineno} drops a failed message.", handler)
    return None
