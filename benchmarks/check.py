"""How long `seawall check` takes beside bandit, and whether that grows in step with the code.

usage: python -m benchmarks.check [PROJECT] [--times N] [--no-peer]

The input is the first 100,000 lines of PROJECT's files, tests and migrations aside (by default, the installed
Django), copied N times.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from seawall._check.reading.files import find_files
from seawall._check.reading.settings import CheckSettings

LINES = 100_000


def copy_sample(project: Path, to: Path) -> int:
    lines = 0
    for file in sorted(find_files([project], CheckSettings(project, project, project)).python):
        if lines >= LINES:
            break
        target = to / project.name / file.relative_to(project)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, target)
        lines += file.read_bytes().count(b"\n")
    return lines


def measure(module: str, *arguments: str, folder: Path) -> tuple[dict, str]:
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen([sys.executable, "-m", module, *arguments], cwd=folder, stdout=output)
        _, _, usage = os.wait4(process.pid, 0)
        seconds = usage.ru_utime + usage.ru_stime
        output.seek(0)
        return json.load(output), f"{seconds:.2f} s of CPU, {usage.ru_maxrss * 1024 / 1e6:.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("project", nargs="?", type=Path, default=Path(find_spec("django").origin).parent)
    parser.add_argument("--times", type=int, default=1)
    parser.add_argument("--no-peer", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        lines = sum(copy_sample(options.project.resolve(), folder / f"copy{n}") for n in range(options.times))
        report, cost = measure("seawall", "check", ".", "--format", "json", folder=folder)
        print(f"{lines:,} lines\nseawall: {cost}, {report['files']} files read, {len(report['skipped'])} skipped")
        if not options.no_peer:
            report, cost = measure("bandit", "-q", "-r", ".", "-f", "json", folder=folder)
            print(f"bandit:  {cost}, {len(report['errors'])} skipped")


if __name__ == "__main__":
    main()
