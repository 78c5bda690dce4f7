"""Runs a trial: starts each stack, sends the load, and keeps what was seen at both ends."""

import asyncio
import contextlib
import gc
import time
from collections.abc import Callable, Sequence

from seawall._drill import load
from seawall._drill.cluster import Cluster
from seawall._drill.comparison import Comparison, compare
from seawall._drill.measures import StackRun
from seawall._drill.open_files import allow_many_sockets
from seawall._drill.scale import USUAL_RATE
from seawall._drill.scenarios import Trial

# Unmeasured. It opens with a trickle, since lazy imports under full load could start a storm before the fault does.
_TRICKLE, _WARM_UP = 0.75, 1.5
_TRICKLE_RATE = 4  # for each caller
_WATCH_EVERY = 0.25

# Told of the runs under way, and of the time in them; None while their servers start.
Watcher = Callable[[Trial, Sequence[StackRun], float | None], None]


def run_trial(trial: Trial, watcher: Watcher = lambda trial, runs, now: None) -> Comparison:
    allow_many_sockets()
    # A retry storm keeps a core busy, so those stacks take turns. An overloaded service only waits.
    rounds = [trial.stacks] if trial.is_overload else [(stack,) for stack in trial.stacks]
    runs: list[StackRun] = []
    for stacks in rounds:
        current = [StackRun(stack) for stack in stacks]
        runs += current
        watcher(trial, current, None)
        with contextlib.ExitStack() as exits:
            clusters = [Cluster(trial, stack, exits) for stack in stacks]
            for cluster in clusters:
                cluster.connect()
            asyncio.run(_drive(trial, list(zip(clusters, current, strict=True)), watcher))
            for cluster, run in zip(clusters, current, strict=True):
                cluster.wait_for_last_notes()
                _gather_notes(cluster, run)
    return compare(trial, runs)


async def _drive(trial: Trial, pairs: list[tuple[Cluster, StackRun]], watcher: Watcher) -> None:
    gc.collect()  # now, rather than as a pause in the sending
    origin = time.monotonic() + _WARM_UP
    phases = (
        (_TRICKLE, _TRICKLE_RATE * trial.scale.callers),
        (_WARM_UP - _TRICKLE + trial.onset, USUAL_RATE),
        (trial.end - trial.onset, trial.rate),
    )
    senders = []
    for cluster, run in pairs:
        cluster.begin(origin)
        ports, schedule = [node.port for node in cluster.entries], load.evenly(*phases, start=-_WARM_UP)
        sender = load.send(ports, schedule, timeout=trial.longest_wait, origin=origin, on_sample=run.samples.append)
        senders.append(asyncio.create_task(sender))
    while (await asyncio.wait(senders, timeout=_WATCH_EVERY))[1]:
        for cluster, run in pairs:
            _gather_notes(cluster, run)
        watcher(trial, [run for _, run in pairs], time.monotonic() - origin)
    await asyncio.gather(*senders)
    watcher(trial, [run for _, run in pairs], trial.end)


def _gather_notes(cluster: Cluster, run: StackRun) -> None:
    for node in cluster.nodes:
        node.check_alive()
    run.arrivals = [moment for node in cluster.backends for moment in node.arrivals]
    run.breaker_openings = sum(node.latest.get("openings", 0) for node in cluster.nodes)
    run.longest_stall, run.stalled_role = max((node.longest_stall, node.role) for node in cluster.nodes)
    run.busiest, run.busiest_role = max((node.busiest, node.role) for node in cluster.nodes)
