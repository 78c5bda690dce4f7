"""The `seawall` command. Each public module here is one subcommand, held in its `command` attribute."""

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
