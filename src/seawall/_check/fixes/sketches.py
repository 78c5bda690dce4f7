"""The shape of a fix that needs a person, drawn on the user's own lines. It is shown and never applied.

A word in capitals stands for what the person must supply. `retry_sketches` has those for the rules on retries.
"""

import ast
import re
from contextlib import suppress

from seawall._check.edits import Edit, insert
from seawall._check.fixes.drawing import (
    Sketch,
    after,
    at_end,
    at_start,
    before,
    handed_to,
    in_file_of,
    in_try,
    instead,
    statement_of,
    with_option,
)
from seawall._check.fixes.retry_sketches import RETRY_SKETCHES, declared, with_key
from seawall._check.fixes.timeouts import is_stream
from seawall._check.fixes.writing import Project, Unsafe, wrap
from seawall._check.model.libraries import is_one_of
from seawall._check.model.outbound import Outbound
from seawall._check.model.scopes import scope_of
from seawall._check.model.syntax import (
    LOOPS,
    argument,
    dotted,
    is_discarded,
    last_name,
    parent,
    receiver,
    start,
    with_await,
)
from seawall._check.reading.sources import Text
from seawall._check.rules.contract import Line, RuleVerdict

_TIMEOUTS = {
    "boto3": ("config", "Config(connect_timeout=SECONDS, read_timeout=SECONDS)"),
    "MinIO": ("http_client", "urllib3.PoolManager(timeout=SECONDS)"),
    "Twilio": ("http_client", "TwilioHttpClient(timeout=SECONDS)"),
    "Zeep": ("transport", "Transport(operation_timeout=SECONDS)"),
    "XML-RPC": ("transport", "TRANSPORT_WITH_A_TIMEOUT"),
}
_LIVENESS_PATH = "PATH_THAT_ONLY_SAYS_ALIVE"
_TO_DEAD_LETTERS = "SEND_TO_DEAD_LETTER_QUEUE(MESSAGE)"
_MOST_PROBE_LINES = 12


def sketch(rule: str, verdict: RuleVerdict, project: Project, file: Text) -> list[Edit]:
    at = verdict.at
    if isinstance(at, Line):
        return _in_deployment(rule, at, file)
    with suppress(Unsafe):
        edits = _SKETCHES[rule](at, verdict, project)
        if scope_of(at).source.restated.isdisjoint(edit.line for edit in edits):
            return edits
    return []


def _in_deployment(rule: str, at: Line, file: Text) -> list[Edit]:
    """A liveness probe gets a path of its own, and nginx loses `non_idempotent`."""
    is_probe = rule == "probe"
    pattern = rb"""\bpath["']?: *["']?([^\s"',}]+)""" if is_probe else rb"( ?\bnon_idempotent)"
    for number, line in enumerate(file.lines[at.number - 1 : at.number + _MOST_PROBE_LINES], at.number):
        if number > at.number and re.match(r"\W*(readiness|startup)Probe", line):
            break
        if found := re.search(pattern, line.encode()):
            return [Edit(number, *found.span(1), _LIVENESS_PATH if is_probe else "")]
    first = file.lines[at.number - 1]
    if is_probe and first.lstrip().startswith("<<"):  # It takes its path from another probe.
        return [insert((at.number, 0), f"{first.partition('<<')[0]}httpGet: {{path: {_LIVENESS_PATH}, port: PORT}}\n")]
    return []


def _timeout(at: ast.AST, verdict: RuleVerdict, project: Project) -> list[Edit]:
    outbound = next((outbound for outbound, _ in project.waits.get(at, [])), None)
    if outbound is None or at is not outbound.call:  # It calls the project's own wrapper.
        return with_option(at, "timeout", "SECONDS")
    library, call = outbound.library, outbound.call
    option = library.timeout_options[0]
    if library.name == "aiohttp":
        part = "sock_read" if is_stream(outbound, project.code) else "total"
        return with_option(at, "timeout", f"aiohttp.ClientTimeout({part}=SECONDS)")
    if library.name in _TIMEOUTS:
        return with_option(at, *_TIMEOUTS[library.name])
    if library.name == "SQLAlchemy" and (given := argument(call, "connect_args")):
        return wrap(given, "{**", ', "connect_timeout": SECONDS}')
    if library.name == "SQLAlchemy" or "client_kwargs" in library.holders:
        return with_option(at, library.holders[0], f'{{"{option}": SECONDS}}')
    if library.name == "gRPC" and is_stream(outbound, project.code):
        return before(at, 'CHANNEL_OPTIONS = [("grpc.keepalive_time_ms", MILLISECONDS)]  # A deadline ends a stream.')
    if library.set_on == "settings":
        return before(at, f"{option} = SECONDS  # In the settings.")
    if library.set_on == "setter":
        return _by_setter(outbound)
    if option == "asyncio.timeout":
        return wrap(call, "asyncio.wait_for(", ", SECONDS)")
    if last_name(call) in ("system", "getoutput", "getstatusoutput"):
        return [*instead(call.func, "subprocess.run"), *with_option(at, "shell", "True, timeout=SECONDS")]
    if last_name(call) == "urlretrieve":
        return before(at, "socket.setdefaulttimeout(SECONDS)")
    return with_option(at, option, "MILLISECONDS" if option.upper().endswith("MS") else "SECONDS")


