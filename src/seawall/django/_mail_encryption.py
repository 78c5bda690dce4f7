"""Encrypts a stored mail, which may hold a link that resets a password or signs somebody in.

The key comes from `SECRET_KEY`, which someone who only reads the database, a backup or the console does not have.
"""

import json
import zlib
from contextlib import suppress
from typing import Any

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.utils.crypto import salted_hmac

from seawall._util.extras import needs_extra
from seawall.durable._idempotency import encryption

with needs_extra("durable"):
    from cryptography.exceptions import InvalidTag


def encrypt(mail: dict[str, Any]) -> str:
    """It is compressed first, or attachments would pay for base64 twice."""
    return encryption.encrypt(zlib.compress(json.dumps(mail).encode(), 1), _key(settings.SECRET_KEY))


def decrypt(text: str) -> dict[str, Any]:
    for secret in (settings.SECRET_KEY, *settings.SECRET_KEY_FALLBACKS):
        with suppress(InvalidTag):
            mail: dict[str, Any] = json.loads(zlib.decompress(encryption.decrypt(text, _key(secret))))
            return mail
    raise ImproperlyConfigured("this mail was stored under another SECRET_KEY: add that to SECRET_KEY_FALLBACKS")


def _key(secret: str | bytes) -> bytes:
    return salted_hmac("seawall.django.mail", "key", secret=secret, algorithm="sha256").digest()
