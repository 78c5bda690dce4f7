"""Lets a trace, or any other context, follow a message from its publisher to its handler. For the whole process."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from seawall.durable._message import Message
from seawall.durable.sagas._definition import StepContext

__all__ = ["around_delivery", "around_step", "on_publish"]

# Each may add to the headers of a message that is being published, in the publisher's context.
on_publish: list[Callable[[dict[str, str]], object]] = []

# Each is given the subscription's name and the message, and is entered around one attempt. A handler sees the context
# variables that it sets, in a thread too.
around_delivery: list[Callable[[str, Message], AbstractContextManager[object]]] = []

# Each is entered around one attempt of a saga's step or undo, inside `around_delivery`.
around_step: list[Callable[[StepContext], AbstractContextManager[object]]] = []
