"""What a call leaves on the error or response that it ends with, for the layers above to read.

Three layers of three attempts make 27 calls, unless each can see that the one below has already tried.
"""

from collections.abc import Iterator
from typing import NamedTuple

from seawall._calls.classify.causes import causes
from seawall._calls.classify.verdicts import RETRY_INFO

_MOST_LINKS = 1000
# These wrap an error of our clients and send nothing besides. Any other wrapper may stand for further requests.
_PLAIN_WRAPPERS = ("sqlalchemy.", "django.db.", "openai", "anthropic")


class RetryInfo(NamedTuple):
    # The id() of the dependency's state. A later call of the same dependency replaces this info.
    by: int
    retries_exhausted: bool
    # Whether any attempt may have reached the dependency.
    reached: bool
    note: str | None
    # Whether one of our HTTP clients may have sent a request with an idempotency key inside the call.
    sent_keyed_write: bool = False
    # The attempt failed before its function began. The call replaces this info when it ends.
    never_ran: bool = False
    # Whether the dependency, with its own `transient=` and `classify=`, took the last failure for transient.
    transient: bool = False


def attach_retry_info(result_or_error: object, info: RetryInfo) -> None:
    try:
        attributes = vars(result_or_error)
        earlier = attributes.get(RETRY_INFO)
        if earlier is not None and earlier.by != info.by:
            info = info._replace(
                retries_exhausted=info.retries_exhausted or earlier.retries_exhausted,
                reached=info.reached or earlier.reached,
            )
        attributes[RETRY_INFO] = info
    except TypeError:
        return  # a plain value, such as a dict that `classify=` called a failure
    if isinstance(result_or_error, BaseException) and (info.note or earlier):
        outdated = earlier.note if earlier and earlier.by == info.by else None
        notes = [note for note in attributes.pop("__notes__", ()) if note not in (outdated, info.note)]
        if notes := notes + ([info.note] if info.note else []):
            attributes["__notes__"] = notes


def record_unsent(error: BaseException, state: object) -> None:
    """Vouch that nothing reached the dependency that owns `state`, where the error alone would not prove it."""
    attach_retry_info(error, RetryInfo(id(state), retries_exhausted=False, reached=False, note=None))


def record_never_ran(error: BaseException, state: object) -> None:
    """Vouch that the attempt which is about to end with this error did not start its function."""
    attach_retry_info(error, RetryInfo(id(state), retries_exhausted=False, reached=False, note=None, never_ran=True))


def retry_info_of(result_or_error: object) -> RetryInfo | None:
    info = getattr(result_or_error, RETRY_INFO, None)
    return info if isinstance(info, RetryInfo) else None


def are_retries_exhausted(result_or_error: object, *, asking: int = 0) -> bool:
    """Whether some layer, other than the one `asking`, has given up on this error or response."""
    return any(info.retries_exhausted and info.by != asking for info in _infos_around(result_or_error, contexts=False))


def outcome_unknown(error: object) -> bool:
    """Whether any attempt of the call that ended with this error or response may have reached the dependency.

    False means that the write certainly did not happen. That takes proof from Seawall itself: a function that has run
    may have done anything before it failed, and another library's error shows only the last of its requests.
    """
    if any(info.reached for info in _infos_around(error, contexts=True)):
        return True
    for link in causes(error) if isinstance(error, BaseException) else [error]:
        if retry_info_of(link) is not None:
            return False
        if not type(link).__module__.startswith(_PLAIN_WRAPPERS):
            break
    return True


def attributes_to_pickle(error: BaseException) -> dict[str, object]:
    """An error's attributes, without those that cannot be pickled, such as a request whose body is an open file.

    Pickling drops an error's causes, so their retry info is merged into the error's own.
    """
    attributes = {name: value for name, value in vars(error).items() if _can_pickle(value)}
    if any(_infos_around(error, contexts=True)):
        own = retry_info_of(error) or RetryInfo(0, retries_exhausted=False, reached=False, note=None)
        attributes[RETRY_INFO] = own._replace(
            retries_exhausted=are_retries_exhausted(error), reached=outcome_unknown(error)
        )
    return attributes


def _can_pickle(value: object) -> bool:
    import pickle

    try:
        pickle.dumps(value)
    except Exception:
        return False
    return True


def _infos_around(result_or_error: object, *, contexts: bool) -> Iterator[RetryInfo]:
    return (info for link in _links(result_or_error, contexts=contexts) if (info := retry_info_of(link)))


def _links(result_or_error: object, *, contexts: bool) -> Iterator[object]:
    seen: set[int] = set()
    pending = [result_or_error]
    while pending and len(seen) < _MOST_LINKS:
        link = pending.pop()
        if link is None or id(link) in seen:
            continue
        seen.add(id(link))
        yield link
        if isinstance(link, BaseException):
            pending += link.__cause__, getattr(link, "response", None), link.__context__ if contexts else None
        if isinstance(link, BaseExceptionGroup):
            pending += link.exceptions
