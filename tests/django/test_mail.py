"""The email backend, against an SMTP server on loopback."""

import contextlib
import email
import email.policy
import json
import random
import uuid
from datetime import UTC, date, datetime
from decimal import Decimal

import django.test
import pytest
from aiosmtpd.controller import Controller
from django.core import mail
from django.core.exceptions import ImproperlyConfigured
from django.core.mail.backends import locmem
from django.db import transaction
from django.utils import timezone
from django.utils.translation import gettext_lazy

import seawall.django
from seawall.durable import InvalidMessage
from tests.django import site
from tests.support.http_server import HttpServer, reply
from tests.support.processes import free_port

OURS, LOCMEM = "seawall.django.mail.EmailBackend", "django.core.mail.backends.locmem.EmailBackend"
PDF = bytes(range(256)) * 8000


class Inbox:
    """It answers with each of `replies` before it accepts a mail."""

    def __init__(self):
        self.port, self.offered, self.accepted, self.replies = free_port(), [], [], []
        self.refusals = {}

    async def handle_RCPT(self, server, session, envelope, address, options):
        if self.refusals.get(address):
            return self.refusals[address].pop(0)
        envelope.rcpt_tos.append(address)
        return "250 OK"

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


@site.on_sqlite
def test_a_mail_outlives_a_crash_after_another_databases_commit(inbox, tmp_path, monkeypatch):
    with site.second_database(tmp_path), site.dying_after_the_commit(monkeypatch), transaction.atomic("second"):
        receipt().send()
    store = seawall.django.store
    store.drain()
    assert inbox.offered == [] and store.dead_letters.replay() == 1
    store.drain()
    [envelope] = inbox.accepted
    assert "hidden@example.com" in envelope.rcpt_tos and store.dead_letters.list() == []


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


def test_a_recipient_whom_the_server_refuses_beside_others_is_retried_or_reported(inbox):
    inbox.refusals = {"grey@example.com": ["450 greylisted"] * 3, "gone@example.com": ["550 no such user"] * 9}
    mail.send_mail("Hello", "Hello", "shop@example.com", ["ada@example.com", *inbox.refusals])
    (store := seawall.django.store).drain()
    assert [each.rcpt_tos for each in inbox.accepted] == [["ada@example.com"], ["grey@example.com"]]
    assert [each.message.data["recipients"] for each in store.dead_letters.list()] == [["gone@example.com"]]
    assert len(set(inbox.offered)) == 1


@site.on_sqlite
@pytest.mark.parametrize("others", [["gone@example.com"], ["Åda <grey@example.com>"]], ids=["unknown", "listed twice"])
def test_a_greylisted_recipient_gets_a_mail_that_nobody_else_accepts(inbox, others):
    inbox.refusals = {"grey@example.com": ["450 greylisted"] * 4, "gone@example.com": ["550 no such user"] * 9}
    mail.EmailMessage("Hello", "Hello", "shop@example.com", ["Åda <grey@example.com>"], bcc=others).send()
    (store := seawall.django.store).drain()
    assert [each.rcpt_tos for each in inbox.accepted] == [["grey@example.com"]]
    dead = [recipient for each in store.dead_letters.list() for recipient in each.message.data["recipients"]]
    assert dead == [each for each in others if "gone" in each]


@site.on_sqlite
def test_recipients_beyond_a_servers_limit_share_one_further_copy(inbox):
    inbox.refusals = {f"{number}@example.com": ["452 too many recipients"] for number in range(5)}
    mail.send_mail("Hello", "Hello", "shop@example.com", ["ada@example.com", *inbox.refusals])
    seawall.django.store.drain()
    assert [each.rcpt_tos for each in inbox.accepted] == [["ada@example.com"], list(inbox.refusals)]


