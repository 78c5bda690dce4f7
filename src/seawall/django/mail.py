"""An email backend that stores each mail in the caller's transaction, and has a worker send it.

The mail is rendered when it is stored. So every attempt sends the same bytes, with the same `Message-ID`.
"""

import email
import email.message
import email.policy
import smtplib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import django
from django.conf import settings
from django.core import mail
from django.core.exceptions import ImproperlyConfigured
from django.core.mail.backends.base import BaseEmailBackend
from django.utils import timezone
from django.utils.module_loading import import_string

import seawall.django._requires_durable  # noqa: F401
from seawall.django import _conf, _enclosing, _mail_attributes, _mail_encryption
from seawall.django._stores import DjangoStore, get_store
from seawall.django._transactions import AtomicTransaction
from seawall.durable import GiveUp, Message
from seawall.durable._db.sql import Write
from seawall.durable._queue import failure_history
from seawall.durable._queue.retries import is_transient
from seawall.durable._worker.handlers import Handler

__all__ = ["EmailBackend"]

_SUBSCRIPTION = "seawall:mail"
_SMTP = "django.core.mail.backends.smtp.EmailBackend"
# A stored mail of this size still fits MariaDB's default packet of 16 MiB.
_MAX_BYTES = 12_000_000
_ATTEMPT_TIMEOUT, _SOCKET_TIMEOUT = 120, 30
_AS_STORED = email.policy.SMTP.clone(refold_source="none")

_SmtpReply = tuple[int, bytes]


class EmailBackend(BaseEmailBackend):
    """Mail is sent if and only if its transaction commits. `using` names the one of `MAILERS` that sends it."""

    def __init__(self, fail_silently: bool = False, *, using: str | None = None, **options: Any) -> None:
        # Django's `send_mail` passes `username=None` and `password=None`.
        if given := sorted(name for name, value in options.items() if value and name[0] != "_" and name != "alias"):
            raise ImproperlyConfigured(
                f"Seawall's email backend takes no {given[0]}: the worker sends with the project's own settings"
            )
        super().__init__(**({"alias": options["alias"]} if options.get("alias") else {}))
        self.fail_silently, self._using = fail_silently, using
        if hasattr(mail, "mailers") and hasattr(settings, "MAILERS") and using not in settings.MAILERS:
            raise ImproperlyConfigured(
                "Seawall's email backend needs OPTIONS = {'using': NAME}, where NAME is the one of MAILERS that sends"
            )

    def send_messages(self, email_messages: Sequence[mail.EmailMessage]) -> int:
        """Returns how many were stored."""
        self._add_consumers(store := get_store())
        sender = _sending_class(self._using)
        stored = [_stored(each, sender) | {"using": self._using} for each in email_messages if each.recipients()]
        writes = [_write(each) for each in stored]
        try:
            # Callers often carry on after a mail has failed. Without a savepoint, Django would roll their work back.
            store._commit_with_caller(*writes, savepoint=True)
        except django.db.Error:
            if self.fail_silently and not _enclosing.connection().needs_rollback:
                return 0
            raise
        return len(stored)

    @staticmethod
    def _add_consumers(store: DjangoStore) -> None:
        with store._adding_consumers:
            if _SUBSCRIPTION not in store._consumers:
                limits = {"attempts": None, "backoff": 1, "timeout": _ATTEMPT_TIMEOUT, "concurrency": 4}
                store._add_consumer(
                    Handler(store._database, _send, _SUBSCRIPTION, [], transaction=AtomicTransaction, **limits)
                )


def _stored(message: mail.EmailMessage, sender: type) -> dict[str, Any]:
    """Latin-1 maps each byte to one character, so JSON carries the bytes unchanged."""
    if django.VERSION >= (6, 0):
        rendered = message.message(policy=email.policy.SMTP).as_bytes()
    else:
        rendered = message.message().as_bytes(linesep="\r\n")  # type: ignore[call-arg]
    addresses = {
        name: [str(each) for each in getattr(message, name) if each] for name in ("to", "cc", "bcc", "reply_to")
    }
    return addresses | {
        "from": str(message.from_email),
        # smtplib sees that all were refused only if none is listed twice.
        "recipients": list(dict.fromkeys(str(each) for each in message.recipients())),
        "mime": rendered.decode("latin-1"),
        "has_body": bool(message.body),
        "headers": {name: str(value) for name, value in message.extra_headers.items()},
        "attributes": _mail_attributes.store(message, sender),
        # A backend reads a time without a zone, such as `send_at`, in the current one.
        "zone": getattr(timezone.get_current_timezone(), "key", None),
    }


def _write(stored: dict[str, Any]) -> Write:
    """The recipients are also stored in clear, so that an operator can tell whose mail a dead letter is."""
    data = {"recipients": stored["recipients"], "mail": _mail_encryption.encrypt(stored)}
    return get_store()._addressed(_SUBSCRIPTION, "mail", data, max_bytes=_MAX_BYTES)


