"""Prints a row for each scenario, and exits with 1 if Seawall missed a target."""

import argparse
import gc
import logging
import sys
from statistics import fmean

from benchmarks import gauntlet
from benchmarks.gauntlet.scenarios import SCENARIOS
from benchmarks.gauntlet.simulation import run, with_seawall, with_three_attempts

SHARE_OF_CEILING = 0.95


def main():
    parser = argparse.ArgumentParser(description=gauntlet.__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*", metavar="WORD", help="run only scenarios with one of these in their name")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    chosen = [each for each in SCENARIOS if not options.words or any(word in each.name for word in options.words)]
    if not chosen:
        parser.error("no scenario has any of those words in its name")
    logging.disable()
    gc.set_threshold(100_000)  # frequent collections are slow with thousands of tasks alive

    print(f"{'':46} Seawall                    3 attempts")
    print(f"{'':46} served  after  load  wait  served  load  ceiling")
    missed, shares, seeds = 0, [], range(1, options.seeds + 1)
    for scenario in chosen:
        ours, plain = run(scenario, with_seawall, seeds), run(scenario, with_three_attempts, seeds)
        misses = scenario.target.missed_by(ours)
        missed += bool(misses)
        if scenario.ceiling:
            shares.append([min(1, score.served / scenario.ceiling) for score in (ours, plain)])
        row = f"{ours.served:6.1f} {ours.served_after:6.0f} {ours.load:5.2f} {ours.wait:5.2f}".replace("nan", "  -")
        row += f"  {plain.served:6.1f} {plain.load:5.2f}  {scenario.ceiling:7.0f}"
        print(f"{scenario.name:46} {row}  {'MISSED: ' + ', '.join(misses) if misses else 'met'}", flush=True)
    print(f"{len(chosen) - missed} of {len(chosen)} scenarios met their targets.")
    if shares:
        ours, plain = (fmean(column) for column in zip(*shares, strict=True))
        print(f"Share of the ceiling: Seawall {ours:.1%}, three attempts {plain:.1%}; target {SHARE_OF_CEILING:.0%}.")
        missed += not options.words and ours < SHARE_OF_CEILING
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
