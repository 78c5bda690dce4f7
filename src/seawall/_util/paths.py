"""Groups URL paths that lead to the same handler, where the routes themselves are not known."""

_LONGEST = 200
_DIGITS = frozenset("0123456789")


def path_shape(path: str) -> str:
    """The path with `*` for each segment that holds a digit, so that `/users/7` and `/users/8` are alike."""
    path = path[:_LONGEST]
    if _DIGITS.isdisjoint(path):
        return path
    return "/".join([segment if _DIGITS.isdisjoint(segment) else "*" for segment in path.split("/")])
