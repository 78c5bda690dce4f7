"""What makes two requests the same one. The digests are stored, so their recipes must never change."""

import hashlib
import json
import re
from collections.abc import Iterable
from uuid import UUID

Caller = str | int | UUID | tuple[str | int | UUID, ...]

MAX_KEY_LENGTH = 255

_LONGEST_HEADER = 1024
# The draft's form is a string of RFC 8941, whose parameters mean nothing here. Most clients send the key bare.
_QUOTED = re.compile(r'"((?:[ !#-\[\]-~]|\\["\\])*)"(?:;[^,]*)?')
_BARE = re.compile(r"[ !#-+\--~]+")  # no comma: that is how a server joins two headers
_BOUNDARY = re.compile(r'multipart/.*?;\s*boundary=(?:"([^"]{1,70})"|([^";\s]{1,70}))', re.IGNORECASE)


def parse_key(header: str) -> str | None:
    """None if this is not exactly one key."""
    text = header.strip(" \t")
    if len(text) > _LONGEST_HEADER:
        return None
    if quoted := _QUOTED.fullmatch(text):
        text = re.sub(r"\\(.)", r"\1", quoted[1])
    elif not _BARE.fullmatch(text):
        return None
    return text if 0 < len(text) <= MAX_KEY_LENGTH else None


def named_key(text: object) -> str | None:
    """The key that an undo names: as it was written in the header, or as `Claim.key` had it."""
    if not isinstance(text, str):
        return None
    is_key = 0 < len(text) <= MAX_KEY_LENGTH and text.isascii() and text.isprintable()
    return parse_key(text) or (text if is_key else None)


def caller_parts(caller: object) -> tuple[str, ...] | None:
    """None if the caller is not known. An object's text could be the same for two users, so none is accepted."""
    parts = caller if isinstance(caller, tuple) else (caller,)
    for part in parts:
        if isinstance(part, bool) or not isinstance(part, str | int | UUID | None):
            raise TypeError(f"scope must give a str, int or UUID, or a tuple of them, not a {type(part).__name__}")
    return None if not parts or None in parts or "" in parts else tuple(map(str, parts))


def key_digest(caller: tuple[str, ...], key: str) -> str:
    return _digest(map(_encoded, (*caller, key)))


def response_secret(caller: tuple[str, ...], key: str) -> bytes:
    """The secret that encrypts the stored response. It takes the caller and the key to compute, and is never stored."""
    return hashlib.sha256(b"response secret " + json.dumps([*caller, key]).encode()).digest()


def fingerprint(method: str, path: str, query: str, content_type: str, body: bytes) -> str:
    if boundary := _BOUNDARY.match(content_type[:_LONGEST_HEADER]):
        # A client picks a new random boundary for each retry, so the boundary must not count.
        delimiter = b"--" + _encoded(boundary[1] or boundary[2])
        return _digest([*map(_encoded, (method, path, query, "multipart")), body.replace(delimiter, b"--\0")])
    return _digest([*map(_encoded, (method, path, query)), body])


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _digest(parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(len(part).to_bytes(8))
        digest.update(part)
    return digest.hexdigest()
