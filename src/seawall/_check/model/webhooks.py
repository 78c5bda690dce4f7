"""The routes that receive webhooks. A sender repeats a delivery that was not answered in time, as a broker does."""

import ast
import re
from collections.abc import Iterator

from seawall._check.model.entries import ConsumerEntry, RouteEntry, handles_requests
from seawall._check.model.reader import Reader
from seawall._check.model.scopes import LexicalScope, scope_of
from seawall._check.model.syntax import last_name, mentions

_HOOK = r"web_?hook|status_?callback|(?<![a-z])(ipn|hooks?)(?![a-z])"
_CALLBACK = r"callback|postback|(payment|order)_?notif"
_SIGNS_IN = r"auth|login|sign.?in|saml|sso|oidc|openid|connect|install|redirect"
_RECEIVES = r"^receive_|/(receive|incoming|inbound)/?$"
_MANAGES = r"(?<![a-z])(add|create|new|edit|update|delete|remove|list|test|register|resend|retry|replay|send)(?![a-z])"
_ACCESS = ("permission_classes", "authentication_classes")
_FOR_SENDERS = r"^allow|signed|signature|hmac|secret|hook\w*auth"
_CHECKS = r"_*(verify|validate|check)_"
_VERIFIES = r"^construct_event$|^compare_digest$|[-_]signature|^signature$"


def webhook_receivers(scopes: list[LexicalScope], routes: list[RouteEntry], reader: Reader) -> Iterator[ConsumerEntry]:
    paths = {route.handler: route.path for route in routes}
    verifying = set(map(scope_of, reader.calls_named("construct_event")))
    for scope in (each for each in scopes if each.is_function):
        names = f"{scope.qualified_name} {paths.get(scope, '')}".lower()
        is_signed = _is_for_signed_requests(scope) or _has_verifier(scope) or scope in verifying
        is_signed = is_signed or (scope in paths and _checks_sender(scope, reader))
        if not (is_signed or _is_named_as_hook(names) or re.search(_RECEIVES, names)):
            continue
        if (scope in paths or handles_requests(scope, reader)) and _receives(scope, names, is_signed):
            yield ConsumerEntry(scope.node, scope.node.body, "webhook")


def _is_named_as_hook(names: str) -> bool:
    """The callback of a sign-in is a page to which a browser returns."""
    return bool(re.search(_HOOK, names) or (re.search(_CALLBACK, names) and not re.search(_SIGNS_IN, names)))


def _is_for_signed_requests(view: LexicalScope) -> bool:
    return view.name == "post" and mentions(_access_classes(view), "signed|signature|hmac")


def _has_verifier(view: LexicalScope) -> bool:
    """Whether a decorator of the project's verifies the sender of a request that no browser makes."""
    decorators = view.decorators if view.decorated("csrf_exempt") else []
    return any(re.search("verif|signature|signed|hmac", last_name(each)) for each in decorators)


def _checks_sender(view: LexicalScope, reader: Reader) -> bool:
    """Whether it has a helper verify the signature of the request itself, as against that of a token."""
    checks = (each for each in view.calls if re.match(_CHECKS, last_name(each)) and mentions(each.args, "^request$"))
    return any(helper.mentions(_VERIFIES) for each in checks for helper in reader.targets.get(each, ()))


def _receives(view: LexicalScope, names: str, is_signed: bool) -> bool:
    """As against a page on which users manage their webhooks."""
    needs_login = mentions(view.decorators, "login_required|permission") and not mentions(view.decorators, "^allowany$")
    if needs_login or view.mentions("^(current_user|get_current_user)$"):
        return False
    if (access := _access_to_class(view)) is not None:
        return view.name in ("post", "create") and access and not re.search(_MANAGES, names.replace(".create", ""))
    is_post = view.name == "post" or mentions(view.decorators, "^(post|require_post|csrf_exempt)$")
    if not is_post or re.search(_MANAGES, names):
        return False
    if is_signed or (_is_named_as_hook(names) and (view.mentions(_VERIFIES) or view.decorated("csrf_exempt"))):
        return True
    is_for_one_sender = re.search(r"/(web)?hooks?/[a-z]\w+/?$|webhook(/?$| |\w*\.post )", names)
    names_user = any(last_name(each) == "user" for each in ast.walk(view.node))
    return bool(is_for_one_sender or re.search(_RECEIVES, names)) and not names_user


def _access_classes(view: LexicalScope) -> list[ast.expr]:
    bindings = view.owner.bindings if view.owner else {}
    return [each.value for name in _ACCESS for each in bindings.get(name, ()) if each.value]


def _access_to_class(view: LexicalScope) -> bool | None:
    """Whether a class of Django REST Framework's lets a sender in, and not users. None if it does not say."""
    given = _access_classes(view)
    if mentions(given, "^is(authenticated|admin)"):
        return False
    is_open = any(isinstance(each, (ast.List, ast.Tuple)) and not each.elts for each in given)
    return True if is_open or mentions(given, _FOR_SENDERS) else None
