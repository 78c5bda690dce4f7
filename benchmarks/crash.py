"""The long crash tests. Each has four workers, which it kills with kill -9 and freezes past their leases.

`restarts` sends orders through Redis, and also restarts the broker and the database. `failover` books orders with
batch handlers, and kills PostgreSQL's primary in favour of its streaming standby.

python -m benchmarks.crash [restarts] [failover] [--database postgresql] [--messages N] [--rounds 4] [--seed 1]
"""

import argparse
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from tests.durable import crash, failover
from tests.support.databases import KINDS

MESSAGES = {"restarts": 10_000, "failover": 1_000_000}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="|".join(MESSAGES))
    parser.add_argument("--database", choices=KINDS, default="postgresql", help="for restarts")
    parser.add_argument("--messages", type=int, help="10,000 for restarts, and a million for the failover")
    parser.add_argument("--rounds", type=int, default=4, help="how often each fault strikes")
    parser.add_argument("--seed", type=int, default=1)
    options, failed = parser.parse_args(), False
    runs = {"restarts": partial(crash.run, options.database), "failover": partial(failover.run, lease=6)}
    for part in options.parts or runs:
        began, messages = time.monotonic(), options.messages or MESSAGES[part]
        with tempfile.TemporaryDirectory() as folder:
            wrong, facts = runs[part](Path(folder), messages=messages, rounds=options.rounds, seed=options.seed)
        print(f"{part}, seed {options.seed}, {time.monotonic() - began:.0f} s")
        for name, count in {**facts, **wrong}.items():
            print(f"  {name}: {count:,}")
        failed |= any(wrong.values())
    sys.exit(failed)


if __name__ == "__main__":
    main()
