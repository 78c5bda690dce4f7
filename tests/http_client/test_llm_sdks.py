"""The real OpenAI and Anthropic SDKs on our httpx2 clients, with their own retries left on."""

import asyncio
import json
import runpy
import ssl
import threading

import anthropic
import httpx2
import openai
import pytest

import seawall
import seawall.httpx2
from tests.http_client.helpers import api, promptly
from tests.support.docs import example
from tests.support.http_server import abort, chunks, drip, hang, reply

JSON, EVENTS = {"Content-Type": "application/json"}, {"Content-Type": "text/event-stream"}
MESSAGE = {"type": "message", "role": "assistant", "content": [{"type": "text", "text": "hi"}], "usage": {}}
ANSWER = reply(200, json.dumps({"choices": [{"message": {"content": "hi"}}], **MESSAGE}).encode(), JSON)
QUESTION = {"model": "a-model", "max_tokens": 5, "messages": [{"role": "user", "content": "hello"}]}
DELTA = {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "hi"}}
TOKEN = f"event: content_block_delta\ndata: {json.dumps({**DELTA, 'choices': [{'delta': {'content': 'hi'}}]})}\n\n"
TOKEN = TOKEN.encode()


def failure(status, **headers):
    return reply(status, b'{"error": {"message": "overloaded"}}', {**JSON, **headers})


class Sdk:
    def __init__(self, name):
        self.is_async = name.startswith("Async")
        self.package = openai if "OpenAI" in name else anthropic
        self._make = getattr(self.package, name)

    def connect(self, dependency, url, idempotent=True, **options):
        make = seawall.httpx2.AsyncClient if self.is_async else seawall.httpx2.Client
        verify = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self.http = make(dependency, idempotent=idempotent, verify=verify, trust_env=False, **options)
        client = self._make(api_key="not-a-key", base_url=url, http_client=self.http)
        assert client.max_retries > 0
        self._create = client.chat.completions.create if self.package is openai else client.messages.create

    async def create(self, **options):
        if self.is_async:
            return await self._create(**QUESTION, **options)
        return await asyncio.to_thread(self._create, **QUESTION, **options)

    async def ask(self):
        answer = await self.create()
        return answer.choices[0].message.content if self.package is openai else answer.content[0].text

    async def next_event(self, stream):
        return await (anext(stream, None) if self.is_async else asyncio.to_thread(next, stream, None))


@pytest.fixture(params=["OpenAI", "AsyncOpenAI", "Anthropic", "AsyncAnthropic"])
async def sdk(request):
    sdk = Sdk(request.param)
    yield sdk
    await sdk.http.aclose() if sdk.is_async else sdk.http.close()


def counts(server):
    return server.header("x-stainless-retry-count")


async def test_529_and_retry_after_ms_are_understood(sdk, server):
    server.script(failure(529), failure(429, **{"retry-after-ms": "10", "retry-after": "3600"}), ANSWER)
    sdk.connect(api(), server.url)
    assert await sdk.ask() == "hi"
    assert counts(server) == ["0"] * 3


async def test_an_observed_sdk_keeps_its_own_retries(sdk, server):
    server.script(failure(503, **{"retry-after-ms": "1"}), ANSWER)
    sdk.connect(api(observe_only=True), server.url)
    assert await sdk.ask() == "hi"
    assert counts(server) == ["0", "1"]


async def test_what_the_sdk_would_retry_is_retried(sdk, server):
    server.script(failure(500), failure(409), failure(408), ANSWER)
    sdk.connect(api(attempts=4), server.url)
    assert await sdk.ask() == "hi"


async def test_an_exhausted_quota_is_not_retried(sdk, server):
    server.script(reply(429, b'{"error": {"code": "insufficient_quota"}}', JSON))
    sdk.connect(api(), server.url)
    with pytest.raises(sdk.package.RateLimitError):
        await sdk.ask()
    assert len(server.requests) == 1


@pytest.mark.parametrize(("status", "attempts"), [(503, 3), (500, 3)])
async def test_attempts_do_not_multiply_on_a_status(sdk, server, status, attempts):
    server.script(failure(status, **{"x-should-retry": "true"}))
    sdk.connect(api(), server.url)
    with pytest.raises(sdk.package.APIStatusError, match="overloaded"):
        await sdk.ask()
    assert counts(server) == ["0"] * attempts


async def test_attempts_do_not_multiply_on_a_broken_connection(sdk, server, monkeypatch):
    server.script(abort, abort, abort, ANSWER)
    sdk.connect(api(), server.url)
    sends = []
    monkeypatch.setattr(
        sdk.http, "build_request", lambda *a, _=sdk.http.build_request, **k: sends.append(1) or _(*a, **k)
    )
    with pytest.raises(sdk.package.APIConnectionError) as caught:
        await sdk.ask()
    assert (counts(server), len(sends)) == (["0"] * 3, 1)
    assert seawall.outcome_unknown(caught.value)
    assert await sdk.ask() == "hi"


