"""Whether Redis would keep an entry through a crash. The producer in `_redis.py` confirms a send only if so."""

import asyncio
from typing import Any

from seawall.durable.brokers._contract import BrokerUnavailable

_POLL_SECONDS = 0.005


def why_forgetful(info: dict[str, Any]) -> str | None:
    if not info.get("aof_enabled"):
        return "a crash would lose it: set `appendonly yes` there"
    if info.get("maxmemory") and str(info.get("maxmemory_policy")).startswith("allkeys"):
        return "it may be evicted: set `maxmemory-policy noeviction` there"
    return None


async def wait_until_in_file(client: Any, stream: str, last_id: bytes, info: dict[str, Any]) -> None:
    """`info` is the answer to an INFO that followed the entries in their pipeline.

    Redis usually writes to its append-only file before it answers. While a sync is under way it answers first, and
    keeps the entries in a buffer for up to two seconds. It then writes the whole buffer, which changes the file's size.
    """
    if not _is_holding_writes(info):
        return
    size = info["aof_current_size"]
    while _is_holding_writes(info := await client.info("persistence")) and info["aof_current_size"] == size:
        await asyncio.sleep(_POLL_SECONDS)
    # The client reconnects by itself, and a server that has restarted has an empty buffer too.
    if not await client.xrange(stream, last_id, last_id):
        raise BrokerUnavailable("it restarted before it had saved the message")


def _is_holding_writes(info: dict[str, Any]) -> bool:
    return bool(info.get("aof_pending_bio_fsync") and info.get("aof_buffer_length"))
