"""Signs that a package which is not in `libraries.toml` is the SDK of a remote service.

Most applications use some that no table lists. They come in two shapes: a client object that is given an address or a
key, and resource classes, as in `lob.Letter.create(...)`, whose key is set once for the whole package.
"""

import re

from seawall._check.model.libraries import is_one_of
from seawall._check.model.reader import Reader
from seawall._check.model.scopes import LexicalScope, scope_of
from seawall._check.model.syntax import last_name
from seawall._check.model.values import Foreign

_SECRETS = r"token$|api_?key$|password$|secret$"
_REMOTE_METHOD = r"(?!a?close|_|set_|add_|(\w+\.)?headers\.)[\w.]+"
_MAKER = r"\.([A-Z]\w+|connect|client|login)$"
_FACTORY = r"\.(create|from_\w+)$"
_RESOURCE_METHOD = r"\w+(\.[a-z_]+)?\.[A-Z]\w+\.(create|retrieve|list|find|update|modify|delete|cancel|abort|send)"


def is_client_method(route: Foreign) -> bool:
    made_by, _, method = route.path.partition("().")
    if len(route.calls) > 1 or not re.fullmatch(_REMOTE_METHOD, method):
        return False
    maker = re.sub(_FACTORY, "", made_by)
    if is_one_of("sdk_clients", maker):
        return True
    if not route.calls or is_one_of("not_clients", maker) or not re.search(_MAKER, maker):
        return False
    making = route.calls[0]
    given = [*(each.arg or "" for each in making.keywords), *map(last_name, making.args)]
    is_namesake = maker.rpartition(".")[2].lower() == maker.partition(".")[0]  # As `zenpy.Zenpy` is.
    is_addressed = any(is_one_of("credentials", each.lower()) for each in given)
    return is_addressed or (is_namesake and scope_of(making).mentions(_SECRETS))


def is_resource_method(route: Foreign) -> bool:
    return re.fullmatch(_RESOURCE_METHOD, route.path) is not None


def packages_given_keys(scopes: list[LexicalScope], reader: Reader) -> set[str]:
    """Those for which the project sets a key, as with `lob.api_key = ...` or `payplug.set_secret_key(...)`."""
    stores = (each for scope in scopes for each in scope.stores if is_one_of("credentials", last_name(each)))
    setters = [name for name in reader.named if name.startswith("set_") and is_one_of("credentials", name[4:])]
    paths = [reader.path(each) for each in (*stores, *(call.func for call in reader.calls_named(*setters)))]
    return {path.partition(".")[0] for path in paths if re.fullmatch(r"\w+\.\w+", path)}