def _send(tx: object, message: Message) -> None:
    stored = _mail_encryption.decrypt(message.data["mail"])
    backend = _sending_backend(stored["using"])
    if getattr(backend, "timeout", 0) is None:  # Django's SMTP backend would wait for ever.
        backend.timeout = _SOCKET_TIMEOUT
    try:
        backend.open()
        refused = _watch_for_refusals(backend)
        with timezone.override(stored["zone"]):
            sent = backend.send_messages([_StoredMail(stored)])
        if sent == 0:
            raise RuntimeError("the email backend sent nothing")
    except (smtplib.SMTPRecipientsRefused, smtplib.SMTPDataError) as error:
        if is_transient(error):
            raise
        if len(_by_kind_of_refusal(refused := getattr(error, "recipients", {}))) < 2:
            raise GiveUp(f"the mail server refuses this mail: {failure_history.summarize(error)}") from error
    finally:
        with suppress(Exception):  # A failure to say goodbye must not send the mail again.
            backend.close()
    # Any other recipients have the mail. Each copy is retried, or becomes a dead letter, by itself.
    for recipients in _by_kind_of_refusal(refused):
        _enclosing.execute(_write(stored | {"recipients": recipients}))


def _by_kind_of_refusal(refused: Mapping[str, _SmtpReply]) -> list[list[str]]:
    """Those whom the server may accept later (4xx), and the rest. A group that is empty is left out."""
    later = [recipient for recipient, (code, _) in refused.items() if 400 <= code <= 499]
    return [group for group in (later, [each for each in refused if each not in later]) if group]


def _watch_for_refusals(backend: Any) -> dict[str, _SmtpReply]:
    """The result gets the recipients that an SMTP server refuses while it accepts others. Django ignores those."""
    refused: dict[str, _SmtpReply] = {}
    if isinstance(connection := getattr(backend, "connection", None), smtplib.SMTP):
        send = connection.sendmail

        def sendmail(*args: Any, **kwargs: Any) -> Any:
            refused.update(result := send(*args, **kwargs))
            return result

        connection.sendmail = sendmail  # type: ignore[method-assign]
    return refused


def _sending_class(using: str | None) -> type:
    """It is not instantiated, since only the worker may have the provider's credentials."""
    mailer = getattr(settings, "MAILERS", {}).get(using, {})
    sender: type = import_string(mailer.get("BACKEND", _SMTP) if using else _conf.get("EMAIL_BACKEND", _SMTP))
    return sender


def _sending_backend(using: str | None) -> Any:
    backend = mail.mailers[using] if using else _sending_class(None)()
    if isinstance(backend, EmailBackend):
        raise ImproperlyConfigured("the backend that sends the stored mail cannot be Seawall's own")
    return backend


def _headers_of(mime: email.message.Message) -> list[list[tuple[str, Any]]]:
    return [list(part.raw_items()) for part in mime.walk()]


class _StoredMail(mail.EmailMultiAlternatives):
    """SMTP gets the stored bytes. The fields are parsed from those, for backends that call a provider's API."""

    def __init__(self, stored: dict[str, Any]) -> None:
        self._recipients: list[str] = stored["recipients"]
        rendered = stored["mime"].encode("latin-1")
        self._mime = mime = email.message_from_bytes(rendered, policy=email.policy.default)
        render, unchanged = mime.as_bytes, _headers_of(mime)

        def as_bytes(*args: Any, **kwargs: Any) -> bytes:
            # A backend may add to the message first, as Anymail's for Amazon SES does with its tags.
            return rendered if _headers_of(mime) == unchanged else render(policy=_AS_STORED)

        mime.as_bytes = as_bytes  # type: ignore[method-assign]
        addresses = {name: stored[name] for name in ("to", "cc", "bcc", "reply_to")}
        super().__init__(str(mime["Subject"] or ""), "", stored["from"], headers=stored["headers"], **addresses)
        self._has_body: bool = stored["has_body"]
        self._add_part(mime)
        _mail_attributes.restore(self, stored["attributes"])

    def message(self, **options: Any) -> Any:
        return self._mime

    def recipients(self) -> list[str]:
        return self._recipients

    def _add_part(self, part: Any) -> None:
        if part.get_content_maintype() == "multipart":
            for each in part.iter_parts():
                self._add_part(each)
            return
        kind = part.get_content_type()
        if part["Content-ID"] or part.get_content_maintype() == "message":
            self.attachments.append(part)
        elif part.get_content_disposition() or part.get_content_maintype() != "text":
            self.attach(part.get_filename() or "", part.get_payload(decode=True), kind)
        elif self._has_body and not self.body:
            self.body, self.content_subtype = part.get_content().replace("\r\n", "\n"), part.get_content_subtype()
        elif self._has_body or part.get_content().strip():  # Django renders an empty body as a line break
            self.attach_alternative(part.get_content().replace("\r\n", "\n"), kind)
