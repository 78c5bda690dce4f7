"""What sets a call to a Redis Cluster apart. `redis.py` applies the patches.

Each primary is a host of its own, so that one shard that hangs does not shut out the others.

The client takes any timeout for a failed node, and redis-py 5 then forgets that node for good. One late request must
not cause that, so a command ends with an error that the client only passes on. Since the client then cannot know when
a node has really failed, another node is asked for the primaries once a node's calls keep timing out. The client reads
the layout again only if one has been replaced: in redis-py 5 that closes all the async client's connections, and it
then repeats the commands that were under way on them.
"""

import inspect
from asyncio import CancelledError
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import redis
from redis.cluster import get_node_name
from redis.exceptions import RedisClusterException
from redis.utils import str_if_bytes

from seawall._calls.errors import DeadlineExceeded, SeawallError
from seawall.auto import _private_names
from seawall.auto._calls import hosts
from seawall.auto._calls.call import Arguments, HostCall, Keywords, latest
from seawall.auto._calls.endpoints import new_call
from seawall.auto._patching import Function
from seawall.redis._client.commands import Command, name_of
from seawall.redis._client.errors import as_redis_error

R = TypeVar("R")

# The host of a call that has no key, or keys on several nodes, or that comes before the client knows the layout.
WHOLE_CLUSTER = "redis-cluster"
# The operation of a call that sends what a pipeline has queued.
PIPELINE = "pipeline"

_TIMEOUTS_OF_A_FAILED_NODE = 2
# A script and a count of keys come before the first key of these.
_SCRIPTS = frozenset(("EVAL", "EVALSHA", "EVAL_RO", "EVALSHA_RO", "FCALL", "FCALL_RO"))

# How many calls in a row have timed out, by the `id` of a client's table of nodes and the name of a node.
_timeouts: dict[tuple[int, str | None], int] = {}
_MOST_COUNTS = 1000


class OutOfTime(SeawallError, redis.RedisError):
    """Ends a command's wait. The client closes that connection, and does nothing else."""


class _ClusterCall(HostCall):
    retries_inside = True
    is_in_command = False
    # The client, its table of nodes, and the name in it of the node that is called.
    client: Any
    nodes: Any
    node_name: str | None

    def run(self, send: Callable[..., R], arguments: Arguments, keywords: Keywords) -> R:
        def send_to_cluster() -> R:
            with self._watching_node():
                if (other := self._node_to_ask()) is not None:
                    with suppress(redis.RedisError, RedisClusterException):
                        slots = self.client.get_redis_connection(other).execute_command("CLUSTER SLOTS")
                        if failed := self._replaced_primary(slots):
                            self._read_layout(failed)
                return send(*arguments, **keywords)

        return super().run(send_to_cluster, (), {})

    async def arun(self, send: Callable[..., Awaitable[R]], arguments: Arguments, keywords: Keywords) -> R:
        async def send_to_cluster() -> R:
            with self._watching_node():
                if (other := self._node_to_ask()) is not None:
                    with suppress(redis.RedisError, RedisClusterException):
                        if failed := self._replaced_primary(await other.execute_command("CLUSTER SLOTS")):
                            await self._read_layout(failed)
                return await send(*arguments, **keywords)

        return await super().arun(send_to_cluster, (), {})

    def ran_out_of_time(self) -> SeawallError:
        error = super().ran_out_of_time()
        # A pipeline needs the usual timeout, since only that makes it close every connection with replies to come.
        return OutOfTime(*error.args) if self.is_in_command else error

    @contextmanager
    def _watching_node(self) -> Iterator[None]:
        try:
            yield
        except (CancelledError, redis.RedisError, RedisClusterException) as error:
            if self.is_late or isinstance(error, CancelledError | OutOfTime):
                self._count_timeout()
                if not isinstance(error, CancelledError):
                    raise as_redis_error(DeadlineExceeded(f"{self.target} did not answer in time")) from error
            raise
        if not self.is_late:
            _timeouts.pop((id(self.nodes), self.node_name), None)

    def _count_timeout(self) -> None:
        if len(_timeouts) >= _MOST_COUNTS:
            _timeouts.clear()
        key = id(self.nodes), self.node_name
        _timeouts[key] = _timeouts.get(key, 0) + 1

    def _node_to_ask(self) -> Any:
        """None while all is well. The others take turns, since any of them may be the one that hangs."""
        timeouts = _timeouts.get((id(self.nodes), self.node_name), 0)
        if timeouts < _TIMEOUTS_OF_A_FAILED_NODE:
            return None
        others = [node for node in list(self.nodes.nodes_cache.values()) if node.name != self.node_name]
        return others[timeouts % len(others)] if others else None

    def _replaced_primary(self, slots: list[Any]) -> str | None:
        """The name of a node that the client takes for a primary, and that the reply to CLUSTER SLOTS does not."""
        addresses = (self.nodes.remap_host_port(str_if_bytes(host), int(port)) for _, _, (host, port, *_), *_ in slots)
        primaries = {get_node_name(*address) for address in addresses}
        return next((node.name for node in self.client.get_primaries() if node.name not in primaries), None)

    def _read_layout(self, failed: str) -> Any:
        """The failed node is asked last, since it would use up this call's time."""
        nodes = self.nodes
        if "last_failed_node_name" in inspect.signature(nodes.initialize).parameters:
            return nodes.initialize(last_failed_node_name=failed)
        nodes.startup_nodes = dict(sorted(nodes.startup_nodes.items(), key=lambda item: item[0] == failed))
        return nodes.initialize()


def marking_commands(original: Function) -> Function:
    """For the blocking client's method that sends one command to one node. A pipeline's retries use it too."""

    def execute_on_node(*arguments: Any, **keywords: Any) -> Any:
        if not isinstance(call := latest.get(), _ClusterCall):
            return original(*arguments, **keywords)
        before, call.is_in_command = call.is_in_command, True
        try:
            return original(*arguments, **keywords)
        finally:
            call.is_in_command = before

    return execute_on_node


def call_for(owner: Any, operation: str, is_read: bool, arguments: Sequence[Any]) -> HostCall:
    client = _private_names.redis_cluster_client(owner)
    commands = _private_names.redis_queued_commands(owner) if operation == PIPELINE else [arguments]
    by_name = {node and node.name: node for node in (_primary_for(client, each) for each in commands)}
    node = by_name.popitem()[1] if len(by_name) == 1 else None
    host = WHOLE_CLUSTER if node is None else hosts.name_of(node.host, node.port)
    call = new_call(_ClusterCall, host, operation, as_redis_error, is_read=is_read)
    call.client, call.nodes, call.node_name = client, client.nodes_manager, node and node.name
    return call


def _primary_for(client: Any, command: Command) -> Any:
    """This only names the host, so it goes by where the first key usually stands. The client does the routing."""
    if command[0] not in client.command_flags:  # those commands have no key
        with suppress(IndexError, redis.RedisError, RedisClusterException):
            return client.get_node_from_key(command[3 if name_of(command) in _SCRIPTS else 1])
    return None
