"""The switches behind `break` and `mend`. Each is a file, so it outlasts a restart. A real service has none of this."""

import asyncio
import random
from collections.abc import Awaitable, Callable

from starlette.exceptions import HTTPException  # not FastAPI's, whose import would slow every command

from examples.shop import settings

PARTS = ("billing", "inventory", "recommendations", "mail", "confirmations")
FAULTS = ("fail", "hang", "flaky", "deny")
_HANG_SECONDS = 5


def switch(part: str, fault: str | None) -> None:
    settings.DATA.mkdir(parents=True, exist_ok=True)
    (settings.DATA / f"{part}.fault").write_text(fault or "")


def current(part: str) -> str:
    """The fault for this call: fail, hang, deny, or an empty string."""
    path = settings.DATA / f"{part}.fault"
    fault = path.read_text("utf-8-sig").strip().lower() if path.exists() else ""
    return random.choices(["fail", "hang", ""], [25, 5, 70])[0] if fault == "flaky" else fault


def obey(service: str) -> Callable[[], Awaitable[None]]:
    async def suffer() -> None:
        fault = current(service)
        if fault == "fail":
            raise HTTPException(503, f"{service} is broken")
        if fault == "deny":
            raise HTTPException(403, f"{service} does not accept our credentials")
        if fault == "hang":
            await asyncio.sleep(_HANG_SECONDS)  # and then it does the work, long after its caller has given up

    return suffer
