"""The gateway and the service with Seawall, and the overloaded service. Only timeouts are set."""

import seawall
import seawall.asgi
import seawall.httpx2
from seawall._drill.backend import App, Message, Receive, Send, answer


def caller(url: str, *, call_timeout: float, request_timeout: float) -> App:
    dependency = seawall.Dependency("next", timeout=call_timeout)
    client = seawall.httpx2.AsyncClient(dependency, base_url=url, trust_env=False)

    async def app(scope: Message, receive: Receive, send: Send) -> None:
        response = await client.get("/")
        await answer(send, response.status_code)

    return seawall.asgi.Middleware(app, timeout=request_timeout)


def shedding(app: App, *, timeout: float) -> App:
    return seawall.asgi.Middleware(app, timeout=timeout)
