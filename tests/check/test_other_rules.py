import pytest

from seawall._check.rules import RULES

HEADER = """
import asyncio, boto3, celery, confluent_kafka, fastapi, logging, pika, queue, redis, requests, seawall, threading
from concurrent.futures import ThreadPoolExecutor
from django.db import transaction
app = fastapi.FastAPI()
"""

CASES = {
    "silent-fallback": """
        def hidden():
            try:
                offers = requests.get(url).json()  # defect
            except Exception:
                offers = []
            return offers
        def marked():
            try:
                return requests.get(url).json()
            except Exception:
                return {"degraded": True}
        def only_absent():
            try:
                return requests.get(url).raise_for_status()
            except requests.HTTPError as error:
                if error.response.status_code != 404:
                    raise
        def local():
            try:
                return int(text)
            except Exception:
                return 0
        def is_up():
            try:
                return requests.get(url).ok
            except Exception:
                return False
        def by_status():
            response = requests.get(url)  # defect
            if response.status_code == 200:
                return response.json()
            return []
        def by_status_logged():
            response = requests.get(url)
            if not response.ok:
                logging.warning("no offers")
                return []
            return response.json()
        def suppressed():
            import contextlib
            with contextlib.suppress(requests.RequestException):
                return requests.get(url).json()  # defect
            return []
    """,
    "dual-write": """
        def after(order):
            order.save()
            ship.delay(order.id)  # defect
        def hooked(order):
            transaction.on_commit(lambda: ship.delay(order.id))  # defect
            transaction.on_commit(ship.delay)  # defect
        @app.post("/orders")
        def either(order):
            if order.new:
                order.save()
                return
            ship.delay(order.id)
        @app.post("/images")
        def not_a_row(image, pool):
            image.save("a.png")
            pool.apply_async(work)
            resize.delay()
        @app.post("/jobs")
        def records_a_failure(job):
            try:
                run.delay()
            except Exception:
                job.save()
        def announce(order):
            boto3.client("sns").publish(order)
        def through_a_helper(session, order):
            session.commit()
            announce(order)  # defect
        def injected(session, producer):
            session.commit()
            producer.send("orders")  # defect
        def relay_outbox(session, row):
            ship.delay(row.id)
            session.commit()
        def called_from_elsewhere():
            ship.delay()  # review
    """,
    "fire-and-forget": """
        def deliver():
            requests.post(url).raise_for_status()
        async def started():
            asyncio.create_task(unknown())  # review
            kept = asyncio.create_task(unknown())
            async with asyncio.TaskGroup() as group:
                group.create_task(unknown())
            threading.Thread(target=deliver).start()  # defect
        def joined():
            thread = threading.Thread(target=deliver)
            thread.start()
            thread.join()
        def kafka():
            confluent_kafka.Producer({}).produce("orders")  # defect
            confluent_kafka.Producer({}).produce("orders", on_delivery=report)
        def dropped():
            try:
                redis.Redis().publish("orders")  # defect
            except Exception:
                logging.exception("lost")
        def handed_to_a_retry():
            try:
                redis.Redis().publish("orders")
            except Exception as error:
                handle_exception(error)
        def send_and_raise():
            try:
                requests.post(url)
            except requests.RequestException:
                raise
            except Exception:
                logging.exception("a bug")
        def send_and_say():
            try:
                requests.post(url)
            except Exception:
                return False
    """,
    "unbounded-queue": """
        class Worker:
            def __init__(self):
                self.jobs = queue.Queue()  # defect
                self.few = queue.Queue(10)
            def accept(self, job):
                self.jobs.put(job)
                self.few.put(job)
            def run(self):
                while True:
                    self.jobs.get(), self.few.get()
        pool = ThreadPoolExecutor(4)  # defect
        @app.post("/jobs")
        def accept(job):
            pool.submit(job)
        def batch(items):
            with ThreadPoolExecutor(4) as local:
                for item in items:
                    local.submit(item)
    """,
    "isolation": """
        def rates():
            requests.get("https://rates.example/")
        def stock():
            requests.get("https://stock.example/")
        shared = ThreadPoolExecutor(4)  # defect
        own = ThreadPoolExecutor(4)
        shared.submit(rates), shared.submit(stock), own.submit(rates)
    """,
    "idempotent-consumer": """
        def receive():
            consumer = confluent_kafka.Consumer({})
            while True:
                message = consumer.poll(1)  # defect
                Order.objects.create(data=message)
        def receive_once():
            consumer = confluent_kafka.Consumer({})
            while True:
                message = consumer.poll(1)
                if not already_processed(message):
                    Order.objects.create(data=message)
        store = seawall.durable.Store(url)
        @store.handler("order.paid")
        def covered(tx, message):
            tx.add(message)
        @store.handler("order.paid")  # review
        def beyond_the_transaction(tx, message):
            requests.post(url)
    """,
    "dead-letter": """
        def on_message(channel, method, properties, body):  # defect
            try:
                work(body)
            except Exception:
                logging.exception("failed")
            channel.basic_ack(method.delivery_tag)
        def raises(channel, method, properties, body):  # review
            work(body)
        def automatic(channel, method, properties, body):  # defect
            work(body)
        channel.basic_consume("a", on_message)
        channel.basic_consume("b", raises)
        channel.basic_consume("c", on_message_callback=automatic, auto_ack=True)
    """,
    "compensation": """
        def charge(context):
            requests.post(url)
        checkout = seawall.durable.Saga("checkout", version=1)
        checkout.step("reserve", reserve, undo=release)  # review
        checkout.step("charge", charge, undo=None)  # defect
        checkout.step("ship", charge, undo=None, pivot=True)
        checkout.step("tell", charge, undo=None)
        def two_services():
            requests.post("https://crm.example/contacts")  # review
            requests.post("https://chat.example/messages")
    """,
    "probe": """
        @app.get("/health/live")
        def live(db):  # defect
            db.execute("select 1")
        @app.get("/readyz")
        def ready():  # defect
            redis.Redis().ping()
        @app.get("/health/ready")
        def only_reports():
            try:
                return {"cache": redis.Redis().ping()}
            except Exception:
                return {"cache": False}
        @app.get("/health")
        def general():  # review
            redis.Redis().ping()
        @app.get("/streams/live")
        def no_probe():
            redis.Redis().get("streams")
    """,
}

