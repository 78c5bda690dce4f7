"""Asks Linux how long a request has waited in its socket. That measures a server's backlog without a proxy's help."""

import socket
import struct
import sys
from typing import Any

# `tcpi_last_data_recv` in `struct tcp_info`: the milliseconds since the last byte came in.
_LAST_DATA_RECEIVED = struct.Struct("=52xI")


def time_in_socket(connection: Any) -> float:
    """0 where it is not known."""
    # Not `isinstance`: gevent replaces `socket.socket` with another class, and a test may replace it with a mock.
    if sys.platform == "linux" and hasattr(connection, "getsockopt"):
        try:
            info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LAST_DATA_RECEIVED.size)
            return float(_LAST_DATA_RECEIVED.unpack(info)[0]) / 1000
        except (OSError, TypeError, struct.error):  # A Unix socket, a mock, or a sandbox's kernel.
            pass
    return 0.0
