"""Runs the cases of `cases.py` in real time, a few side by side, and exits with 1 if any misses its floor."""

import argparse
import itertools
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.blocking.cases import CASES, run
from tests.support.databases import shared_server


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run the cases whose names hold all of these")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--at-once", type=int, default=2, help="how many cases run side by side")
    options = parser.parse_args()
    cases = [case for case in CASES if all(word in str(case) for word in options.words)]
    if not cases:
        parser.error("no case has all those words in its name")
    if any(case.fault == "locked row" for case in cases):
        shared_server("postgresql")  # started here, so that two threads do not each start one

    def run_in_own_folder(case):
        with tempfile.TemporaryDirectory() as folder:
            return run(case, Path(folder), options.seed)

    met = 0
    print(f"{'':32} served  floor  slowest  recovery")
    # A case with no fault loads its server to 75%, so it needs the machine to itself.
    together = [case for case in cases if case.fault != "no fault"]
    alone = [case for case in cases if case.fault == "no fault"]
    with ThreadPoolExecutor(options.at_once) as threads:
        results = itertools.chain(threads.map(run_in_own_folder, together), map(run_in_own_folder, alone))
        for case, result in zip([*together, *alone], results, strict=True):
            met += result.meets(case)
            figures = f"{result.served:6.1%} {case.floor:6.0%} {result.slowest:6.1f} s {result.recovered_after:7.1f} s"
            print(f"{case!s:32} {figures}  {'' if result.meets(case) else 'MISSED'}", flush=True)
    print(f"met {met} of {len(cases)}, at a load average of {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")
    return int(met < len(cases))


if __name__ == "__main__":
    sys.exit(main())
