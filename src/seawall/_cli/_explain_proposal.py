"""Proposes a timeout from measured latencies. Attempts that timed out count too, as the slowest of all."""

import math
from typing import NamedTuple

from seawall._cli._explain_settings import exactly
from seawall._metrics import catalogue as m
from seawall._metrics.scrape import Samples

# A percentile, the attempts needed to know it, and the room to leave above it. The first that can be known is used.
_RULES = ((0.999, 1000, 2), (0.99, 100, 3))
# Below this, a pause for garbage collection or a new connection would be a timeout.
_SHORTEST = 0.05


class Proposal(NamedTuple):
    timeout: float | None
    why: str


def propose(samples: Samples, name: str) -> Proposal:
    successes, timeouts = samples.histogram(m.ATTEMPT_DURATION, name), samples.total(m.ATTEMPTS, name, "timeout")
    count, fewest = successes.count + timeouts, _RULES[-1][1]
    if count < fewest:
        return Proposal(None, f"{count:.0f} attempts were measured and {fewest} are needed, so its timeout is a guess")
    known = {share: successes.bound_of(share * count) for share in (0.5, 0.99, 0.999) if share < 0.999 or count >= 1000}
    figures = [f"p{share * 100:g} within {exactly(bound)}" for share, bound in known.items() if bound < math.inf]
    measured = ", ".join([f"of {count:,.0f} attempts, {timeouts:,.0f} timed out", *figures])
    for share, needed, room in _RULES:
        if count >= needed and known[share] < math.inf:
            timeout = round(room * known[share], 3)
            how = f"{room} times p{share * 100:g}" if timeout >= _SHORTEST else "the least that is safe"
            return Proposal(max(_SHORTEST, timeout), f"{how}; {measured}")
    if timeouts <= 0.01 * count:
        return Proposal(None, f"{measured}; its slow attempts are beyond the histogram's {exactly(m.BUCKETS[-1])}")
    return Proposal(
        None, f"{measured}; that hides how slow it is. If it was healthy, raise the timeout and measure again"
    )
