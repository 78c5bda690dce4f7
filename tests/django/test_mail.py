"""The email backend, against an SMTP server on loopback."""

import contextlib
import email
import email.policy

import django.test
import pytest
from aiosmtpd.controller import Controller
from django.core import mail
from django.core.exceptions import ImproperlyConfigured
from django.db import transaction

import seawall.django
from seawall.durable import InvalidMessage
from tests.django import site
from tests.support.processes import free_port

OURS, LOCMEM = "seawall.django.mail.EmailBackend", "django.core.mail.backends.locmem.EmailBackend"
PDF = bytes(range(256)) * 8000


class Inbox:
    """It answers with each of `replies` before it accepts a mail."""

    def __init__(self):
        self.port, self.offered, self.accepted, self.replies = free_port(), [], [], []

    async def handle_DATA(self, server, session, envelope):
        self.offered.append(envelope.content)
        if self.replies:
            return self.replies.pop(0)
        self.accepted.append(envelope)
        return "250 OK"


def sending_through(backend, port=None):
    if hasattr(mail, "mailers"):
        real = {"BACKEND": backend} if backend else {"OPTIONS": {"host": "127.0.0.1", "port": port}}
        return django.test.override_settings(
            MAILERS={"default": {"BACKEND": OURS, "OPTIONS": {"using": "real"}}, "real": real}
        )
    seawall = {"EMAIL_BACKEND": backend} if backend else {}
    return django.test.override_settings(EMAIL_BACKEND=OURS, EMAIL_HOST="127.0.0.1", EMAIL_PORT=port, SEAWALL=seawall)


@pytest.fixture
def inbox(database, monkeypatch):
    monkeypatch.setattr(mail.DNS_NAME, "_fqdn", "shop.test", raising=False)
    inbox = Inbox()
    server = Controller(inbox, hostname="127.0.0.1", port=inbox.port, server_hostname="mail.test", ready_timeout=60)
    server.start()
    with sending_through(None, inbox.port):
        sender = site.new_store()._consumers["seawall:mail"]
        sender.retry = sender.retry.of(None, 60, 0.001)
        yield inbox
    server.stop()


def receipt():
    addresses = {"to": ["Åda <ada@example.com>"], "cc": ["cc@example.com"], "bcc": ["hidden@example.com"]}
    message = mail.EmailMultiAlternatives("Kvitto 🦀", "Tack så mycket\n.\n", "shop@example.com", **addresses)
    message.extra_headers["X-Order"] = "7"
    message.attach_alternative("<p>Tack så mycket</p>\n", "text/html")
    message.attach("kvitto å.pdf", PDF, "application/pdf")
    return message


def test_a_mail_arrives_whole_if_and_only_if_its_transaction_commits(inbox):
    with contextlib.suppress(ZeroDivisionError), transaction.atomic():
        mail.send_mail("Lost", "", "shop@example.com", ["ada@example.com"])
        raise ZeroDivisionError
    with transaction.atomic():
        assert receipt().send() == 1
    assert inbox.offered == []
    seawall.django.store.drain()
    [envelope] = inbox.accepted
    assert envelope.rcpt_tos == ["ada@example.com", "cc@example.com", "hidden@example.com"]
    assert envelope.mail_from == "shop@example.com" and b"hidden" not in envelope.content
    arrived = email.message_from_bytes(envelope.content, policy=email.policy.default)
    assert (arrived["Subject"], arrived["To"], arrived["X-Order"]) == ("Kvitto 🦀", "Åda <ada@example.com>", "7")
    assert arrived.get_body(["plain"]).get_content().split() == ["Tack", "så", "mycket", "."]
    assert arrived.get_body(["html"]).get_content().strip() == "<p>Tack så mycket</p>"
    assert [(each.get_filename(), each.get_content()) for each in arrived.iter_attachments()] == [("kvitto å.pdf", PDF)]


@site.on_sqlite
def test_an_outage_is_outlasted_with_the_same_bytes_and_a_refusal_is_a_dead_letter(inbox):
    inbox.replies = ["451 try later"] * 11 + ["550 spam"]
    mail.send_mail("Hello", "Hello", "shop@example.com", ["ada@example.com"])
    (store := seawall.django.store).drain()
    assert (inbox.accepted, len(inbox.offered), store.dead_letters.replay()) == ([], 12, 1)
    store.drain()
    assert len(inbox.accepted) == len(set(inbox.offered)) == 1


@site.on_sqlite
def test_another_backend_gets_the_mails_fields_also_inside_a_test_case(database):
    mail.outbox, sent = [], receipt()
    sent.attach("logo.ttf", b"\x00\xff", "font/ttf")
    sent.attach("note.txt", "å", "text/plain")
    with site.inside(django.test.TestCase), sending_through(LOCMEM):
        sent.send()
        seawall.django.store.drain()
    [got] = mail.outbox
    got.attachments[-1] = got.attachments[-1]._replace(content=got.attachments[-1].content.strip())
    for name in ("subject", "body", "from_email", "to", "cc", "bcc", "alternatives", "attachments"):
        assert getattr(got, name) == getattr(sent, name)
    assert got.extra_headers["X-Order"] == "7"


@site.on_sqlite
def test_what_cannot_be_sent_is_refused_at_once(inbox):
    from seawall.django.mail import EmailBackend

    with pytest.raises(ValueError, match=r"(?i)header"):
        mail.send_mail("Hi\nBcc: eve@example.com", "", "shop@example.com", ["ada@example.com"])
    (large := receipt()).attach("large.pdf", PDF * 4, "application/pdf")
    with pytest.raises(InvalidMessage, match="12,000,000"):
        large.send()
    with pytest.raises(ImproperlyConfigured, match="takes no password"):
        EmailBackend(password="hush")
    assert seawall.django.store.status().backlog == 0


@pytest.mark.filterwarnings("ignore:The .fail_silently. argument is deprecated")
@pytest.mark.parametrize("fail_silently", [True, False])
def test_a_mail_that_cannot_be_stored_does_not_roll_the_callers_work_back(inbox, fail_silently):
    from tests.django.shop.models import Order

    def break_the_insert(execute, sql, *rest):
        return execute(sql.replace("seawall_queue", "no_such_table"), *rest)

    expected = contextlib.nullcontext() if fail_silently else pytest.raises(django.db.Error)
    with transaction.atomic():
        Order.objects.create(note="placed")
        with django.db.connection.execute_wrapper(break_the_insert), expected:
            assert mail.EmailMessage("Hi", to=["ada@example.com"]).send(fail_silently) == 0
    assert Order.objects.count() == 1
