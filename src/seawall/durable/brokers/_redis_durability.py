"""Whether Redis would keep an entry through a crash. The producer in `_redis.py` confirms a send only if so."""

import asyncio
from typing import Any

from seawall._util.clock import real_now
from seawall.durable.brokers._contract import BrokerUnavailable

_POLL_SECONDS = 0.005
# Later batches queue behind this wait, and no sender's timeout ends it.
_LONGEST_WAIT = 10


def why_forgetful(info: dict[str, Any]) -> str | None:
    if not info.get("aof_enabled"):
        return "a crash would lose it: set `appendonly yes` there"
    if info.get("maxmemory") and str(info.get("maxmemory_policy")).startswith("allkeys"):
        return "it may be evicted: set `maxmemory-policy noeviction` there"
    return None


async def wait_until_in_file(client: Any, run_id: object) -> None:
    """Call this once Redis has answered for the entries. `run_id` was read before they were sent.

    Redis usually writes to its append-only file just before it answers. But it answers even if that write fails, which
    an INFO in the entries' own pipeline comes too early to see. And while a sync is under way it answers first, and
    keeps the entries in a buffer for up to two seconds. It then writes the whole buffer, which makes the file grow.
    """
    # A cancellation would not do: on Python 3.11, the `wait_for` inside redis-py can swallow one.
    before, give_up_at = None, real_now() + _LONGEST_WAIT
    while (info := await _persistence(client, run_id)).get("aof_buffer_length"):
        if info["aof_last_write_status"] != "ok":
            raise BrokerUnavailable("it cannot write to its append-only file: its disk may be full")
        if before is not None and _has_written(before, info):
            return
        if real_now() > give_up_at:
            raise BrokerUnavailable("it has not written the message to its append-only file in time")
        before = info
        if info["aof_pending_bio_fsync"]:
            await asyncio.sleep(_POLL_SECONDS)


async def _persistence(client: Any, run_id: object) -> dict[str, Any]:
    persistence, server = await client.pipeline(transaction=False).info("persistence").info("server").execute()
    # The client reconnects by itself, and a server that has restarted has an empty buffer too.
    if server.get("run_id") != run_id:
        raise BrokerUnavailable("it restarted, and may not have saved the message")
    if fault := why_forgetful(persistence):
        raise BrokerUnavailable(f"the message does not count as sent, because {fault}")
    return dict(persistence)


def _has_written(before: dict[str, Any], after: dict[str, Any]) -> bool:
    """The end of a rewrite changes the file's size too, but writes nothing from the buffer."""
    is_same_file = after["aof_base_size"] == before["aof_base_size"]
    return bool(is_same_file and after["aof_current_size"] > before["aof_current_size"])
