"""Effects that hide behind a decorator, an interface, a manager, a signal or an SDK's own names."""

import pytest

HEADER = """
import celery, logging, requests, stamina, stripe, time, urllib3
from django.db import models
from django.dispatch import receiver
"""

CASES = {
    "dual-write: a decorator that sends the message": """
        @celery.shared_task
        def deliver(text): ...

        def mailed(template):
            def decorate(function):
                def wrapper(user):
                    deliver.delay(function(user))
                return wrapper
            return decorate

        @mailed("goodbye")
        def send_goodbye(user): return user.name

        def close(user):
            user.save()
            send_goodbye(user)  # defect
    """,
    "dual-write: a manager's own write": """
        @celery.shared_task
        def deliver(key): ...

        class Invitations(models.Manager):
            def invite(self, user):
                invitation = self.create(user=user)
                deliver.delay(invitation.pk)  # defect

        class Drafts:
            def invite(self, user):
                invitation = self.create(user=user)
                deliver.delay(invitation.pk)  # review
    """,
    "dual-write: Django's tasks in Seawall's backend": """
        from django.db import transaction
        from django_tasks import task

        TASKS = {"default": {"BACKEND": "seawall.django.tasks.Backend"}}

        @task()
        def pack(key): ...

        def together(order):
            with transaction.atomic():
                order.save()
                pack.enqueue(order.pk)

        def apart(order):
            order.save()
            pack.enqueue(order.pk)  # review
    """,
    "timeout: mail through Seawall's backend": """
        from django.core.mail import send_mail

        EMAIL_HOST, EMAIL_BACKEND = "mail.example", "seawall.django.mail.EmailBackend"
        send_mail(subject)
        requests.get(url)  # defect
    """,
    "blocking-call: a decorator with a wrapper for each kind of function": """
        import asyncio

        def paced(function):
            def plain():
                time.sleep(1)
                return function()
            async def awaited():
                await asyncio.sleep(1)
                return await function()
            return awaited if asyncio.iscoroutinefunction(function) else plain

        @paced
        async def rates(): return 1

        async def page():
            await rates()
            time.sleep(1)  # defect
    """,
    "retry-classification: a method that the interface leaves out": """
        from zope.interface import Interface, implementer

        class IEdge(Interface): ...

        @implementer(IEdge)
        class Edge:
            def expire(self, key): requests.get(url, timeout=1).raise_for_status()

        @stamina.retry(on=requests.HTTPError)  # defect
        def expire_page(request): request.find_service(IEdge).expire("page")
    """,
    "retry-safety: a comment that admits the risk": {
        "risky.py": "policy = urllib3.Retry(3, allowed_methods=['POST'])  # Also non-idempotent calls.  # defect",
        "safe.py": "policy = urllib3.Retry(3, allowed_methods=['POST'])  # The API is idempotent.  # review",
    },
    "retry-safety: a purge": """
        @stamina.retry(on=requests.Timeout)  # review
        def drop(): requests.post("https://edge.example/purge", timeout=1)
    """,
    "retry-safety: BigQuery rows": """
        from google.cloud import bigquery

        @stamina.retry(on=Exception)  # defect
        def add(rows): return bigquery.Client().insert_rows_json("sales", rows)

        @stamina.retry(on=Exception)
        def add_once(rows, keys): return bigquery.Client().insert_rows_json("sales", rows, row_ids=keys)
    """,
    "jitter: a task that waits for a free slot": """
        class ConcurrencyLimitError(Exception): ...

        @celery.shared_task(autoretry_for=(ConcurrencyLimitError,))  # review
        def build(): requests.get(url, timeout=1)
    """,
    "fire-and-forget: errors that are returned": """
        from google.cloud import bigquery

        def careless(rows): bigquery.Client().insert_rows_json("sales", rows)  # defect
        def careful(rows): assert not bigquery.Client().insert_rows_json("sales", rows)
    """,
    "fire-and-forget: a lost change to billing": """
        def end_plan(key):
            try:
                stripe.Subscription.cancel(key)  # defect
            except stripe.StripeError:
                logging.exception("not ended")

        def show_plan(key):
            try:
                print(stripe.Subscription.retrieve(key))
            except stripe.StripeError:
                logging.exception("not shown")
    """,
    "fire-and-forget: a signal's receiver": """
        @receiver(signed_up)
        def welcome(user):
            try:
                requests.post(url, json=user, timeout=1)  # defect
            except requests.RequestException:
                logging.exception("not subscribed")
    """,
    "fire-and-forget: a result that tells the caller": """
        def heard():
            try:
                rebuild.delay()
                return "queued"
            except Exception:
                logging.exception("not queued")

        def unheard():
            try:
                rebuild.delay()  # defect
                return "queued"
            except Exception:
                logging.exception("not queued")

        def page():
            unheard()
            return {"state": heard()}
    """,
    "fire-and-forget: a task from a package of telemetry": {
        "telemetry/tasks.py": "@celery.shared_task\ndef keep(): ...",
        "app.py": """
            from telemetry.tasks import keep

            def finish():
                try:
                    keep.delay()  # review
                except Exception:
                    logging.exception("not queued")
        """,
    },
    "timeout: language models' own options and defaults": """
        import cohere, groq, litellm
        from mistralai.client import Mistral

        groq.Groq().chat.completions.create()  # defect
        groq.Groq(timeout=9).chat.completions.create()
        cohere.ClientV2().chat_stream()  # defect
        cohere.ClientV2().chat(request_options={"timeout_in_seconds": 9})
        Mistral().chat.complete_async()  # defect
        Mistral(timeout_ms=9000).chat.complete()
        litellm.Router().completion()  # review
    """,
    "nested-retry: language models' own retries": """
        import cohere, groq

        @stamina.retry(on=Exception)  # defect
        def twice(): return groq.Groq().chat.completions.create()

        @stamina.retry(on=Exception)
        def once(): return cohere.ClientV2(max_retries=0).chat()
    """,
}


