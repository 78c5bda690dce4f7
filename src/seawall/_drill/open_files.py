"""Raises the limit on open files, since every request that waits in a drill holds a socket."""

import resource

_OPEN_FILES = 8192


def allow_many_sockets() -> None:
    """The usual limits of 256 or 1,024 open files would end a storm early. The servers inherit the new one."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(_OPEN_FILES, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
