"""Reports a blocking call that a request makes on its event loop, once for each line of the service's own code."""

import inspect
import os
import sys
import sysconfig
from types import FrameType

from seawall._util.text import printable
from seawall.auto._hook.report import say

_MOST_PLACES = 1000
_SEAWALL_FOLDER = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
_LIBRARY_FOLDERS = (_SEAWALL_FOLDER + os.sep, os.path.dirname(os.__file__) + os.sep, sysconfig.get_path("purelib"), "<")

_reported: set[tuple[str, int]] = set()


def report(host: str) -> None:
    frame = _responsible_frame()
    place = frame.f_code.co_filename, frame.f_lineno
    if place not in _reported and len(_reported) < _MOST_PLACES:
        _reported.add(place)
        say(
            f"{place[0]}:{place[1]}: a blocking call to {printable(host)} runs on the event loop, and every request in "
            "this process waits for it. Use an async client, or asyncio.to_thread()."
        )


def _responsible_frame() -> FrameType:
    """The nearest frame outside the libraries, or else the coroutine that made the call."""
    frame = sys._getframe(1)
    while frame.f_back is not None and not frame.f_code.co_flags & inspect.CO_COROUTINE:
        file = frame.f_code.co_filename
        if not file.startswith(_LIBRARY_FOLDERS) and "-packages" not in file:
            break
        frame = frame.f_back
    return frame