async def test_attempts_do_not_multiply_on_a_timeout_which_covers_the_body(sdk, server):
    server.script(drip(b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: 99999\r\n\r\n"))
    dependency = api(0.1, attempts=2, total_timeout=20)
    sdk.connect(dependency, server.url)
    with promptly(), pytest.raises(sdk.package.APITimeoutError) as caught:
        await sdk.ask()
    assert isinstance(caught.value.__cause__, seawall.AttemptTimeout)
    assert (dependency.stats().calls, dependency.stats().attempts) == (1, 2)


async def test_an_open_breaker_is_the_sdks_connection_error(sdk, server):
    server.script(failure(503))
    dependency = api(attempts=1, breaker=seawall.Breaker(seawall.Consecutive(1), open_for=60))
    sdk.connect(dependency, server.url)
    with pytest.raises(sdk.package.APIStatusError):
        await sdk.ask()
    with pytest.raises(sdk.package.APIConnectionError, match="breaker is open") as caught:
        await sdk.ask()
    assert not seawall.outcome_unknown(caught.value)
    assert dependency.stats().rejections == 1


async def test_under_protect_the_function_is_retried_and_then_falls_back(sdk, server):
    server.script(failure(503), abort, failure(503))
    dependency = api()
    sdk.connect(dependency, server.url)

    @dependency.protect(idempotent=True, fallback=seawall.Fallback(default="later"))
    async def ask():
        return await sdk.ask()

    assert await ask() == "later"
    assert counts(server) == ["0"] * 3


async def test_under_protect_a_failure_with_no_headers_at_all_is_retried(sdk):
    asked, dependency = [], api()
    transport = httpx2.MockTransport(lambda request: asked.append(request) or httpx2.Response(503))
    sdk.connect(dependency, "http://127.0.0.1", transport=transport)
    with pytest.raises(sdk.package.InternalServerError):
        await dependency.acall(sdk.ask, idempotent=True)
    assert len(asked) == 3


async def test_a_stream_is_retried_before_its_first_event_and_never_after(sdk, server):
    go_on, dependency = threading.Event(), api()
    server.script(chunks(abort, headers=EVENTS), chunks(TOKEN, go_on, abort, headers=EVENTS), ANSWER)
    sdk.connect(dependency, server.url)
    stream = await sdk.create(stream=True)
    assert await sdk.next_event(stream) is not None
    assert dependency.stats().in_flight == 1
    go_on.set()
    with pytest.raises((sdk.package.APIConnectionError, httpx2.TransportError)):
        await sdk.next_event(stream)
    assert (counts(server), dependency.stats().in_flight) == (["0"] * 2, 0)


async def test_the_timeout_bounds_the_first_event(sdk, server):
    server.script(chunks(hang, headers=EVENTS))
    sdk.connect(api(0.1, attempts=1), server.url, idle_timeout=60)
    with promptly(), pytest.raises(sdk.package.APITimeoutError):
        await sdk.create(stream=True)


async def test_the_idle_timeout_bounds_only_the_later_events(sdk, server):
    server.script(chunks(0.1, TOKEN, hang, headers=EVENTS))
    sdk.connect(api(25), server.url, idle_timeout=0.05)
    stream = await sdk.create(stream=True)
    assert await sdk.next_event(stream) is not None
    with promptly(), pytest.raises((sdk.package.APITimeoutError, seawall.AttemptTimeout)):
        await sdk.next_event(stream)
    assert len(server.requests) == 1


def test_another_sdks_repeat_of_a_failed_request_is_not_sent(server):
    server.script(abort, abort, abort, reply())
    with seawall.httpx2.Client(api(), base_url=server.url) as client:
        for count in "012":
            with pytest.raises(httpx2.RemoteProtocolError):
                client.get("/", headers={"x-stainless-retry-count": count})
        assert len(server.requests) == 3
        assert client.get("/", headers={"x-stainless-retry-count": "0"}).status_code == 200


@pytest.mark.parametrize("name", ["ask_openai.py", "ask_anthropic.py"])
def test_the_examples_in_the_docs(server, name, monkeypatch, capsys, tmp_path):
    server.script(failure(529), ANSWER)
    for vendor in ("OPENAI", "ANTHROPIC"):
        monkeypatch.setenv(f"{vendor}_BASE_URL", server.url)
        monkeypatch.setenv(f"{vendor}_API_KEY", "not-a-key")
    monkeypatch.setenv("MODEL", "a-model")
    (path := tmp_path / name).write_text(example("llm-sdks.md", name))
    runpy.run_path(path)
    assert capsys.readouterr().out == "hi\n"


def test_an_older_openai_sdk_that_retries_its_own_errors_sends_nothing_more(server):
    server.script(*[abort] * 3)
    with seawall.httpx2.Client(api(), verify=False) as client:
        for count, error in enumerate([openai.APIConnectionError, httpx2.TransportError, httpx2.TransportError]):
            headers = {"User-Agent": "OpenAI/Python 1.58.1", "X-Stainless-Retry-Count": str(count)}
            with pytest.raises(error):
                client.post(server.url, headers=headers)
    assert len(server.requests) == 1
