"""The shape of a fix that needs a person, drawn on the user's own lines. It is shown and never applied.

A word in capitals stands for what the person must supply.
"""

import ast
from collections.abc import Callable
from contextlib import suppress

from seawall._check.edits import Edit, insert
from seawall._check.fixes.timeouts import is_stream
from seawall._check.fixes.writing import Project, Unsafe, add_keyword, end, indent_of, replace, text_before, wrap
from seawall._check.model.scopes import scope_of
from seawall._check.model.syntax import EXITS, FUNCTIONS, argument, enclosing, is_constant, last_name, parent, start
from seawall._check.rules.contract import Line, Verdict

Sketch = Callable[[ast.AST, Verdict, Project], list[Edit]]

_OPTIONS = {
    "jitter": {
        "tenacity": ("wait", "wait_random_exponential(max=SECONDS)"),
        "urllib3": ("backoff_jitter", "SECONDS"),
        "stamina": ("wait_jitter", "SECONDS"),
        "Celery": ("retry_backoff", "True"),
    },
    "unbounded-retry": {
        "tenacity": ("stop", "stop_after_attempt(ATTEMPTS)"),
        "backoff": ("max_tries", "ATTEMPTS"),
        "stamina": ("attempts", "ATTEMPTS"),
        "urllib3": ("total", "RETRIES"),
        "Celery": ("max_retries", "RETRIES"),
    },
    "retry-classification": {
        "tenacity": ("retry", "retry_if_exception(IS_TRANSIENT)"),
        "backoff": ("giveup", "IS_PERMANENT"),
        "stamina": ("on", "IS_TRANSIENT"),
        "urllib3": ("status_forcelist", "RETRYABLE_STATUSES"),
    },
    "nested-retry": {
        "tenacity": ("stop", "stop_after_attempt(1)"),
        "backoff": ("max_tries", "1"),
        "stamina": ("attempts", "1"),
    },
}
"""For each rule and retry library, the option that mends it."""

_LINES_BEFORE = {
    "timeout": "# Limit this call to SECONDS, here or where its client is made.",
    "deadline": "# Pass on the time that is left until the deadline.",
    "retry-safety": "# Make a key for each operation before its first attempt, and send that key with every attempt.",
    "jitter": "# Between attempts: time.sleep(random.uniform(0, SECONDS * 2**attempt))",
    "unbounded-retry": "# Count the attempts, and raise the error after ATTEMPTS.",
    "retry-classification": "# Before another attempt: if not IS_TRANSIENT(error): raise",
    "nested-retry": "# Make one attempt here, or switch off the retry beneath.",
    "breaker": "# Move this to the top of the module, so that it is made once.",
    "isolation": "# Make one of these for each dependency.",
    "silent-fallback": '# Where this fails: logger.warning("A remote call failed"), or let the error out.',
    "idempotent-consumer": "if not RECORD_ONCE(MESSAGE_ID): return  # In the transaction that has the effect.",
    "dead-letter": "# After ATTEMPTS deliveries: send the message to DEAD_LETTER_QUEUE, and acknowledge it.",
    "fire-and-forget": "# Keep this call's result and wait for it, or store the work in an outbox first.",
    "compensation": "# Put this step in a `try`, and on failure UNDO the steps before it.",
}


def sketch(rule: str, verdict: Verdict, project: Project) -> list[Edit]:
    at = verdict.at
    if isinstance(at, Line):
        return []
    edits: list[Edit] = []
    with suppress(Unsafe):
        if rule in _OPTIONS:
            edits = _in_retry(rule, at, project)
        elif rule in _SKETCHES:
            edits = _SKETCHES[rule](at, verdict, project)
    if edits and scope_of(at).source.restated.isdisjoint(edit.line for edit in edits):
        return edits
    return [_line_before(at, _LINES_BEFORE[rule])] if rule in _LINES_BEFORE else []


def _line_before(at: ast.AST, text: str) -> Edit:
    statement = at if isinstance(at, ast.stmt) else enclosing(at, ast.stmt) or at
    if at in getattr(parent(at), "decorator_list", ()):
        statement = at
    elif isinstance(statement, FUNCTIONS) and not text.startswith("#"):
        statement = statement.body[0]
    return insert((start(statement)[0], 0), f"{indent_of(statement)}{text}\n")


def _at_end(handler: ast.ExceptHandler, text: str) -> list[Edit]:
    """A last statement for the handler, before the one with which it leaves."""
    if not handler.body or text_before(last := handler.body[-1]).strip():
        raise Unsafe
    if isinstance(last, (ast.Pass, ast.Return)) and text.startswith("raise"):
        return [replace(last, text)]
    if isinstance(last, EXITS):
        return [_line_before(last, text)]
    line = end(last)[0]
    return [insert((line, len(scope_of(last).source.lines[line - 1].encode())), f"\n{indent_of(last)}{text}")]


def _set(call: ast.AST, name: str, value: str) -> list[Edit]:
    if not isinstance(call, ast.Call):
        raise Unsafe
    if given := argument(call, name):
        return [replace(given, value)]
    if spread := next((each for each in call.keywords if each.arg is None), None):
        return wrap(spread.value, f'{{"{name}": {value}, **', "}")
    return add_keyword(call, name, value)


