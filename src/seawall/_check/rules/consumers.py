"""Check 10: a consumer survives a message that comes twice, and one that always fails."""

import ast
import re
from collections import Counter
from collections.abc import Iterator

from seawall._check.model.codebase import Codebase
from seawall._check.model.entries import Consumer
from seawall._check.model.outbound import Reach
from seawall._check.model.syntax import (
    argument,
    dotted,
    enclosing,
    find,
    following,
    is_log,
    last_name,
    mentions,
    quoted,
    start,
    words,
)
from seawall._check.rules.contract import Verdict, rule

_MOST_HELPERS = 30
_DEDUPLICATES = (
    r"idempoten|dedup|duplicate|already|processed|^seen|_seen|inbox|^setnx$|^nx$|on.conflict|or.ignore|insert.ignore"
    r"|integrityerror|uniqueviolation|get_or_create|update_or_create|upsert|^exists$|^a?first_time$"
)
_DEAD_LETTERS = r"(?i)dead.?letter|\bdl[qx]\b|_dl[qx]|dl[qx]_|redrive|max_deliver|delivery.limit|parking.?lot"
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
def idempotent_consumer(code: Codebase) -> Iterator[Verdict]:
    retried = {retry.at for retry in code.retries}  # The rule on retried writes judges these tasks' payments.
    for consumer in code.consumers:
        if not consumer.redelivers:
            continue
        region = _with_helpers(consumer, code)
        effects: list[ast.AST] = [r.site for r in code.outbounds.reached(consumer.body) if _has_effect(r, code)]
        if not consumer.has_inbox:
            effects += [*filter(code.database.inserts, find(region, ast.Call)), *code.database.increments(region)]
        payment = next(filter(code.outbounds.is_payment, code.outbounds.reached(consumer.body)), None)
        if _deduplicates([*region, *consumer.scope.decorators]):
            yield Verdict("pass", consumer.at)
        elif payment and not consumer.has_inbox and not _returns_early(consumer) and consumer.at not in retried:
            message = f"This handler may be run twice, and the payment in {quoted(payment.site)} has no key."
            yield Verdict("defect", consumer.at, message, consumer.broker, payment)
        elif effects and (consumer.broker in ("task queue", "Seawall") or _returns_early(consumer)):
            yield Verdict("review", consumer.at, "A handler has effects, and may be run twice.", consumer.broker)
        elif effects:
            message = f"This consumer does not deduplicate, and `{dotted(effects[0]) or 'an increment'}` has an effect."
            yield Verdict("defect", consumer.at, message, consumer.broker)
        elif not consumer.has_inbox and any(_is_opaque(call, code) for call in find(consumer.body, ast.Call)):
            yield Verdict(
                "review", consumer.at, "Whether a second delivery is harmless cannot be seen.", consumer.broker
            )
        else:
            yield Verdict("pass", consumer.at)


def _has_effect(reach: Reach, code: Codebase) -> bool:
    return code.outbounds.is_write(reach) and not reach.outbound.publishes


def _deduplicates(region: list[ast.AST]) -> bool:
    """A log line that every message passes, such as "order processed", is no sign of it."""
    routine = [c for c in find(region, ast.Call) if is_log(c) and not enclosing(c, (ast.If, ast.ExceptHandler))]
    left = Counter(words(region).split("\n")) - Counter(words(routine).split("\n"))
    return any(re.search(_DEDUPLICATES, word) for word in left)


def _is_opaque(call: ast.Call, code: Codebase) -> bool:
    return not (is_log(call) or code.reader.foreign(call.func) or last_name(call) in (*_ACKS, "decode"))


def _returns_early(consumer: Consumer) -> bool:
    """A look-up that decides whether to go on may be a deduplication."""
    tests = [each.test for each in find(consumer.body, ast.If)]
    return mentions(tests, r"status|state|exist|^first$|^filter$|^sismember$|version")


