"""Gives a call the timeout that the team chose, where the option's meaning is sure and the call is no stream.

A child process is left alone, since a timeout would kill it in the middle of its work.
"""

import ast
import math
import re

from seawall._check.edits import Edit
from seawall._check.fixes.writing import Project, Unsafe, add_keyword, imported
from seawall._check.model.codebase import Codebase
from seawall._check.model.outbound import Outbound
from seawall._check.model.scopes import scope_of
from seawall._check.model.syntax import argument, find, is_constant, last_name, parent, with_await
from seawall._check.model.timeouts import Wait
from seawall._check.rules.contract import RuleVerdict

_TAKE_TIMEOUT = ("requests", "httpx", "urllib3", "urllib", "http.client", "smtplib", "OpenAI", "Anthropic")
"""Their `timeout` is in seconds, and limits each wait for the network."""
_STREAMS = (
    r"^a?iter_(lines|content|chunk\w*|bytes|text|raw|any)$|^stream(ing)?$|event-stream|^sse(client)?$|long.?poll"
    r"|getupdates|[?&](watch|follow|wait)="
)
_BLOCKS_ON_REDIS = r"\.(b[lr]pop\w*|blmove|b[lz]mpop|bzpop\w+|xread\w*|pubsub|monitor)\(|(import|from) (rq|huey|arq)\b"


def add_timeout(at: ast.AST, verdict: RuleVerdict, project: Project) -> list[Edit]:
    code, seconds, waits = project.code, project.seconds, project.waits.get(at, [])
    if seconds is None or not waits or not isinstance(at, ast.Call) or scope_of(at).mentions(_STREAMS):
        raise Unsafe
    if any(outbound in code.guard or is_stream(outbound, code) for outbound, _ in waits):
        raise Unsafe
    if at in project.repeated_writes:
        raise Unsafe  # A slow write that used to finish would time out, and be sent again.
    if (outer := code.guards.limit(at)) and outer.seconds and outer.seconds < seconds:
        raise Unsafe
    if all(_is_left_to_caller(outbound, wait, seconds) for outbound, wait in waits):
        return add_keyword(at, "timeout", f"{seconds:g}")
    outbound, wait = waits[0]
    if wait.how != "default" or at is not outbound.call:
        raise Unsafe  # Somebody switched the timeout off on purpose, or a wrapper's options are unclear.
    return _in_library(outbound, seconds, code)


def _is_left_to_caller(outbound: Outbound, wait: Wait, seconds: float) -> bool:
    """Whether the project's own wrapper has a `timeout` in seconds, which this caller does not give."""
    if not wait.note.endswith("leaves `timeout` at None"):
        return False
    if outbound.library.name == "pycurl":  # It takes whole seconds, and has another option for milliseconds.
        return seconds % 1 == 0 and not outbound.scope.mentions("timeout_ms")
    return outbound.library.name in _TAKE_TIMEOUT


def _in_library(outbound: Outbound, seconds: float, code: Codebase) -> list[Edit]:
    call, library = outbound.call, outbound.library.name
    if library == "http.client" and len(call.args) > (1 if last_name(call) == "Http" else 2):
        raise Unsafe  # The next argument by position is the timeout.
    if library in _TAKE_TIMEOUT and last_name(call) not in ("urlretrieve", "send"):
        return add_keyword(call, "timeout", f"{seconds:g}")
    if library == "gRPC" and _is_unary(outbound, code):
        return add_keyword(call, "timeout", f"{seconds:g}")
    if library == "aiohttp" and _reads_whole_answer(outbound):
        name, imports = imported(call, "aiohttp", "ClientTimeout")
        return [*imports, *add_keyword(call, "timeout", f"{name}(total={seconds:g})")]
    if library == "redis" and not argument(call, "connection_pool", 4) and not code.anywhere(_BLOCKS_ON_REDIS):
        return add_keyword(call, "socket_timeout", f"{seconds:g}")
    if library == "psycopg" and last_name(call) == "connect":
        return add_keyword(call, "connect_timeout", str(math.ceil(seconds)))
    raise Unsafe


def is_stream(outbound: Outbound, code: Codebase) -> bool:
    """Whether the answer may rightly take as long as it likes, or fall silent for a while."""
    for each in (outbound, *code.uses.get(outbound.call, ())):
        streams = argument(each.call, "stream")
        if (streams and not is_constant(streams, False)) or each.scope.mentions(_STREAMS):
            return True
        if re.search(_STREAMS, each.url.lower()):
            return True
    return False


def _reads_whole_answer(outbound: Outbound) -> bool:
    scope = outbound.scope
    return scope.mentions("^(json|text)$") and not scope.mentions("^(content|read)$")


def _is_unary(outbound: Outbound, code: Codebase) -> bool:
    """One message goes in, and a field of the result is read, which a stream of messages does not have."""
    call = outbound.call
    if not re.search(r"_pb2\.[\w.]+\(\)$", code.reader.path(argument(call, "request", 0))):
        return False
    result = with_await(call)
    uses = [parent(result)]
    target = uses[0].targets[0] if isinstance(uses[0], ast.Assign) else None
    if isinstance(target, ast.Name) and len(outbound.scope.bindings.get(target.id, ())) == 1:
        uses = [parent(name) for name in find(outbound.scope.node.body, ast.Name) if name.id == target.id]
    return any(isinstance(use, ast.Attribute) and getattr(parent(use), "func", None) is not use for use in uses)