def _in_retry(rule: str, at: ast.AST, project: Project) -> list[Edit]:
    if (retry := project.retries.get(at)) is None:
        raise Unsafe
    if rule == "unbounded-retry" and isinstance(at, ast.While) and is_constant(at.test, True):
        return [Edit(at.lineno, at.col_offset, end(at.test)[1], "for attempt in range(ATTEMPTS)")]
    if rule == "retry-classification" and (caught := [each.type for each in retry.handlers if each.type]):
        return [replace(caught[0], "TRANSIENT_ERRORS")]
    if rule == "jitter" and retry.tool == "a loop" and retry.pause == "none" and retry.handlers:
        sleep = "await asyncio.sleep" if isinstance(scope_of(at).node, ast.AsyncFunctionDef) else "time.sleep"
        return _at_end(retry.handlers[0], f"{sleep}(random.uniform(0, SECONDS * 2**ATTEMPT))")
    if rule == "jitter" and retry.tool == "Celery" and isinstance(at, ast.Call) and not retry.declared_in:
        if enclosing(at, ast.stmt):  # A call of `retry`, and not the task's decorator.
            return _set(at, "countdown", "random.uniform(0, SECONDS * 2**self.request.retries)")
        if argument(at, "retry_jitter"):
            return _set(at, "retry_jitter", "True")
    return _set(at, *_OPTIONS[rule][retry.tool]) if retry.tool in _OPTIONS[rule] else []


def _timeout(at: ast.AST, verdict: Verdict, project: Project) -> list[Edit]:
    for outbound, _ in project.waits.get(at, [])[:1]:
        library = outbound.library
        if at is not outbound.call:  # It calls the project's own wrapper.
            return _set(at, "timeout", "SECONDS")
        if library.name == "aiohttp":
            part = "sock_read" if is_stream(outbound, project.code) else "total"
            return _set(at, "timeout", f"aiohttp.ClientTimeout({part}=SECONDS)")
        if library.name == "boto3":
            return _set(at, "config", "Config(connect_timeout=SECONDS, read_timeout=SECONDS)")
        if library.name == "SQLAlchemy" and isinstance(at, ast.Call) and not argument(at, "connect_args"):
            return _set(at, "connect_args", '{"connect_timeout": SECONDS}')
        if library.name == "gRPC" and is_stream(outbound, project.code):
            return [_line_before(at, "# A deadline would end this stream. Set keepalive options on its channel.")]
        option = library.timeout_options[0]
        if library.set_on in ("settings", "setter"):
            return [_line_before(at, f"# First set {option}, in the settings or on the client.")]
        if library.set_on == "client" and library.holders and library.name not in ("redis", "psycopg", "asyncpg"):
            return [_line_before(at, f"# Give `{library.holders[0]}` a `{option}` of SECONDS.")]
        return _set(at, option, "MILLISECONDS" if option.endswith("MS") else "SECONDS")
    raise Unsafe


def _retry_safety(at: ast.AST, verdict: Verdict, project: Project) -> list[Edit]:
    outbound = verdict.about and verdict.about.outbound
    if outbound and scope_of(outbound.call).source is scope_of(at).source:
        if outbound.library.name == "Stripe":
            return _set(outbound.call, "idempotency_key", "KEY_MADE_OUTSIDE_THE_RETRY")
        if outbound.library.kind == "http" and (headers := argument(outbound.call, "headers")):
            return wrap(headers, '{"Idempotency-Key": KEY_MADE_OUTSIDE_THE_RETRY, **', "}")
        if outbound.library.kind == "http":
            return _set(outbound.call, "headers", '{"Idempotency-Key": KEY_MADE_OUTSIDE_THE_RETRY}')
    raise Unsafe


def _fire_and_forget(at: ast.AST, verdict: Verdict, project: Project) -> list[Edit]:
    if verdict.handler:
        return _at_end(verdict.handler, "raise  # Or store the message, and send it again later.")
    if isinstance(at, ast.Call) and argument(at, "fail_silently"):
        return _set(at, "fail_silently", "False")
    is_async = isinstance(scope_of(at).node, ast.AsyncFunctionDef)
    if isinstance(at, ast.Call) and is_async and last_name(at) in ("create_task", "ensure_future"):
        return wrap(at, "await ", "")
    raise Unsafe


def _hand_to(function: str) -> Sketch:
    """Turns `work(a, b)` into `function(work, a, b)`."""

    def handed(at: ast.AST, verdict: Verdict, project: Project) -> list[Edit]:
        if not isinstance(at, ast.Call):
            raise Unsafe
        line, column = end(at.func)
        if scope_of(at).source.lines[line - 1].encode()[column : column + 1] != b"(":
            raise Unsafe
        is_chained = function.startswith("await") and isinstance(parent(at), (ast.Attribute, ast.Subscript))
        around = wrap(at, f"{'(' * is_chained}{function}(", ")" * is_chained)
        return [*around, Edit(line, column, column + 1, ", " * bool(at.args or at.keywords))]

    return handed


def _deadline(at: ast.AST, verdict: Verdict, project: Project) -> list[Edit]:
    return _set(at, "timeout", "TIME_LEFT") if isinstance(at, ast.Call) and argument(at, "timeout") else []


def _bounded(at: ast.AST, verdict: Verdict, project: Project) -> list[Edit]:
    if isinstance(at, ast.Call) and project.code.reader.path(at.func).endswith(".Queue"):
        return _set(at, "maxsize", "SIZE")
    return [_line_before(at, "# Refuse new work once SIZE items are waiting here.")]


_SKETCHES: dict[str, Sketch] = {
    "deadline": _deadline,
    "fire-and-forget": _fire_and_forget,
    "timeout": _timeout,
    "retry-safety": _retry_safety,
    "blocking-call": _hand_to("await asyncio.to_thread"),
    "dual-write": _hand_to("ADD_TO_OUTBOX_IN_THE_TRANSACTION"),
    "unbounded-queue": _bounded,
}
