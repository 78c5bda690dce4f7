"""What Redis commands do, as far as it matters here: which may be sent twice, and which wait on purpose."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

Command = Sequence[Any]

_READS = frozenset(
    """
    PING ECHO TIME INFO DBSIZE LASTSAVE ROLE COMMAND WATCH
    EXISTS TYPE TTL PTTL EXPIRETIME PEXPIRETIME KEYS SCAN RANDOMKEY DUMP OBJECT TOUCH SORT_RO
    GET MGET GETRANGE SUBSTR STRLEN LCS GETBIT BITCOUNT BITPOS BITFIELD_RO PFCOUNT
    HGET HMGET HGETALL HKEYS HVALS HLEN HEXISTS HSTRLEN HSCAN HRANDFIELD HTTL HPTTL HEXPIRETIME HPEXPIRETIME
    LINDEX LLEN LRANGE LPOS
    SCARD SISMEMBER SMISMEMBER SMEMBERS SRANDMEMBER SSCAN SDIFF SINTER SINTERCARD SUNION
    ZCARD ZCOUNT ZLEXCOUNT ZSCORE ZMSCORE ZRANK ZREVRANK ZRANDMEMBER ZSCAN ZDIFF ZINTER ZINTERCARD ZUNION
    ZRANGE ZRANGEBYSCORE ZRANGEBYLEX ZREVRANGE ZREVRANGEBYSCORE ZREVRANGEBYLEX
    GEODIST GEOHASH GEOPOS GEOSEARCH GEORADIUS_RO GEORADIUSBYMEMBER_RO
    XLEN XRANGE XREVRANGE XREAD XPENDING XINFO PUBSUB
    EVAL_RO EVALSHA_RO FCALL_RO JSON.GET JSON.MGET JSON.TYPE FT.SEARCH TS.GET TS.RANGE BF.EXISTS
    """.split()  # noqa: SIM905 - a table reads better
)
# A repeat must leave the same data and give the same reply. DEL, SADD and HSET give a different reply the second
# time: a caller that reads SADD's 0 as "seen before" would drop its work.
_PLAIN_WRITES = frozenset({"MSET", "SETEX", "PSETEX", "HMSET"})
_PLAIN_SET_OPTIONS = frozenset({"EX", "PX", "EXAT", "PXAT", "KEEPTTL"})

# For each blocking command: the index of its timeout argument, and how many of that argument's units make a second.
_WAITS = {
    **dict.fromkeys(("BLPOP", "BRPOP", "BRPOPLPUSH", "BLMOVE", "BZPOPMIN", "BZPOPMAX"), (-1, 1)),
    **dict.fromkeys(("BLMPOP", "BZMPOP"), (1, 1)),
    **dict.fromkeys(("WAIT", "WAITAOF"), (-1, 1000)),
}
_FIRST_STREAM_OPTION = {"XREAD": 1, "XREADGROUP": 4}


def _word(argument: object) -> str:
    return (argument.decode("latin-1") if isinstance(argument, bytes) else str(argument)).upper()


def name_of(command: Command) -> str:
    """The command's first word. The rest may be keys, values or passwords, and must not be logged."""
    return _word(command[0]).partition(" ")[0][:32]


def is_repeatable(command: Command) -> bool:
    name = _word(command[0])
    if name == "SET":
        return all(word in _PLAIN_SET_OPTIONS or word.isdigit() for word in map(_word, command[3:]))
    if name in ("EXPIRE", "PEXPIRE"):
        return len(command) == 3 and _word(command[2]).lstrip("0").isdigit()
    return name in _PLAIN_WRITES or name == "SCRIPT LOAD" or _is_read(command)


def writes(commands: Sequence[Command]) -> bool:
    return not all(map(_is_read, commands))


def reads_before_writing(commands: Sequence[Command]) -> bool:
    """Whether a read comes before a write, as in GET and then SET. On a repeat, it would see the new value."""
    after_a_read = itertools.dropwhile(lambda command: not _is_read(command), commands)
    return not all(map(_is_read, after_a_read))


def starts_from_now(command: Command) -> bool:
    """Whether it reads a stream from `$`. Sent again, it would skip the entries that came in between."""
    return name_of(command) == "XREAD" and "$" in map(_word, command)


def _is_read(command: Command) -> bool:
    return name_of(command) in _READS or _word(command[0]) == "SCRIPT EXISTS"


class ServerWait(NamedTuple):
    """The wait that a blocking command asks of the server."""

    seconds: float
    place: int
    units_a_second: int

    def shortened(self, command: Command, seconds: float) -> Command:
        milliseconds = max(1, int(seconds * 1000))  # 0 would mean for ever
        arguments = list(command)
        arguments[self.place] = milliseconds / 1000 if self.units_a_second == 1 else milliseconds
        return arguments


def wait_of(name: str, command: Command) -> ServerWait | None:
    if name in _WAITS:
        place, units = _WAITS[name]
    elif name in _FIRST_STREAM_OPTION and (place := _block_option(command, _FIRST_STREAM_OPTION[name])):
        units = 1000
    else:
        return None
    try:
        seconds = float(command[place]) / units
    except (ValueError, TypeError, IndexError):
        return None  # the server will say what is wrong with it
    return ServerWait(seconds or math.inf, place, units) if seconds >= 0 else None


def _block_option(command: Command, first: int) -> int:
    for place in range(first, len(command)):
        if (word := _word(command[place])) in ("BLOCK", "STREAMS"):
            return place + 1 if word == "BLOCK" else 0
    return 0
