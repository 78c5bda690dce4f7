"""Check 12: a workflow across services can undo its steps, and a test shows it."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator

from seawall._check.model.codebase import Codebase
from seawall._check.model.deliveries import follows_failure
from seawall._check.model.entries import saga_steps
from seawall._check.model.idempotency_keys import has_key
from seawall._check.model.outbound import Reach, host_of
from seawall._check.model.scopes import LexicalScope, scope_of
from seawall._check.model.syntax import (
    argument,
    can_both_run,
    dotted,
    enclosing,
    find,
    is_discarded,
    is_log,
    last_name,
    receiver,
    start,
    with_await,
)
from seawall._check.model.values import Instance
from seawall._check.rules.contract import RuleVerdict, rule
from seawall._check.rules.kept_claims import kept_claims
from seawall._check.rules.stuck_states import stuck_states
from seawall._check.rules.write_pairs import holds_result, subjects

_COMMITS = (
    r"charge|payment|(?<![a-z])pay(?![a-z])|reserv|debit|withdraw|transfer|booking|(?<![a-z])book(?![a-z])|provision"
)
_UNDOES = r"undo|compensat|rollback|roll_back|revert|refund|release|cancel|void|delete|restore"
_UNDOES_PAYMENT = r"refund|cancel|void|revers|undo|compensat|customers?[._]delete|delete_customer"
_SAVES = ("save", "asave", "create", "acreate")
_FLOW = """
    import requests

    def checkout(order):
        requests.post("https://stock.example/reservations", json=order, timeout=2).raise_for_status()
        {}
