"""A disk that is slow to sync, for a server that a test starts."""

import os
import subprocess

from tests.support.processes import program

_LIBRARY = """
#define _GNU_SOURCE
#include <unistd.h>
int fdatasync(int file) {
    while (gettid() != getpid() && access(STALL, F_OK) == 0) usleep(10000);
    return 0;
}
"""


def stalling_syncs(flag):
    """The environment for a program whose background threads wait in `fdatasync` while the file `flag` exists."""
    library = flag.with_suffix(".so")
    command = [program("gcc", package="gcc"), "-shared", "-fPIC", f'-DSTALL="{flag}"', "-o", library, "-x", "c", "-"]
    subprocess.run(command, input=_LIBRARY, text=True, check=True)
    return os.environ | {"LD_PRELOAD": str(library)}
