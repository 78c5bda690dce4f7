import asyncio
import base64
import hmac
import json
import logging
import time
import traceback

import httpx2
import pytest
from aiohttp import web

from seawall.durable import Store
from seawall.durable.brokers import BrokerUnavailable, MessageRefused, Webhook
from tests.durable.brokers.rigs import outgoing, until
from tests.support.processes import free_port

TOKEN = "t0ps3cret"


class Endpoint:
    def __init__(self):
        self.port, self.requests = free_port(), []
        self.url = f"http://me:{TOKEN}@127.0.0.1:{self.port}/hooks/{TOKEN}?key={TOKEN}"
        self.status, self.headers, self.endless = 204, {}, False
        self.answering = asyncio.Event()
        self.answering.set()

    async def answer(self, request):
        self.requests.append((request, await request.read()))
        await self.answering.wait()
        response = web.StreamResponse(status=self.status, headers=self.headers)
        await response.prepare(request)
        while self.endless:
            await response.write(b"x" * 8192)
            await asyncio.sleep(0)
        return response

    async def start(self):
        self.runner = web.ServerRunner(web.Server(self.answer, access_log=None), shutdown_timeout=0.01)
        await self.runner.setup()
        await web.TCPSite(self.runner, "127.0.0.1", self.port).start()


@pytest.fixture
async def endpoint():
    endpoint = Endpoint()
    await endpoint.start()
    yield endpoint
    await endpoint.runner.cleanup()


async def send_once(endpoint, message=None, **settings):
    webhook = Webhook(endpoint.url, trust_env=False, **settings)
    try:
        await webhook.send(message or outgoing(0))
    finally:
        await webhook.close()


async def test_a_message_is_one_signed_post(endpoint):
    message, key = outgoing({"total": "9 €"}), b"0123456789abcdef"
    await send_once(endpoint, message, secret="whsec_" + base64.b64encode(key).decode(), headers={"X-Team": "shop"})
    [(request, body)] = endpoint.requests
    assert (request.method, request.path_qs, body) == ("POST", f"/hooks/{TOKEN}?key={TOKEN}", message.body)
    said = request.headers
    assert (said["Content-Type"], said["X-Team"]) == ("application/cloudevents+json", "shop")
    assert said["Authorization"] == "Basic " + base64.b64encode(f"me:{TOKEN}".encode()).decode()
    assert said["Idempotency-Key"] == said["webhook-id"] == message.transport_id
    assert abs(int(said["webhook-timestamp"]) - time.time()) < 60
    signed = b".".join([said["webhook-id"].encode(), said["webhook-timestamp"].encode(), body])
    assert base64.b64decode(said["webhook-signature"].removeprefix("v1,")) == hmac.digest(key, signed, "sha256")


@pytest.mark.parametrize("status", [302, 307, 400, 404, 500, 401, 429, 503])
async def test_only_2xx_confirms_and_no_failure_shows_the_url(endpoint, status, caplog):
    caplog.set_level(logging.DEBUG)
    endpoint.status, endpoint.headers = status, {"Retry-After": "7", "Location": "/elsewhere"}
    outage = status in (401, 429, 503)
    with pytest.raises(BrokerUnavailable if outage else MessageRefused, match=str(status)) as caught:
        await send_once(endpoint)
    assert getattr(caught.value, "retry_after", None) == (7 if outage else None)
    assert len(endpoint.requests) == 1
    assert "HTTP Request" in caplog.text
    assert TOKEN not in caplog.text + "".join(traceback.format_exception(caught.value))


async def test_an_endless_answer_is_not_read(endpoint):
    endpoint.status, endpoint.endless = 200, True
    await asyncio.wait_for(send_once(endpoint), 30)
    assert len(endpoint.requests) == 1


@pytest.mark.parametrize("setting", [{"secret": f"{TOKEN}!"}, {"secret": ""}, {"headers": {"Key": f"{TOKEN}\n"}}])
def test_a_bad_secret_or_header_is_refused_without_being_quoted(setting):
    with pytest.raises(ValueError, match=r"secret|header") as caught:
        Webhook("http://127.0.0.1:1", **setting)
    assert TOKEN not in str(caught.value)


async def test_an_endpoint_that_hangs_and_restarts_gets_every_key_in_order(endpoint, tmp_path):
    store = Store(f"sqlite:///{tmp_path}/shop.db")
    store.route("*", Webhook(endpoint.url, trust_env=False), attempts=1, timeout=1)
    store.migrate()
    with store.engine.begin() as tx:
        for number in range(40):
            store.publish(tx, "order.paid", number, key=str(number % 20))
    endpoint.answering.clear()
    async with store.worker():
        await until(lambda: len(endpoint.requests) >= 20)  # all the keys at once, with none confirmed
        await endpoint.runner.cleanup()
        await asyncio.sleep(0.4)
        endpoint.requests.clear()
        endpoint.answering.set()
        await endpoint.start()
        await until(lambda: len({body for _, body in endpoint.requests}) == 40)
    numbers = [json.loads(body)["data"] for _, body in endpoint.requests]
    assert all(numbers.index(number) < numbers.index(number + 20) for number in range(20))
    assert not store.dead_letters.list()
    store.close()


@pytest.mark.parametrize(("options", "most"), [({}, 100), ({"limits": httpx2.Limits(max_connections=3)}, 3)])
async def test_no_send_spends_its_timeout_waiting_for_a_connection(endpoint, tmp_path, options, most):
    store = Store(f"sqlite:///{tmp_path}/shop.db")
    store.route("*", Webhook(endpoint.url, trust_env=False, **options), timeout=60)
    store.migrate()
    with store.engine.begin() as tx:
        for number in range(most + 5):
            store.publish(tx, "order.paid", number)
    endpoint.answering.clear()
    async with store.worker(grace=0):
        await until(lambda: len(endpoint.requests) == most)
        assert store.status().subscriptions[0].in_flight == most
    store.close()
