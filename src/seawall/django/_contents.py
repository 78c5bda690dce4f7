"""Gives the bytes of a request's body, to compare two requests with one key, even if Django has already parsed it."""

import hashlib
import json
from typing import Any

from django.http import HttpRequest, RawPostDataException, UnreadablePostError

from seawall.django import _private_names
from seawall.django._translation import api_view_of
from seawall.durable._idempotency.lease import declared_length


def content_of(request: HttpRequest) -> bytes | None:
    """None if the body broke off. Django says nothing of that, and parses the part that has come."""
    try:
        content = _read(request)
    except UnreadablePostError:
        return None
    declared = declared_length(request.META.get("CONTENT_LENGTH")) or 0
    # There is no count under ASGI, where Django has the whole body before it calls anything.
    arrived = _private_names.body_bytes_read(request)
    return content if arrived is None or arrived >= declared else None


def _read(request: HttpRequest) -> bytes:
    try:
        if request.method == "POST" and (request.content_type or "").startswith("multipart/form-data"):
            # The CSRF check may have parsed it.
            files = [(field, [(each.name, _digest(each)) for each in given]) for field, given in request.FILES.lists()]
            return json.dumps([list(request.POST.lists()), files]).encode()
        return request.body
    except RawPostDataException:
        if (api_view := api_view_of(request)) is None:
            raise
        # Its session authentication has parsed it, to look for a CSRF token.
        data = api_view.request.data
        fields = list(data.lists()) if hasattr(data, "lists") else data
        return json.dumps(fields, default=lambda each: _digest(each) if hasattr(each, "chunks") else str(each)).encode()


def _digest(upload: Any) -> str:
    digest = hashlib.sha256()
    for chunk in upload.chunks():
        digest.update(chunk)
    upload.seek(0)
    return digest.hexdigest()
