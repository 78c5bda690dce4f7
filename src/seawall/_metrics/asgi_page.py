"""An ASGI app that renders the metrics page in a thread.

prometheus_client's own app renders on the event loop, where a large page would delay calls until they time out.
"""

import asyncio
import os
from collections.abc import Callable, Coroutine, MutableMapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

Message = MutableMapping[str, Any]


class PageFromThread:
    """The thread is its own, since the loop's are all taken just when a dependency hangs."""

    def __init__(self, app: Callable[..., Coroutine[Any, Any, None]]) -> None:
        self._app = app
        self._pid: int | None = None

    async def __call__(self, scope: Message, receive: Callable[..., Any], send: Callable[..., Any]) -> None:
        if self._pid != os.getpid():
            self._thread, self._pid = ThreadPoolExecutor(1, "seawall-scrape"), os.getpid()
        for message in await asyncio.wrap_future(self._thread.submit(self._answer, scope)):
            await send(message)

    def _answer(self, scope: Message) -> list[Message]:
        messages: list[Message] = []

        async def receive() -> Message:
            return {"type": "http.request"}

        async def keep(message: Message) -> None:
            messages.append(message)

        asyncio.run(self._app(scope, receive, keep))
        return messages