@pytest.mark.parametrize("case", CASES)
def test_effect(project, case):
    project.expect(case.partition(":")[0], CASES[case], HEADER)


@pytest.mark.parametrize(
    ("call", "pays"),
    [
        ("Adyen.Adyen().checkout.payments_api.payments(order)", True),
        ("Adyen.Adyen().checkout.modifications_api.refund_captured_payment(order, key)", True),
        ("Adyen.Adyen().payment.payments_api.authorise(order)", True),
        ("Adyen.Adyen().transfers.transfers_api.transfer_funds(order)", True),
        ("braintree.BraintreeGateway(settings).transaction.credit(order)", True),
        ("braintree.BraintreeGateway(settings).transaction.sale({'api_request_key': order})", False),
        ("chargebee.Chargebee(key).Invoice.charge(order)", True),
        ("razorpay.Client().payment.transfer(order)", True),
        ("razorpay.Client().order.payments(order)", False),
        ("recurly.Client(key).refund_invoice(key, order)", True),
        ("square.Square().refunds.refund_payment(payment_id=order)", True),
    ],
)
def test_retried_payment(project, call, pays):
    source = f"import stamina, {call.partition('.')[0]}\n@stamina.retry(on=Exception)\ndef step(order): {call}\n"
    messages = [each.message for each in project.write({"app.py": source}).check().defects]
    assert any(message.startswith("The payment in") for message in messages) == pays


def test_a_clients_timeout_in_milliseconds_is_shown_in_seconds(project):
    source = "from mistralai import Mistral\nMistral(timeout_ms=9000).chat.complete()"
    assert '"timeout": "9 s"' in project.write({"app.py": source}).run("check", "--format", "json").output


def test_sends_through_a_requests_helper_share_their_task(project):
    source = """
        import celery

        @celery.shared_task
        def deliver(key): ...

        def close(request, user):
            user.db.commit()
            request.task(deliver).delay(user.key)
    """
    assert [each.cause.label for each in project.write({"app.py": source}).check().defects] == ["the task `deliver`"]
