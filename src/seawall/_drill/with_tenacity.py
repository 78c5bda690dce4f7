"""The gateway and the service with tenacity: timeouts, and jittered retries of transient errors in each of them."""

import asyncio

from seawall._drill.backend import App, Message, Receive, Send, answer
from seawall._util.extras import needs_extra

with needs_extra("drill"):
    import httpx2
    import tenacity


def caller(url: str, *, call_timeout: float, request_timeout: float) -> App:
    client = httpx2.AsyncClient(base_url=url, timeout=call_timeout, trust_env=False)

    def is_transient(error: BaseException) -> bool:
        if isinstance(error, httpx2.HTTPStatusError):
            return error.response.status_code in (429, 502, 503, 504)
        return isinstance(error, httpx2.TransportError)

    @tenacity.retry(
        retry=tenacity.retry_if_exception(is_transient),
        stop=tenacity.stop_after_attempt(3),
        wait=tenacity.wait_random_exponential(multiplier=0.1, max=5),
        reraise=True,
    )
    async def fetch() -> int:
        return (await client.get("/")).raise_for_status().status_code

    async def app(scope: Message, receive: Receive, send: Send) -> None:
        try:
            async with asyncio.timeout(request_timeout):
                status = await fetch()
        except httpx2.HTTPStatusError as error:
            status = error.response.status_code
        except (TimeoutError, httpx2.TimeoutException):
            status = 504
        except httpx2.TransportError:
            status = 502
        await answer(send, status)

    return app
