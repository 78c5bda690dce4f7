"""One async face for all the clients, so that one suite holds them all to the same behaviour."""

import asyncio
import ssl
from dataclasses import dataclass

import aiohttp
import httpx
import httpx2
import requests

import seawall.aiohttp
import seawall.httpx
import seawall.httpx2
import seawall.requests

# Loading the system's certificates for each client would be most of the suite's time.
_TRUSTS_NOBODY = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


@dataclass
class Answer:
    status: int
    headers: object
    body: bytes
    raw: object


def _trusting(ca_file):
    return ssl.create_default_context(cafile=ca_file) if ca_file else _TRUSTS_NOBODY


class Kind:
    """`send` reads the whole response. `open` gives a stream, for `next_chunk` and `close_stream`."""

    is_async = False

    def one_shot(self, *parts):
        async def generate():
            for part in parts:
                yield part

        return generate() if self.is_async else iter(parts)

    async def read_rest(self, stream):
        parts = []
        while (chunk := await self.next_chunk(stream)) is not None:
            parts.append(chunk)
        return b"".join(parts)


class Httpx(Kind):
    def __init__(self, library, ours, is_async, dependency, ca_file=None, **options):
        self.is_async = is_async
        self.library = library
        self.timeout_error, self.connection_error = library.TimeoutException, library.TransportError
        self.any_error = library.HTTPError, library.StreamError
        make = ours.AsyncClient if is_async else ours.Client
        self.raw = make(dependency, verify=_trusting(ca_file), follow_redirects=True, trust_env=False, **options)

    def read_timeout(self, seconds):
        return self.library.Timeout(None, read=seconds)

    async def _do(self, sync_name, async_name, target, *args, **options):
        if self.is_async:
            return await getattr(target, async_name)(*args, **options)
        return await asyncio.to_thread(getattr(target, sync_name), *args, **options)

    async def send(self, method, url, body=None, file=None, **options):
        files = None if file is None else {"upload": ("name.bin", file)}
        response = await self._do("request", "request", self.raw, method, url, content=body, files=files, **options)
        return Answer(response.status_code, response.headers, response.content, response)

    async def open(self, url):
        response = await self._do("send", "send", self.raw, self.raw.build_request("GET", url), stream=True)
        chunks = response.aiter_bytes() if self.is_async else response.iter_bytes()
        return Answer(response.status_code, response.headers, chunks, response)

    async def next_chunk(self, stream):
        return await (anext(stream.body, None) if self.is_async else asyncio.to_thread(next, stream.body, None))

    async def close_stream(self, stream):
        await self._do("close", "aclose", stream.raw)

    async def close(self):
        await self._do("close", "aclose", self.raw)


class Requests(Kind):
    timeout_error, connection_error, any_error = requests.Timeout, requests.ConnectionError, requests.RequestException

    def __init__(self, dependency, ca_file=None, proxy=None, **options):
        self.raw = seawall.requests.Session(dependency, **options)
        self.raw.verify, self.raw.trust_env = ca_file or True, False
        self.raw.proxies = {"all": proxy} if proxy else {}

    def read_timeout(self, seconds):
        return None, seconds

    async def send(self, method, url, body=None, file=None, **options):
        files = None if file is None else {"upload": ("name.bin", file)}
        response = await asyncio.to_thread(self.raw.request, method, url, data=body, files=files, **options)
        return Answer(response.status_code, response.headers, response.content, response)

    async def open(self, url):
        response = await asyncio.to_thread(self.raw.get, url, stream=True)
        return Answer(response.status_code, response.headers, response.iter_content(65536), response)

    async def next_chunk(self, stream):
        return await asyncio.to_thread(next, stream.body, None)

    async def close_stream(self, stream):
        stream.raw.close()

    async def close(self):
        self.raw.close()


class Aiohttp(Kind):
    is_async = True
    timeout_error, connection_error = aiohttp.ServerTimeoutError, aiohttp.ClientConnectionError
    any_error = aiohttp.ClientError

    def __init__(self, dependency, ca_file=None, **options):
        self.raw = seawall.aiohttp.ClientSession(dependency, **options)
        self._ssl = _trusting(ca_file)

    def read_timeout(self, seconds):
        return aiohttp.ClientTimeout(sock_read=seconds)

    async def send(self, method, url, body=None, file=None, **options):
        if file is not None:
            body = aiohttp.FormData()
            body.add_field("upload", file, filename="name.bin")
        async with self.raw.request(method, url, data=body, ssl=self._ssl, **options) as response:
            return Answer(response.status, response.headers, await response.read(), response)

    async def open(self, url):
        response = await self.raw.stream("GET", url, ssl=self._ssl)
        return Answer(response.status, response.headers, response.content.iter_any(), response)

    async def next_chunk(self, stream):
        return await anext(stream.body, None)

    async def close_stream(self, stream):
        stream.raw.release()

    async def close(self):
        await self.raw.close()


KINDS = {
    "httpx2-sync": lambda *args, **options: Httpx(httpx2, seawall.httpx2, False, *args, **options),
    "httpx2-async": lambda *args, **options: Httpx(httpx2, seawall.httpx2, True, *args, **options),
    "httpx-sync": lambda *args, **options: Httpx(httpx, seawall.httpx, False, *args, **options),
    "httpx-async": lambda *args, **options: Httpx(httpx, seawall.httpx, True, *args, **options),
    "requests": Requests,
    "aiohttp": Aiohttp,
}
ASYNC = ["httpx2-async", "httpx-async", "aiohttp"]
SYNC = ["httpx2-sync", "httpx-sync", "requests"]
HTTPX = [name for name in KINDS if name.startswith("httpx")]