"""
_CHARGE = 'requests.post("https://pay.example/charges", json=order, timeout=2).raise_for_status()'


@rule(
    "compensation",
    check="Compensation",
    section="Sagas",
    why="When a later step fails, the earlier ones stay done: stock stays reserved, or a customer stays charged.",
    fix="Give each step an undo, run the undos in reverse when a step fails, and test that path.",
    bad=_FLOW.format(_CHARGE),
    good=_FLOW.format(f"""try:
            {_CHARGE}
        except requests.RequestException:
            requests.delete(f"https://stock.example/reservations/{{order['id']}}", timeout=2)
            raise"""),
)
def compensation(code: Codebase) -> Iterator[RuleVerdict]:
    sagas: dict[ast.Call, list[ast.Call]] = defaultdict(list)
    for saga_call, step in saga_steps(code.reader):
        sagas[saga_call].append(step)
    for saga_call, steps in sagas.items():
        yield from _declared(saga_call, sorted(steps, key=lambda step: (step.end_lineno, step.end_col_offset)), code)
    for function in filter(code.outbounds.may_alter, code.scopes):
        yield from _written(function, code)
        yield from _paid_before_commit(function, code)
        yield from _made_before_record(function, code)
    yield from stuck_states(code)
    yield from kept_claims(code)


def _declared(saga: ast.Call, steps: list[ast.Call], code: Codebase) -> Iterator[RuleVerdict]:
    name = code.reader.text(argument(saga, "name", 0))
    for step in steps:
        if code.reader.is_only(argument(step, "pivot"), True):
            return  # From here on the saga only goes forward.
        undo, action = argument(step, "undo"), argument(step, "function", 1)
        at = argument(step, "name", 0) or step if isinstance(receiver(step), ast.Call) else step  # A chain starts once.
        if undo and not code.reader.is_only(undo, None):
            yield _tested(at, [last_name(undo)], name, code)
            continue
        bodies = [statement for each in code.reader.functions(action) for statement in each.node.body]
        changes = any(map(code.outbounds.is_write, code.outbounds.reached(bodies)))
        changes = changes or any(map(code.database.writes, find(bodies, ast.Call)))
        if changes and step is not steps[-1]:
            yield RuleVerdict("defect", at, "This step changes something, and has no undo.", f"saga {name}")
        else:
            yield RuleVerdict("review", at, "A step has no undo; it may need none.", f"saga {name}")


def _tested(at: ast.AST, undos: list[str], workflow: str, code: Codebase) -> RuleVerdict:
    about = [text for text in code.test_texts if workflow in text]
    if any(sign in text for sign in (*undos, "compensated", "explore_saga") if sign for text in about):
        return RuleVerdict("pass", at)
    return RuleVerdict("review", at, "No test was seen to reach its undo.", f"saga {workflow}")


def _written(function: LexicalScope, code: Codebase) -> Iterator[RuleVerdict]:
    reaches = [r for call in function.calls for r in code.outbounds.through(call) if _is_step(r, code)]
    steps = sorted({reach.site: reach for reach in reaches}.values(), key=lambda reach: start(reach.site))[:20]
    pairs = [(a, b) for i, a in enumerate(steps) for b in steps[i + 1 :] if can_both_run(a.site, b.site)]
    pairs = [(a, b) for a, b in pairs if _service(a, code) != _service(b, code) and code.outbounds.failure_escapes(b)]
    if not pairs:
        return
    recovery = [call for attempt in function.tries for call in find([*attempt.handlers, *attempt.finalbody], ast.Call)]
    undos = [c for c in recovery if not is_log(c) and (code.outbounds.through(c) or re.search(_UNDOES, last_name(c)))]
    if undos or function.mentions("compensat|^callback$|push_async_callback"):
        yield _tested(undos[0] if undos else steps[0].site, [last_name(undo) for undo in undos], function.name, code)
        return
    for first, later in pairs:
        asked = code.reader.strings(argument(first.site, "path", 0))
        purpose = [
            last_name(first.site),
            first.outbound.url,
            *(each.path for each in first.outbound.routes[:1]),
            *asked,
        ]
        if code.outbounds.is_payment(first) or re.search(_COMMITS, " ".join(purpose).lower()):
            message = f"If the step at line {later.site.lineno} fails, nothing undoes this one."
            yield RuleVerdict("defect", first.site, message, f"saga {function.name}", fix_at=later.site)
            return
    yield RuleVerdict("review", pairs[0][0].site, "Several services are changed in turn, with no undo.", "workflows")


def _paid_before_commit(function: LexicalScope, code: Codebase) -> Iterator[RuleVerdict]:
    """A payment that is made while its record is uncommitted stays made when the commit fails."""
    reaches = (reach for call in function.calls for reach in code.outbounds.through(call) if reach.hops <= 2)
    payment = next(filter(code.outbounds.is_payment, reaches), None)
    if payment is None or follows_failure(payment.site):
        return
    is_intent = any("intent" in route.path.lower() for route in payment.outbound.routes)
    if is_intent and not any(scope_of(call).mentions("^confirm$") for call in payment.calls):
        return  # It moves no money until it is confirmed.
    site = payment.site
    writes = [call for call in code.database.writes_in(function) if call is not site and can_both_run(call, site)]
    before, after = [c for c in writes if start(c) < start(site)], [c for c in writes if start(c) > start(site)]
    is_recorded = before and last_name(before[-1]) not in ("add", "add_all", "merge", "flush", "execute")
    commits_later = not is_recorded and any(last_name(call) == "commit" for call in after)
    is_recorded_below = payment.hops and code.database.distance(site) is not None
    is_saved_later = not before and not is_recorded_below and any(_saves(call, payment, code) for call in after)
    if not commits_later and not is_saved_later and not (writes and code.database.in_transaction(site)):
        return
    if _undos(function) or has_key(payment, function.node.body, code) or function.mentions("^manual$"):
        yield RuleVerdict("pass", site)
    else:
        message = "This payment is made before the commit that records it; if that fails, nothing undoes it."
        yield RuleVerdict("defect", site, message, f"saga {function.name}", payment)


def _saves(write: ast.Call, payment: Reach, code: Codebase) -> bool:
    """Where either step is out of sight, a write on a branch of its own may be about something else."""
    if last_name(write) in _SAVES and not payment.hops:
        return True
    branch = enclosing(write, ast.If)
    tests_outcome = branch is not None and not subjects(payment.site).isdisjoint(
        map(dotted, find(branch.test, ast.Name))
    )
    is_sure = branch is enclosing(payment.site, ast.If) or tests_outcome
    return is_sure and (last_name(write) in _SAVES or code.database.distance(write) in (0, 1))


def _undos(function: LexicalScope) -> list[ast.Call]:
    recovery = find([each for attempt in function.tries for each in attempt.handlers], ast.Call)
    return [call for call in recovery if re.search(_UNDOES_PAYMENT, dotted(call).lower())]


def _made_before_record(function: LexicalScope, code: Codebase) -> Iterator[RuleVerdict]:
    """Something else that Stripe keeps, such as a customer, is made with no key and recorded later."""
    for made in (reach for call in function.calls for reach in code.outbounds.through(call) if reach.hops <= 1):
        outbound, is_unkept = made.outbound, is_discarded(with_await(made.site))
        if made.hops and (code.database.writes_in(outbound.scope) or is_unkept):
            continue  # It is judged where it is recorded.
        if outbound.library.name != "Stripe" or not outbound.writes or code.outbounds.is_payment(made):
            continue
        later = [call for call in code.database.writes_in(function) if start(call) > start(made.site)]
        later = [call for call in later if can_both_run(call, made.site)]
        if not later or has_key(made, function.node.body, code):
            continue
        if _undos(function):
            yield RuleVerdict("pass", made.site)
        elif is_unkept or _is_recorded(made.site, later):
            message = "This is made with no key before its record is saved, so a failure orphans it."
            yield RuleVerdict("defect", made.site, message, code.dependency(outbound), made)
        else:
            message = "This is made with no key before a database write, which may not be its record."
            yield RuleVerdict("review", made.site, message, code.dependency(outbound), made)


def _is_recorded(made: ast.Call, writes: list[ast.Call]) -> bool:
    """Whether its result goes into one of these writes, or into an attribute that a session may save."""
    stores = (each for each in scope_of(made).stores if isinstance(each, ast.Attribute))
    assignments = filter(None, (enclosing(each, ast.Assign) for each in stores))
    return any(made in find(each, ast.Call) or holds_result(each, made) for each in (*writes, *assignments))


def _service(step: Reach, code: Codebase) -> object:
    """Two objects of one client class stand for two services if they were given different addresses."""
    client = receiver(step.site)
    made = [v.call for v in code.reader.values(client) if isinstance(v, Instance) and v.call] if client else []
    given = [each for call in made[:1] for each in (*call.args, *(keyword.value for keyword in call.keywords))]
    return next(filter(None, (host_of(code.reader.text(each)) for each in given)), code.dependency(step.outbound))


def _is_step(reach: Reach, code: Codebase) -> bool:
    outbound = reach.outbound
    if outbound.library.kind not in ("http", "rpc", "api") or outbound.publishes or reach.hops > 2:
        return False
    is_login = re.search("token|login|auth", f"{outbound.url} {scope_of(outbound.call).name}".lower())
    return code.outbounds.is_write(reach) and not is_login and not enclosing(reach.site, ast.ExceptHandler)
