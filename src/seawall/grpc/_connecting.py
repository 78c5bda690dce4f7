"""Waits for a channel's connection before an RPC is given to it, which is the only proof that the RPC was not sent.

No error of gRPC's is proof. A server that passes on its own client's error gives the same code and the same text.
"""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import grpc
from grpc import ChannelConnectivity

from seawall._calls.attempt import current_attempt
from seawall._calls.deadlines import time_left
from seawall._util.pauses import Pause
from seawall.grpc._errors import LocalError
from seawall.grpc._private_names import RawChannel

_FIRST_PAUSE, _LONGEST_PAUSE = 0.0005, 0.02
# Some load balancers connect only for an RPC. A channel that stays idle for this long, or for half of the
# attempt's time, is taken to have one of those.
_LONGEST_IDLE = 1.0
# No server has this method.
_PROBE = "/seawall.Connection/Probe"


def pauses_until_connected(channel: RawChannel) -> Iterator[Pause]:
    """For a running attempt. It raises gRPC's own error if the channel cannot connect, or the attempt's timeout."""
    seconds, began = _FIRST_PAUSE, time.monotonic()
    while (state := channel.state()) not in (ChannelConnectivity.READY, ChannelConnectivity.SHUTDOWN):
        if not (left := time_left()):
            raise current_attempt().timeout_error()
        if state is ChannelConnectivity.TRANSIENT_FAILURE:
            yield _EmptyRpc(channel, left)
        elif state is ChannelConnectivity.IDLE and time.monotonic() - began > min(_LONGEST_IDLE, left):
            return
        yield _RealSleep(min(seconds, left))
        seconds = min(2 * seconds, _LONGEST_PAUSE)


class _RealSleep(NamedTuple):
    """A test's virtual clock must not skip it, since connecting takes real time."""

    seconds: float

    def block(self) -> None:
        time.sleep(self.seconds)

    async def wait(self) -> None:
        await asyncio.sleep(self.seconds)


class _EmptyRpc(NamedTuple):
    """An empty RPC, which a channel that has failed refuses at once. Only that error says why it cannot connect."""

    channel: RawChannel
    seconds: float

    def block(self) -> None:
        with _only_unavailable():
            self.channel.call(_PROBE, self.seconds)

    async def wait(self) -> None:
        with _only_unavailable():
            await self.channel.call(_PROBE, self.seconds)


@contextmanager
def _only_unavailable() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        if error.code() is grpc.StatusCode.UNAVAILABLE:
            raise
    except (AttributeError, TypeError, ValueError) as error:  # a release whose private names have changed
        raise LocalError("the channel cannot connect") from error
