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


async def wait_until_in_file(client: Any, run_id: object, info: dict[str, Any]) -> None:
    """`run_id` was read before the entries were sent. `info` answers an INFO that followed them in their pipeline.

    Redis usually writes to its append-only file before it answers. While a sync is under way it answers first, and
    keeps the entries in a buffer for up to two seconds. It then writes the whole buffer, which makes the file grow.
    """
    if not _is_holding_writes(info):
        return
    while _is_holding_writes(latest := await client.info("persistence")) and not _has_written(info, latest):
        info = latest
        await asyncio.sleep(_POLL_SECONDS)
    # The client reconnects by itself, and a server that has restarted has an empty buffer too.
    if (await client.info("server")).get("run_id") != run_id:
        raise BrokerUnavailable("it restarted, and may not have saved the message")


def _is_holding_writes(info: dict[str, Any]) -> bool:
    return bool(info.get("aof_pending_bio_fsync") and info.get("aof_buffer_length"))


def _has_written(before: dict[str, Any], after: dict[str, Any]) -> bool:
    """The end of a rewrite changes the file's size too, but writes nothing from the buffer."""
    is_same_file = after["aof_base_size"] == before["aof_base_size"]
    return bool(is_same_file and after["aof_current_size"] > before["aof_current_size"])
