"""Carries a trace from a message's publisher, through the outbox and a broker, to each handler and saga step."""

import contextlib
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from opentelemetry import baggage, context, propagate, trace

from seawall.durable import Message, hooks
from seawall.durable._message import InvalidMessage, dump_headers
from seawall.durable._queue import failure_history
from seawall.durable.sagas._definition import StepContext


@contextlib.contextmanager
def following(tracer: trace.Tracer) -> Iterator[None]:
    added: list[tuple[list[Any], Any]] = [
        (hooks.on_publish, _inject),
        (hooks.around_delivery, partial(_around_delivery, tracer)),
        (hooks.around_step, partial(_around_step, tracer)),
    ]
    with contextlib.ExitStack() as undo:
        for others, hook in added:
            others.append(hook)
            undo.callback(others.remove, hook)
        yield


def _inject(headers: dict[str, str]) -> None:
    ours: dict[str, str] = {}
    # Baggage may hold whatever a request brought, and headers are stored and sent on to other people's webhooks.
    propagate.inject(ours, baggage.clear())
    if not ours or any(str(name).lower() == "traceparent" for name in headers):
        return
    with contextlib.suppress(InvalidMessage):  # no room for the trace must not fail the caller's transaction
        dump_headers(ours | headers)
        headers.update(ours | headers)


def _around_delivery(tracer: trace.Tracer, name: str, message: Message) -> contextlib.AbstractContextManager[None]:
    attributes = {
        "messaging.system": "seawall",
        "messaging.operation.name": "deliver",
        "messaging.destination.name": message.topic,
        "messaging.destination.subscription.name": name,
        "messaging.message.id": message.id,
        "seawall.attempt": message.attempt,
    }
    # From an empty context, or a message without a trace would join whichever span was open when the worker started.
    carried = propagate.extract({header.lower(): value for header, value in message.headers.items()}, context.Context())
    return _span(tracer, f"deliver {name}", carried, trace.SpanKind.CONSUMER, attributes)


def _around_step(tracer: trace.Tracer, step: StepContext) -> contextlib.AbstractContextManager[None]:
    name = f"{'step' if step.forward_key is None else 'undo'} {step.saga}.{step.step}"
    attributes = {"seawall.saga.id": step.saga_id, "seawall.attempt": step.attempt}
    return _span(tracer, name, context.get_current(), trace.SpanKind.INTERNAL, attributes)


@contextlib.contextmanager
def _span(
    tracer: trace.Tracer, name: str, parent: context.Context, kind: trace.SpanKind, attributes: Mapping[str, Any]
) -> Iterator[None]:
    span = tracer.start_span(name, parent, kind, attributes)
    token = context.attach(trace.set_span_in_context(span, parent))
    try:
        yield
    except Exception as error:
        # Not `record_exception`: an error's whole text may hold a URL's secrets or a statement's parameters.
        span.set_attribute("error.type", type(error).__qualname__)
        span.set_status(trace.StatusCode.ERROR, failure_history.summarize(error))
        raise
    finally:
        context.detach(token)
        span.end()
