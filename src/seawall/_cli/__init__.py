"""The `seawall` command.

Each module without an underscore is one subcommand, held in its `command` attribute. `_group.py` finds them by name and
imports only the one that runs, so a new command needs no registration, and each needs only its own extra.

A command parses its arguments, calls the package that does the work, and prints the result. Modules with an underscore
hold what commands share, such as opening a store (`_store.py`), or a part of one large command.
"""

import sys

from seawall._util.extras import MissingExtra, needs_extra

COULD_NOT_RUN = 2


def main() -> None:
    try:
        with needs_extra("cli"):
            from seawall._cli._group import seawall
        seawall()
    except MissingExtra as error:
        print(f"seawall: {error}", file=sys.stderr)
        sys.exit(COULD_NOT_RUN)
