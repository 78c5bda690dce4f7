"""What a call leaves on the error or response that it ends with, for the layers above to read.

Three layers of three attempts make 27 calls, unless each can see that the one below has already tried.
"""

from collections.abc import Iterator
from typing import NamedTuple

from seawall.calls.classifier import causes
from seawall.calls.known_errors import judge_if_known

_ATTRIBUTE = "_seawall_mark"
_MOST_LINKS = 1000
# Their error is that of their last try. urllib3 is one of them, but not as requests sets it up.
_RETRY_BY_THEMSELVES = frozenset({"openai", "anthropic", "botocore", "redis"})


class Mark(NamedTuple):
    by: int  # id() of the dependency: an error object that is raised again in a later call starts afresh there
    spent: bool
    reached: bool
    note: str | None


def leave_mark(end: object, mark: Mark) -> None:
    try:
        attributes = vars(end)
        earlier = attributes.get(_ATTRIBUTE)
        if earlier is not None and earlier.by != mark.by:
            mark = mark._replace(spent=mark.spent or earlier.spent, reached=mark.reached or earlier.reached)
        attributes[_ATTRIBUTE] = mark
    except TypeError:
        return  # a plain value, such as a dict that `classify=` called a failure
    if isinstance(end, BaseException) and (mark.note or earlier):
        outdated = earlier.note if earlier and earlier.by == mark.by else None
        notes = [note for note in attributes.pop("__notes__", ()) if note not in (outdated, mark.note)]
        if notes := notes + ([mark.note] if mark.note else []):
            attributes["__notes__"] = notes


def mark_unsent(error: BaseException, guard: object) -> None:
    """Vouch that nothing reached the dependency with this guard, where the error alone would not prove it."""
    leave_mark(error, Mark(id(guard), spent=False, reached=False, note=None))


def mark_on(end: object) -> Mark | None:
    mark = getattr(end, _ATTRIBUTE, None)
    return mark if isinstance(mark, Mark) else None


def is_spent(end: object, *, asking: int = 0) -> bool:
    """Whether some layer, other than the one `asking`, has given up on this error or response."""
    return any(mark.spent and mark.by != asking for mark in _marks_around(end, contexts=False))


def outcome_unknown(error: object) -> bool:
    """Whether any attempt of the call that ended with this error or response may have reached the dependency.

    False means that the write certainly did not happen.
    """
    if any(mark.reached for mark in _marks_around(error, contexts=True)):
        return True
    if not isinstance(error, BaseException):
        return mark_on(error) is None
    for link in causes(error):
        if mark_on(link) is not None:
            return False
        if isinstance(link, BaseExceptionGroup):
            return True
        if (verdict := judge_if_known(link)) and (verdict.unsent or verdict.status is not None):
            return not (verdict.unsent and tells_the_whole_story(error))
    return True


def attributes_to_pickle(error: BaseException) -> dict[str, object]:
    """An error's attributes, without those that cannot be pickled, such as a request whose body is an open file.

    Pickling drops an error's causes, so what their marks say is folded into the error's own mark.
    """
    attributes = {name: value for name, value in vars(error).items() if _can_pickle(value)}
    if any(_marks_around(error, contexts=True)):
        own = mark_on(error) or Mark(0, spent=False, reached=False, note=None)
        attributes[_ATTRIBUTE] = own._replace(spent=is_spent(error), reached=outcome_unknown(error))
    return attributes


def _can_pickle(value: object) -> bool:
    import pickle

    try:
        pickle.dumps(value)
    except Exception:
        return False
    return True


def tells_the_whole_story(error: BaseException) -> bool:
    """Whether a client's "could not connect" speaks for all that the client and its caller did."""
    chain = list(causes(error))
    packages = [type(link).__module__.partition(".")[0] for link in chain]
    if packages[0] == "urllib3" or not _RETRY_BY_THEMSELVES.isdisjoint(packages):
        return False
    # It may come from a look-up or clean-up, made while the failure of the real request was being handled.
    return not any(
        link not in chain and (verdict := judge_if_known(link)) and not verdict.unsent
        for link in _links(error, contexts=True)
        if isinstance(link, BaseException)
    )


def _marks_around(end: object, *, contexts: bool) -> Iterator[Mark]:
    return (mark for link in _links(end, contexts=contexts) if (mark := mark_on(link)))


def _links(end: object, *, contexts: bool) -> Iterator[object]:
    seen: set[int] = set()
    pending = [end]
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
