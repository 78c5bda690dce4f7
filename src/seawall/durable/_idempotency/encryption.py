"""Encrypts what is stored of a response, which may hold session cookies or tokens.

The secret comes from the caller and the key (`identity.response_secret`). A repeat of the request has both, and someone
who only reads the database has neither.
"""

import os
from base64 import b64decode, b64encode

from seawall._util.extras import needs_extra

with needs_extra("durable"):
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

# Rows from before encryption hold plain JSON and base64, which cannot start with this.
_PREFIX = "aesgcm:"
_NONCE_BYTES = 12


def is_encrypted(text: str) -> bool:
    return text.startswith(_PREFIX)


def encrypt(plain: bytes, secret: bytes) -> str:
    nonce = os.urandom(_NONCE_BYTES)
    return _PREFIX + b64encode(nonce + AESGCM(secret).encrypt(nonce, plain, None)).decode()


def decrypt(text: str, secret: bytes) -> bytes:
    data = b64decode(text.removeprefix(_PREFIX))
    return AESGCM(secret).decrypt(data[:_NONCE_BYTES], data[_NONCE_BYTES:], None)
