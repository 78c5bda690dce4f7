"""The drills at several scales, to show that the defaults were not fitted to one.

python -m benchmarks.drills                    # everything: about 15 minutes
python -m benchmarks.drills --scale quick slow hang
"""

import argparse
import sys
import time

from seawall._drill.runner import run_trial
from seawall._drill.scale import Scale
from seawall._drill.scenarios import SCENARIOS, trials

SCALES = {
    "default": Scale(),
    "quick": Scale(call_time=0.005),
    "long": Scale(call_time=0.5),
    "four": Scale(callers=4),
}
LONGEST_DEFAULT_SCENARIO = 45


def report(comparison):
    peer, ours = comparison.trial.stacks
    print(f"  {comparison.trial.name:<34}{peer:>12}{ours:>12}")
    for figure in comparison.figures:
        verdict = {None: "", True: "met", False: "MISSED"}[figure.met(ours)]
        print(f"    {figure.label:<32}{figure.shown(peer):>12}{figure.shown(ours):>12}  {verdict}".rstrip())
    for doubt in comparison.doubts:
        print(f"    Note: {doubt}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help=f"of {', '.join(SCENARIOS)}; all by default")
    parser.add_argument("--scale", action="append", choices=SCALES, help="may be repeated; all by default")
    options = parser.parse_args()
    if unknown := set(options.scenarios) - set(SCENARIOS):
        parser.error(f"no such scenario: {', '.join(sorted(unknown))}")
    misses = []
    for name in options.scale or SCALES:
        scale = SCALES[name]
        print(f"{name}: calls of {1000 * scale.call_time:g} ms, timeout {scale.timeout:g} s, {scale.callers} caller(s)")
        for scenario in options.scenarios or SCENARIOS:
            began = time.monotonic()
            for trial in trials(scenario, scale):
                report(comparison := run_trial(trial))
                misses += [f"{name}, {trial.name}: {figure.label}" for figure in comparison.missed()]
            took = time.monotonic() - began
            print(f"  {scenario} took {took:.0f} s", flush=True)
            if name == "default" and took >= LONGEST_DEFAULT_SCENARIO:
                misses.append(f"{name}, {scenario}: took {took:.0f} s")
    print("\n  ".join(["Missed:", *misses]) if misses else "Seawall met every target.")
    sys.exit(1 if misses else 0)


if __name__ == "__main__":
    main()