def _with_helpers(consumer: Consumer, code: Codebase) -> list[ast.AST]:
    helpers = code.graph.below(find(consumer.body, ast.Call), _MOST_HELPERS)
    return list(dict.fromkeys([*consumer.body, *(each for function in helpers for each in function.node.body)]))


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
def dead_letter(code: Codebase) -> Iterator[Verdict]:
    yield from _given_up(code)
    for consumer in code.consumers:
        if consumer.broker == "task queue":
            continue
        configured = consumer.broker == "Seawall" or code.anywhere(_DEAD_LETTERS)
        faults = [_fault(handler, consumer) for handler in find(consumer.body, ast.ExceptHandler)]
        for call in (call for call in find(consumer.body, ast.Call) if last_name(call) == "process"):
            if code.reader.is_only(argument(call, "requeue"), True) and not argument(call, "reject_on_redelivered"):
                faults.append("`process(requeue=True)` requeues a failed message for ever.")
        if consumer.subscription and any(
            code.reader.is_only(argument(consumer.subscription, name), True) for name in ("auto_ack", "no_ack")
        ):
            faults.append("Messages are acknowledged on delivery, so one that fails is dropped.")
        faults.append(_poison(consumer, code))
        if fault := next(filter(None, faults), ""):
            yield Verdict("defect", consumer.at, fault, consumer.broker)
        elif configured:
            yield Verdict("pass", consumer.at)
        else:
            yield Verdict(
                "review", consumer.at, "No dead-letter queue was seen; the broker may have one.", consumer.broker
            )


def _given_up(code: Codebase) -> Iterator[Verdict]:
    """A task that delivers something, and after its last retry only says so in the log."""
    for retry, reaches in code.retries.items():
        sends = [each for each in reaches if code.outbounds.is_write(each) or each.outbound.verbs == {"put"}]
        if retry.tool != "Celery" or not sends or not (attempt := enclosing(retry.at, ast.Try)):
            continue
        for handler in attempt.handlers:
            if handler.type and mentions(handler.type, "^maxretriesexceeded") and _only_logs(handler):
                message = "After its last retry this task is dropped, and only a log says so."
                yield Verdict("defect", handler.type, message, code.dependency(sends[0].outbound), sends[0])


def _only_logs(handler: ast.ExceptHandler) -> bool:
    calls = find(handler, ast.Call)
    return not find(handler, (ast.Raise, ast.Assign)) and all(is_log(c) or last_name(c) == "str" for c in calls)


def _poison(consumer: Consumer, code: Codebase) -> str:
    """RabbitMQ gives out again whatever was never acknowledged, and a dead-letter exchange does not change that."""
    if consumer.broker not in ("pika", "Kombu") or code.anywhere(r"(?i)delivery.limit|on_decode_error"):
        return ""
    calls = find(consumer.body, ast.Call)
    acks = [call for call in calls if last_name(call) in _ACKS and last_name(call) != "commit"]
    for call in (call for call in calls if last_name(call) in _PARSES):
        if acks and start(call) < start(acks[0]) and not enclosing(call, ast.Try) and not consumer.scope.decorators:
            return f"A message that {quoted(call)} cannot read is never acknowledged, so it comes back for ever."
    return ""


def _fault(handler: ast.ExceptHandler, consumer: Consumer) -> str:
    attempt = enclosing(handler, ast.Try)
    if attempt is None or (handler.type and not mentions(handler.type, "^(base)?exception$")):
        return ""
    calls = find(handler, ast.Call)
    if mentions(handler, _COUNTS) or re.search(_DEAD_LETTERS, words(handler)):
        return ""
    for call in (call for call in calls if last_name(call) in ("nack", "basic_nack", "basic_reject", "reject")):
        requeue = argument(call, "requeue")
        again = getattr(requeue, "value", None) is True if requeue else last_name(call) != "reject"
        if again and consumer.broker in ("pika", "aio-pika", "aio_pika"):
            return f"The `except` at line {handler.lineno} requeues a failed message for ever."
        return ""
    if find(handler, ast.Raise) or not all(
        is_log(call) or last_name(call) in (*_ACKS, "rollback", "str") for call in calls
    ):
        return ""
    later = [*attempt.finalbody, *([] if find(handler, (ast.Continue, ast.Return)) else following(attempt))]
    acknowledged = any(last_name(call) in _ACKS for call in [*calls, *find(later, ast.Call)])
    if consumer.broker == "Seawall":  # A return is the acknowledgement, but a lesser step may be best effort.
        acknowledged = all(each is attempt or not find(each, ast.Call) for each in consumer.body)
    if acknowledged or "kafka" in consumer.broker.lower():  # Kafka's next commit passes over the failed record.
        return f"The `except` at line {handler.lineno} drops a failed message."
    return ""