@site.on_sqlite
def test_a_stored_mail_is_encrypted_and_outlives_a_change_of_the_secret_key(inbox):
    with django.test.override_settings(SECRET_KEY="the old key"):
        mail.send_mail("Your code: 314159", "https://shop.test/reset/T0KEN", "shop@example.com", ["ada@example.com"])
    (store := seawall.django.store).drain()
    [letter] = store.dead_letters.list()
    assert "T0KEN" not in str(letter.message.data) and "Your code" not in str(letter.message.data)
    assert "SECRET_KEY_FALLBACKS" in letter.errors[-1].error
    with django.test.override_settings(SECRET_KEY_FALLBACKS=["the old key"]):
        store.dead_letters.replay()
        store.drain()
    assert b"reset/T0KEN" in inbox.accepted[0].content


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


def send_and_drain(message, backend, **anymail):
    with sending_through(backend), django.test.override_settings(ANYMAIL=anymail):
        site.new_store()
        message.send()
        seawall.django.store.drain()


@site.on_sqlite
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("html", [None, "<p>Hej</p>\n"])
def test_a_provider_gets_the_same_request_as_without_the_outbox(database, monkeypatch, html):
    from anymail.backends.mandrill import EmailBackend as Mandrill
    from anymail.message import AnymailMessage

    def welcome():
        message = AnymailMessage(to=["ada@example.com"], tags=[gettext_lazy("welcome")], template_id="welcome")
        message.from_email = message.subject = None
        message.metadata, message.merge_data = {"order": 7}, {"ada@example.com": {"name": "Åda"}}
        message.send_at, message.track_clicks = datetime(2030, 1, 1, 9), False
        message.request = object()  # as libraries of templated mail have, and Anymail never reads
        if html:
            message.attach_alternative(html, "text/html")
        return message

    monkeypatch.setenv("NO_PROXY", "*")
    monkeypatch.setattr(mail.DNS_NAME, "_fqdn", "shop.test", raising=False)
    with HttpServer() as provider, timezone.override("Asia/Tokyo"):
        provider.script(reply(body=json.dumps([{"email": "ada@example.com", "status": "sent"}]).encode()))
        options = {"MANDRILL_API_KEY": "dummy", "MANDRILL_API_URL": provider.url}
        with django.test.override_settings(ANYMAIL=options):
            Mandrill().send_messages([welcome()])
        send_and_drain(welcome(), "anymail.backends.mandrill.EmailBackend", **options)
    direct, stored = (json.loads(request.body) for request in provider.requests)
    assert stored == direct and (stored["template_name"], stored["send_at"]) == ("welcome", "2030-01-01 00:00:00")


class OwnBackend(locmem.EmailBackend):
    def send_messages(self, messages):
        for message in messages:
            (mime := message.message())["X-Campaign"] = message.campaign
            mail.outbox.append((message, mime.as_bytes()))
        return len(messages)


@site.on_sqlite
def test_any_other_backend_gets_every_attribute_with_its_type_or_the_mail_is_refused(inbox):
    class Offer(mail.EmailMessage):
        campaign = "spring"

    offer, mail.outbox = Offer("Rea 🦀", "Tack så mycket", to=["ada@example.com"]), []
    offer.data = {7: [Decimal("19.90"), date(2030, 1, 1), datetime.now(UTC)], "date": (uuid.uuid4(), b"\xff", {None})}
    offer._user = offer.user = object()
    offer.send()  # SMTP reads no attributes
    seawall.django.store.drain()
    with pytest.raises(InvalidMessage, match="'user' holds a value of type object"):
        send_and_drain(offer, f"{__name__}.OwnBackend")
    del offer.user
    send_and_drain(offer, f"{__name__}.OwnBackend")
    [(got, rendered)] = mail.outbox
    arrived = email.message_from_bytes(rendered, policy=email.policy.default)
    assert (got.data, arrived["X-Campaign"], len(inbox.accepted)) == (offer.data, "spring", 1)
    assert (arrived["Subject"], arrived.get_content().strip()) == ("Rea 🦀", "Tack så mycket")


@site.on_sqlite
def test_what_cannot_be_sent_is_refused_at_once(inbox):
    from seawall.django.mail import EmailBackend

    with pytest.raises(ValueError, match=r"(?i)header"):
        mail.send_mail("Hi\nBcc: eve@example.com", "", "shop@example.com", ["ada@example.com"])
    (large := receipt()).attach("large.pdf", random.Random(0).randbytes(9_500_000), "application/pdf")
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
