"""Code that has a defect's shape without its fault. Each case stands beside the real thing."""

import pytest

HEADER = """
import asyncio, boto3, celery, logging, psycopg2, redis, requests, socket, subprocess, tenacity, threading, time
from django.core import mail
from django.db import transaction
"""

CASES = {
    "timeout: a child process of a script or command": {
        "shop/thumbnails.py": "def shrink(): subprocess.run(['convert'])  # defect",
        "scripts/release.py": "def tag(): subprocess.run(['git', 'tag'])  # review",
        "shop/admin.py": "import click\ndef shell(): subprocess.run(['psql'])  # review",
        "scripts/rates.py": "def rates(): requests.get(url)  # defect",
    },
    "timeout: a command that waits for its task": {
        "shop/commands/sync.py": "def handle(): celery.result.AsyncResult(key).get()  # review",
        "shop/views.py": "def page(): celery.result.AsyncResult(key).get()  # defect",
    },
    "timeout: a mail connection with its own": """
        EMAIL_HOST = "mail.example"
        def limited(): mail.send_mail(subject, connection=mail.get_connection(timeout=5))
        def message(): mail.EmailMessage(connection=mail.get_connection(timeout=5)).send()
        def given(connection): mail.send_mail(subject, connection=connection)  # review
        def unlimited(): mail.send_mail(subject, connection=mail.get_connection())  # defect
    """,
    "timeout: a client that waits for no reply": """
        def link(): return boto3.client("s3").generate_presigned_url("get_object")  # review
        def read(): return boto3.client("s3").get_object(Key=key)  # defect
        def listen(): return redis.Redis().pubsub()  # review
        def polled(): return psycopg2.connect(dsn, async_=True)  # review
    """,
    "timeout: more folders of tests": {
        "load_tests/shop.py": "requests.get(url)",
        "app.py": "requests.get(u)  # defect",
    },
    "jitter: loops that are not retries": """
        def until_up():
            while True:  # review
                try:
                    requests.get(url)
                    break
                except requests.RequestException:
                    logging.info("The API is not up yet")
                    time.sleep(5)
        def run_worker():
            while True:  # defect
                try:
                    return redis.Redis().get("jobs")
                except redis.ConnectionError:
                    time.sleep(3)
        def sign_up():
            while True:  # review
                try:
                    return requests.get(input("Address: "))
                except Exception:
                    time.sleep(1)
        def save():
            for attempt in range(3):  # review
                try:
                    return psycopg2.connect(dsn).commit()
                except psycopg2.OperationalError as error:
                    if "deadlock" not in str(error):
                        raise
        def free_port():
            for port in range(9000, 9100):
                try:
                    socket.socket().bind(("127.0.0.1", port))
                    return port
                except OSError:
                    pass
        def rates():
            for attempt in range(3):  # defect
                try:
                    return requests.get(url)
                except requests.Timeout:
                    time.sleep(1)
    """,
    "jitter: a poll that raises": """
        @tenacity.retry(wait=tenacity.wait_fixed(1))  # review
        def certificate():
            if requests.get(url).json()["state"] != "issued":
                raise RuntimeError
        class NotAssumableYet(Exception): ...
        @tenacity.retry(retry=tenacity.retry_if_exception_type(NotAssumableYet))
        def role(): requests.get(url)
    """,
    "jitter: a wait that is chosen elsewhere": """
        def told():
            for attempt in range(3):  # review
                try:
                    return requests.get(url)
                except requests.HTTPError as error:
                    time.sleep(int(error.response.headers["Retry-After"]) + 1)
        def planned(policy):
            for attempt in range(3):  # review
                try:
                    return requests.get(url)
                except requests.Timeout:
                    pause = policy.pause()
                    time.sleep(pause)
    """,
    "retry-classification: tasks that sort their errors, or never retry": """
        @celery.shared_task(autoretry_for=(Exception,), max_retries=0)
        def once(): requests.get(url)
        @celery.shared_task(autoretry_for=(Exception,), max_retries=1)  # defect
        def twice(): requests.get(url)
        @celery.shared_task(bind=True)
        def sorted_first(self):
            try:
                requests.get(url)
            except ValueError:
                return
            except Exception:
                self.retry()
        @celery.shared_task(bind=True)
        def unsorted(self):
            try:
                requests.get(url)
            except celery.exceptions.Retry:
                raise
            except Exception:
                self.retry()  # defect
    """,
    "retry-safety: writes that may be repeated": """
        @tenacity.retry  # review
        def revoke_certificate(): requests.post(url)
        @tenacity.retry  # review
        def rename(): requests.patch(url)
        @tenacity.retry  # review
        def add_tenant():
            if requests.post(url).status_code == 409:
                return
        @tenacity.retry  # defect
        def add_order(): requests.post(url)
    """,
    "nested-retry: layers for different failures": """
        class Busy(Exception): ...
        @tenacity.retry(retry=tenacity.retry_if_exception_type(requests.Timeout))
        def inner(): requests.get(url)
        @tenacity.retry(retry=tenacity.retry_if_exception_type(Busy))  # review
        def other(): inner()
        @tenacity.retry(retry=tenacity.retry_if_exception_type(requests.Timeout))  # defect
        def same(): inner()
        @tenacity.retry(retry=tenacity.retry_if_exception_type(RuntimeError))  # review
        def wrapped(): boto3.client("s3").get_object(Key=key)
    """,
    "dual-write: messages that may be lost": """
        def pay(order):
            order.save()
            track_event.delay(order.id)  # review
            check_for_new_orders.delay()  # review
            send_receipt.delay(order.id)  # defect
        def measure(order):
            transaction.on_commit(lambda: update_metrics.delay(order.id))  # review
        @celery.shared_task
        def purge():
            Order.objects.filter(expired=True).delete()
            purge.delay()  # review
        def start(run):
            run.save()
            # The sweeper picks up a run that stays queued.
            execute.delay(run.id)  # review
    """,
    "dual-write: a write that is about something else": """
        def tidy(finished, missing):
            for job in finished:
                job.save()
            for row in missing:
                process.delay(row)  # review
        def get_profile(user):
            return Profile.objects.get_or_create(user=user)
        def export(user):
            get_profile(user)
            build_export.delay(user.id)  # review
    """,
    "fire-and-forget: failures that are kept or made up for": """
        def send_recorded():
            try:
                mail.send_mail(subject)
            except Exception:
                create_failure_log_record()
        def send_letters(ids):
            try:
                mail.send_mail(subject)  # review
                Letter.objects.filter(id__in=ids).update(sent=True)
            except Exception:
                logging.exception("no mail")
        def check_for_old_orders():
            try:
                expire.delay()  # review
            except Exception:
                logging.exception("not queued")
        def get_total(): return requests.post(url)
        @celery.shared_task
        def migrate():
            try:
                get_total()
            except Exception:  # review
                logging.exception("no total")
        def send_welcome():
            try:
                mail.send_mail(subject)  # defect
            except Exception:
                logging.exception("no mail")
    """,
    "fire-and-forget: a thread that its caller may join": """
        def deliver(): requests.post(url).raise_for_status()
        def launch():
            thread = threading.Thread(target=deliver)
            thread.start()  # review
            return thread
        def forget():
            thread = threading.Thread(target=deliver)
            thread.start()  # defect
    """,
    "silent-fallback: looking for what may not be there": """
        import urllib3
        def first_mirror(mirrors):
            for mirror in mirrors:
                try:
                    return requests.get(mirror).json()  # review
                except requests.RequestException:
                    pass
        def scheme():
            try:
                requests.get(url)  # review
                return "https"
            except requests.RequestException:
                return "http"
        def icon():
            response = requests.head(url)
            if response.status_code == 200:
                return url
        def host():
            try:
                return urllib3.util.parse_url(url).host
            except urllib3.exceptions.LocationParseError:
                return None
        def offers():
            try:
                return requests.get(url).json()  # defect
            except requests.RequestException:
                return []
    """,
    "unbounded-queue: one connection's messages": """
        class EventStream:
            def __init__(self): self.events = asyncio.Queue()  # review
            async def send(self, event): await self.events.put(event)
            async def pump(self):
                while True: await self.events.get()
        class Mailer:
            def __init__(self): self.letters = asyncio.Queue()  # defect
            async def send(self, letter): await self.letters.put(letter)
            async def pump(self):
                while True: await self.letters.get()
    """,
}


@pytest.mark.parametrize("case", CASES)
def test_look_alike(project, case):
    project.expect(case.partition(":")[0], CASES[case], HEADER)