MANIFEST = """
    kind: Deployment
    {{- if .Values.enabled }}
    spec:
      containers:
        - name: shop
          image: {{ .Values.image }}
          livenessProbe:
            httpGet: {path: /health, port: 80}%s
          readinessProbe:
            httpGet: {path: %s, port: 80}
    {{- end }}
"""


@pytest.mark.parametrize("rule", CASES)
def test_rule(project, rule):
    project.expect(rule, CASES[rule], HEADER)


@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_a_rule_reports_its_bad_example_and_not_its_good_one(project, rule):
    assert rule.name in {finding.rule for finding in project.write({"app.py": rule.bad}).check().findings}
    test_of_undo = "checkout(order); assert stock.delete.called"
    result = project.write({"app.py": rule.good, "tests/test_app.py": test_of_undo}).check()
    assert not result.skipped
    assert not result.defects
    assert rule.name not in {finding.rule for finding in result.findings}


def test_a_manifest_makes_a_health_endpoint_a_liveness_probe(project):
    app = '@app.get("/health")\ndef health():  # defect\n    redis.Redis().ping()'
    project.expect("probe", {"app.py": app, "chart/app.yaml": MANIFEST % ("", "/ready")}, HEADER)


def test_one_endpoint_for_both_probes(project):
    project.expect("probe", {"app.yaml": MANIFEST % ("  # defect", "/health")})
    constant = '@app.get("/health")\ndef health():\n    return "ok"'
    project.expect("probe", {"app.py": constant, "app.yaml": MANIFEST % ("  # review", "/health")}, HEADER)


def test_a_test_that_names_the_undo_counts(project):
    saga = 'seawall.durable.Saga("checkout", version=1).step("reserve", reserve, undo=release)'
    project.expect("compensation", {"app.py": saga, "tests/test_app.py": "checkout(); assert release.called"}, HEADER)
