"""Runs one Lua script on a Redis or a Redis Cluster, in one round trip and in bounded time.

redis-py's cluster client connects when it is made, and sleeps and retries on its own. A request cannot wait for that.
So this module does its own routing: it follows the server's MOVED and ASK replies, and remembers each slot's node.
"""

import hashlib
from collections.abc import Callable

import redis
from redis.crc import key_slot
from redis.exceptions import MovedError, NoScriptError

from seawall.redis._rate_limits.node import Address, Node, NotRun

_MOST_HOPS = 5
_MOST_NODES = 1000


class ClusterRouter:
    """Which node has which slot, as learned from MOVED replies. Without a cluster, every key goes to the first node."""

    def __init__(self, new_node: Callable[[Address | None], Node]) -> None:
        self._new_node = new_node
        # The seed is the node in the URL. The default node gets the keys whose slot has no known owner.
        self._seed = self._default = new_node(None)
        self._nodes: dict[Address, Node] = {}
        self.owners: dict[int, Node] = {}

    def nodes(self) -> list[Node]:
        return [self._seed, *self._nodes.copy().values()]

    def node_for(self, key: bytes) -> Node:
        return self.owners.get(key_slot(key), self._default) if self.owners else self._default

    def node_at(self, address: Address) -> Node:
        if (node := self._nodes.get(address)) is None:
            if len(self._nodes) >= _MOST_NODES:
                self._nodes, self.owners = {}, {}
            node = self._nodes.setdefault(address, self._new_node(address))
        return node

    def failed(self, node: Node, key: bytes) -> None:
        """The node may have been replaced, so forget that it has the key, and try another node first next time."""
        self.owners.pop(key_slot(key), None)
        if node is self._default:
            nodes = self.nodes()
            self._default = nodes[(nodes.index(node) + 1) % len(nodes)] if node in nodes else self._seed


class LuaScript:
    def __init__(self, source: str, routes: ClusterRouter) -> None:
        self.source, self.routes = source.encode(), routes
        self.digest = hashlib.sha1(self.source, usedforsecurity=False).hexdigest().encode()

    def run(self, keys: list[bytes], argument: bytes) -> bytes | str:
        with _ScriptRun(self, keys, argument) as run:
            while isinstance(reply := run.node.send(run.commands), NotRun):
                run.follow(reply)
            return reply

    async def arun(self, keys: list[bytes], argument: bytes) -> bytes | str:
        with _ScriptRun(self, keys, argument) as run:
            while isinstance(reply := await run.node.asend(run.commands), NotRun):
                run.follow(reply)
            return reply


class _ScriptRun:
    """One run of a script, from node to node until one of them answers."""

    def __init__(self, script: LuaScript, keys: list[bytes], argument: bytes) -> None:
        self._script, self._key, self._hops = script, keys[0], 0
        self._arguments = b"%d" % len(keys), *keys, argument
        self.node = script.routes.node_for(self._key)
        self.commands = [_packed(b"EVALSHA", script.digest, *self._arguments)]

    def __enter__(self) -> "_ScriptRun":
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if isinstance(error, redis.RedisError):
            self._script.routes.failed(self.node, self._key)

    def follow(self, reply: NotRun) -> None:
        error, routes, command = reply.error, self._script.routes, self.commands[-1]
        self._hops += 1
        if self._hops > _MOST_HOPS:
            raise error
        if isinstance(error, NoScriptError):
            self.commands[-1] = _packed(b"EVAL", self._script.source, *self._arguments)
            return
        # A redirect that names no host means the host that sent it.
        self.node = routes.node_at((error.host or self.node.host, error.port))
        if isinstance(error, MovedError):
            routes.owners[error.slot_id], self.commands = self.node, [command]
        else:
            self.commands = [_packed(b"ASKING"), command]


def _packed(*words: bytes) -> bytes:
    return b"*%d\r\n" % len(words) + b"".join([b"$%d\r\n%b\r\n" % (len(word), word) for word in words])