def _by_setter(outbound: Outbound) -> list[Edit]:
    setter = "settimeout(SECONDS)" if outbound.library.kind == "socket" else "setopt(pycurl.TIMEOUT, SECONDS)"
    if not outbound.makes_client:
        return before(outbound.call, f"{dotted(receiver(outbound.call))}.{setter}")
    return _on_result(outbound.call, setter)


def _on_result(call: ast.AST, method: str) -> list[Edit]:
    """Calls a method of what this call gives."""
    if not isinstance(call, ast.Call):
        raise Unsafe
    result = with_await(call)
    match parent(result):
        case ast.Assign(targets=[target]) | ast.AnnAssign(target=target) if dotted(target):
            return after(call, f"{dotted(target)}.{method}")
        case ast.withitem(optional_vars=ast.Name(id=name)) as item if body := getattr(parent(item), "body", None):
            return before(body[0], f"{name}.{method}")
        case ast.Expr():
            return wrap(call, "", f".{method}") if result is call else wrap(result, "(", f").{method}")
    return wrap(result, "WITH_TIMEOUT(" if "SECONDS" in method else "RAISE_IF_FAILED(", ")")


def _deadline(at: ast.AST, verdict: RuleVerdict, project: Project) -> list[Edit]:
    if isinstance(at, ast.Call) and at in project.code.graph.threaded and last_name(at) != "to_thread":
        function = at.args[last_name(at) == "run_in_executor"]
        if last_name(at) == "map":
            return wrap(function, "lambda item, context=copy_context(): context.copy().run(", ", item)")
        return [insert(start(function), "copy_context().run, ")]
    return with_option(at, "timeout", "TIME_LEFT")


def _breaker(at: ast.AST, verdict: RuleVerdict, project: Project) -> list[Edit]:
    function = scope_of(at)
    while function.outer and function.outer.outer:
        function = function.outer
    top = min(start(each) for each in (function.node, *function.decorators))[0]
    return [insert((top, 0), f"DEPENDENCY = {dotted(at)}(ARGUMENTS)\n"), *instead(at, "DEPENDENCY")]


def _isolation(at: ast.AST, verdict: RuleVerdict, project: Project) -> list[Edit]:
    if not isinstance(at, ast.expr):
        raise Unsafe
    return wrap(at, "{name: ", " for name in DEPENDENCIES}")


def _unbounded_queue(at: ast.AST, verdict: RuleVerdict, project: Project) -> list[Edit]:
    if not isinstance(at, ast.Call):
        raise Unsafe
    path = project.code.reader.path(at.func)
    if path.startswith("grpc."):
        return with_option(at, "maximum_concurrent_rpcs", "SIZE")
    if path.endswith("SimpleQueue"):
        return instead(at, "queue.Queue(maxsize=SIZE)")
    if not is_one_of("executors", path):
        return instead(at.args[0], "SIZE") if at.args else with_option(at, "maxsize", "SIZE")
    return after(at, "SLOTS = threading.BoundedSemaphore(SIZE)  # Acquire before `submit`; release when it is done.")


def _silent_fallback(at: ast.AST, verdict: RuleVerdict, project: Project) -> list[Edit]:
    if isinstance(verdict.fix_at, ast.ExceptHandler):  # A cache keeps what it returns.
        return at_end(verdict.fix_at.body, "raise  # Fall back in a caller, outside the cache.")
    if verdict.fix_at:  # It is a response that is tested for truth.
        return wrap(at, "", " is not None") if isinstance(at, ast.expr) else []
    if verdict.handler is None:
        return _on_result(at, "raise_for_status()")
    if verdict.handler.body:
        return at_end(verdict.handler.body, 'LOGGER.warning("A remote call failed")')
    return in_try(at, 'LOGGER.warning("A remote call failed")', "raise")  # It is in `with suppress(...)`.


def _idempotent_consumer(at: ast.AST, verdict: RuleVerdict, project: Project) -> list[Edit]:
    body = next(each.body for each in (*project.code.consumers, *project.code.webhooks) if each.at is at)
    if in_file_of(at, body[0]) is at:
        raise Unsafe
    leave = "continue" if isinstance(parent(body[0]), LOOPS) else "return"
    return at_start(
        body, "not RECORD_ONCE(MESSAGE_ID)", f"{leave}  # Record it in the transaction that has the effect."
    )


