"""The private names of other libraries that the patches rely on. Each function checks its own before it is used."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from seawall._util.version_checks import require, unsupported

# The attributes for whether a transaction is watching and on which connection: with one server, and in a cluster.
_REDIS_WATCHES = (("watching", "connection"), ("_watching", "_transaction_connection"))


def sleepers_of(module: ModuleType) -> dict[str, Any]:
    """The names through which an SDK's retry module sleeps: the modules `time` and `anyio`, or `sleep` itself."""
    found: dict[str, Any] = {name: vars(module)[name] for name in ("time", "anyio", "sleep") if name in vars(module)}
    sleepers = {name: value for name, value in found.items() if name == "sleep" or hasattr(value, "sleep")}
    if not sleepers:
        raise unsupported(module.__name__.partition(".")[0], f"sleep in {module.__name__}")
    return sleepers


def aiohttp_request_method(aiohttp: ModuleType) -> str:
    """The name of the session's method through which every request goes."""
    require("aiohttp", aiohttp, "ClientMiddlewareType")
    require("aiohttp", aiohttp.ClientSession, "_request")
    if "_middlewares" not in getattr(aiohttp.ClientSession, "ATTRS", getattr(aiohttp.ClientSession, "__slots__", ())):
        raise unsupported("aiohttp", "ClientSession._middlewares")
    return "_request"


def aiohttp_middlewares(session: Any) -> Any:
    return session._middlewares


def aiohttp_wait_method(aiohttp: ModuleType) -> str:
    """The name of the method in which every way to read a body waits for more of it."""
    require("aiohttp", aiohttp.StreamReader, "_wait")
    return "_wait"


def redis_node_method(cluster: ModuleType) -> str:
    """The name of the method with which a cluster's blocking client sends one command to one node."""
    require("redis", cluster.RedisCluster, "_execute_command")
    return "_execute_command"


def redis_watching_method(cluster: ModuleType) -> tuple[type, str] | None:
    """The class and method that send a cluster transaction's commands after WATCH. redis-py 5 has no transactions."""
    if (strategy := getattr(cluster, "TransactionStrategy", None)) is None:
        return None
    require("redis", strategy, "_immediate_execute_command")
    return strategy, "_immediate_execute_command"


def redis_transaction_of(pipeline: Any) -> Any:
    """What holds a pipeline's WATCH: the pipeline itself, or its strategy in a cluster."""
    return vars(pipeline).get("_execution_strategy", pipeline)


def redis_is_watching(transaction: Any) -> bool:
    """It is false for one whose constructor failed, which a finalizer also gets."""
    state = vars(transaction)
    return any(state.get(flag) and state.get(connection) for flag, connection in _REDIS_WATCHES)


def redis_forget_watch(transaction: Any) -> Any:
    """Keep a transaction that is watching from sending UNWATCH. Returns its connection, which must be closed."""
    state = vars(transaction)
    flag, connection = next(names for names in _REDIS_WATCHES if state.get(names[0]))
    state[flag] = False
    return state[connection]


def redis_cluster_client(owner: Any) -> Any:
    """What knows the cluster's nodes, given a client, a pipeline or a pipeline's transaction."""
    for name in ("cluster_client", "_client", "_pipe"):
        if hasattr(owner, name):
            return getattr(owner, name)
    return owner


def redis_queued_commands(pipeline: Any) -> list[Any]:
    """The words of each command in a pipeline, of one server or of a cluster."""
    if (strategy := getattr(pipeline, "_execution_strategy", None)) is not None:
        queue = strategy._command_queue
    else:  # one server, or a cluster in redis-py 5
        queue = pipeline.command_stack if hasattr(pipeline, "command_stack") else pipeline._command_stack
    return [command[0] if isinstance(command, tuple) else command.args for command in queue]


def opentelemetry_export_test(context: ModuleType) -> Callable[[], object]:
    """A function that says whether OpenTelemetry is exporting here. Its SDK sets this key around every export."""
    key = getattr(context, "_SUPPRESS_INSTRUMENTATION_KEY", "suppress_instrumentation")
    return partial(context.get_value, key)
