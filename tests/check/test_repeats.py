"""Work that is done twice, or made up for, in ways that no exception or broker shows."""

import pytest

HEADER = """
import celery, flask, logging, requests, stamina, stripe, time
from django.db import models
from django.views.decorators.csrf import csrf_exempt

app = flask.Flask(__name__)
"""

SEND = """
        def place(order):
            try:
                requests.post("https://shop.example/orders", json=order, timeout=2).raise_for_status()
            except requests.RequestException:
                return False
            return True
"""

CASES = {
    "retry-safety: a loop that reads a false result": SEND
    + """
        def counted(order):
            for _ in range(3):  # defect
                if place(order):
                    break

        def kept(order):
            for _ in range(3):  # defect
                placed = place(order)
                if not placed:
                    continue
                return

        def endless(order):
            while not place(order):  # defect
                time.sleep(1)

        def each(orders):
            for order in orders:
                if place(order):
                    break

        def until_refused(order):
            for _ in range(3):
                if not place(order):
                    break
    """,
    "unbounded-retry: a false result, as against a poll": SEND
    + """
        def is_up():
            try:
                return requests.get("https://shop.example/health", timeout=2).ok
            except requests.RequestException:
                return False

        def wait():
            while not is_up():
                time.sleep(1)

        def endless(order):
            while not place(order):  # defect
                time.sleep(1)

        def counted(order):
            tries = 0
            while tries < 3 and not place(order):
                tries += 1
    """,
    "retry-safety: a payment that is handed to a retrying helper": """
        def again(function, *args, **kwargs):
            for _ in range(3):  # review
                try:
                    return function(*args, **kwargs)
                except stripe.APIConnectionError:
                    time.sleep(1)

        def look(key):
            return again(stripe.Customer.retrieve, key)

        def bill(total):
            again(stripe.Charge.create, amount=total)  # defect

        def bill_later(total):
            again(lambda: stripe.Charge.create(amount=total))  # defect

        def bill_once(total, key):
            again(stripe.Charge.create, amount=total, idempotency_key=key)
    """,
    "retry-safety: a retry around a helper that is handed a payment": """
        def timed(function, *args, **kwargs):
            return function(*args, **kwargs)

        def look(key):
            return timed(stripe.Customer.retrieve, key)

        @stamina.retry(on=stripe.APIConnectionError, attempts=3)  # review
        def bill(total):
            timed(stripe.Charge.create, amount=total)  # defect
    """,
    "retry-safety: a look-up before the write": """
        def search_members(email):
            return requests.get("https://crm.example/members", params={"email": email}, timeout=2).json()

        @stamina.retry(on=requests.Timeout, attempts=3)  # review
        def enrol(email):
            found = search_members(email)
            if not found:
                requests.post("https://crm.example/members", json=email, timeout=2)

        @stamina.retry(on=requests.Timeout, attempts=3)  # defect
        def enrol_anyway(email):
            search_members(email)
            requests.post("https://crm.example/members", json=email, timeout=2)
    """,
    "idempotent-consumer: webhooks": """
        @csrf_exempt
        def billing_webhook(request):  # defect
            event = stripe.Webhook.construct_event(request.body, request.headers["Stripe-Signature"], SECRET)
            Credit.objects.create(amount=event.amount)

        @api_view(["POST"])
        @permission_classes([AllowAny])
        def forge_webhook(request):  # defect
            Comment.objects.create(text=request.data["text"])

        @app.post("/sms/inbound")
        def sms():  # defect
            Text.objects.create(body=flask.request.json["body"])

        @app.post("/webhooks/carrier")
        def carrier():
            Parcel.objects.get_or_create(event=flask.request.json["id"])

        @app.post("/webhooks/mailer")
        def mailer():
            Address.objects.filter(text=flask.request.json["to"]).update(bounces=True)

        @app.post("/inbound-numbers")
        def assign_inbound_number():
            Number.objects.create(digits=flask.request.json["digits"])

        @app.post("/webhooks")
        def subscribe():
            Webhook.objects.create(url=flask.request.json["url"])
    """,
    "dead-letter: a handler that the last retry never reaches": """
        @celery.shared_task(bind=True)
        def render(self, letter):
            try:
                requests.get("https://print.example/pages", timeout=2)
            except requests.Timeout as error:
                try:
                    self.retry(exc=error)  # defect
                except self.MaxRetriesExceededError:
                    mark_failed(letter)

        @celery.shared_task(bind=True)
        def render_well(self, letter):
            try:
                requests.get("https://print.example/pages", timeout=2)
            except requests.Timeout:
                try:
                    self.retry()
                except self.MaxRetriesExceededError:
                    mark_failed(letter)
    """,
    "dual-write: a task that a periodic job queues again": """
        @celery.shared_task
        def ship(key): ...

        @celery.shared_task
        def thank(key): ...

        @celery.shared_task
        def requeue_stuck_orders():
            for order in Order.objects.filter(shipped=False):
                ship.delay(order.pk)

        def accept(order):
            order.save()
            ship.delay(order.pk)  # review
            thank.delay(order.pk)  # defect
    """,
}


@pytest.mark.parametrize("name", CASES)
def test_the_marked_lines_are_reported(project, name):
    project.expect(name.partition(":")[0], CASES[name], HEADER)