def _dead_letter(at: ast.AST, verdict: RuleVerdict, project: Project) -> list[Edit]:
    if verdict.handler:  # A webhook's sender has to hear of the failure.
        return at_end(verdict.handler.body, "raise")
    fault = in_file_of(at, verdict.fix_at)
    if isinstance(fault, ast.For):
        return in_try(at, "RECORD_THE_FAILURE(ITEM)", "continue")
    if isinstance(fault, ast.ExceptHandler):
        return at_end(fault.body, _TO_DEAD_LETTERS)
    if isinstance(fault, ast.keyword):
        return instead(fault.value, "None" if fault.arg == "exc" else "False")
    if isinstance(fault, ast.Call) and re.search("nack|reject|requeue", last_name(fault)):
        if last_name(fault) == "requeue":
            return instead(fault.func, f"{dotted(receiver(fault))}.reject")
        return with_option(fault, "requeue", "False")
    if verdict.about:  # A task has used up its retries.
        return before(fault, _TO_DEAD_LETTERS)
    return in_try(fault, _TO_DEAD_LETTERS, "ACKNOWLEDGE(MESSAGE)", "return")


def _fire_and_forget(at: ast.AST, verdict: RuleVerdict, project: Project) -> list[Edit]:
    if verdict.handler and verdict.handler.body:
        return at_end(verdict.handler.body, "raise  # Or store the message, and send it again later.")
    if not isinstance(at, ast.Call):
        raise Unsafe
    if verdict.handler:
        return handed_to("ADD_TO_OUTBOX", at)
    if last_name(at) == "add_task":
        return instead(at.func, "ADD_TO_OUTBOX")
    if verdict.fix_at:  # It is the decorator of a task that has no retry.
        return declared(verdict.fix_at, "autoretry_for", "TRANSIENT_ERRORS, retry_backoff=True")
    outbound = project.code.outbounds.at.get(at)
    if outbound and outbound.library.kind == "mail":
        calls = (at, *(call for route in outbound.routes for call in route.calls))
        silenced = in_file_of(at, *(call for call in calls if argument(call, "fail_silently")))
        return with_option(silenced, "fail_silently", "False")
    if outbound and outbound.library.kind == "http":
        return _on_result(at, "raise_for_status()")
    if last_name(at) == "produce":
        return with_option(at, "on_delivery", "REPORT_FAILURE")
    if outbound:
        return wrap(at, "RAISE_IF_FAILED(", ")")
    if verdict.cause:  # A function of the project's tells of the failure in its result.
        return wrap(at, "RAISE_IF_FAILED(", ")")
    if last_name(at) in ("create_task", "ensure_future"):
        return wrap(at, "await ", "")
    return _on_result(at, "result()") if last_name(at) == "submit" else instead(at, "ADD_TO_OUTBOX(MESSAGE)")


def _compensation(at: ast.AST, verdict: RuleVerdict, project: Project) -> list[Edit]:
    if verdict.about:
        return with_key(at, verdict.about, "KEY_OF_THIS_OPERATION")
    if verdict.fix_at is None:  # It is a saga's step, or that step's name.
        return with_option(at if isinstance(at, ast.Call) else parent(at) or at, "undo", "UNDO")
    if verdict.fix_at is at:  # A row waits for this step.
        return in_try(at, "MARK_THE_ROW_AS_FAILED()", "raise")
    return in_try(verdict.fix_at, f"UNDO_THE_STEP_AT_LINE_{start(at)[0]}()", "raise")


def _probe(at: ast.AST, verdict: RuleVerdict, project: Project) -> list[Edit]:
    touch = verdict.fix_at
    if not isinstance(touch, ast.Call):
        raise Unsafe
    if is_discarded(with_await(touch)):
        return instead(statement_of(touch), "CHECK_THIS_PROCESS_ALONE()")
    return instead(with_await(touch), "STATE_OF_THIS_PROCESS")


_SKETCHES: dict[str, Sketch] = {
    **RETRY_SKETCHES,
    "timeout": _timeout,
    "deadline": _deadline,
    "breaker": _breaker,
    "isolation": _isolation,
    "unbounded-queue": _unbounded_queue,
    "blocking-call": lambda at, verdict, project: handed_to("await asyncio.to_thread", at),
    "open-transaction": lambda at, verdict, project: handed_to("CALL_OUTSIDE_THE_TRANSACTION", at),
    "silent-fallback": _silent_fallback,
    "idempotent-consumer": _idempotent_consumer,
    "dead-letter": _dead_letter,
    "dual-write": lambda at, verdict, project: handed_to("ADD_TO_OUTBOX_IN_THE_TRANSACTION", at),
    "fire-and-forget": _fire_and_forget,
    "compensation": _compensation,
    "probe": _probe,
}
