"""The algorithm for a list of limits. A call that one limit refuses must use up none of the others."""

from collections.abc import Callable, Sequence
from typing import Any

from seawall._policies.rate_limit.algorithm import Algorithm, Answer
from seawall._policies.rate_limit.buckets import Bucket
from seawall._policies.rate_limit.rates import AlgorithmName, RateLimit
from seawall._policies.rate_limit.windows import FixedWindow, SlidingWindow

_ALGORITHMS: dict[AlgorithmName, Callable[[RateLimit], Algorithm]] = {
    "token_bucket": Bucket,
    "leaky_bucket": Bucket,
    "fixed_window": FixedWindow,
    "sliding_window": SlidingWindow,
}


def algorithm_for(limits: Sequence[RateLimit]) -> Algorithm:
    algorithms = [_ALGORITHMS[limit.algorithm](limit) for limit in limits]
    return algorithms[0] if len(algorithms) == 1 else AllOf(algorithms)


class AllOf:
    """Answers for the tightest limit: the longest wait, or else the fewest units left."""

    def __init__(self, algorithms: Sequence[Algorithm]) -> None:
        self._algorithms = algorithms

    def decide(self, state: tuple[Any, ...] | None, now: int, cost: int, ahead: int, slack: int, take: bool) -> Answer:
        answers = self.each(state, now, cost, ahead, slack, False)
        if take and not any(answer[1] for answer in answers):
            answers = self.each(state, now, cost, ahead, slack, True)
            state = tuple([answer[0] for answer in answers])
        _, wait, left, reset, limit = max(answers, key=lambda answer: (answer[1], -answer[2], answer[3]))
        return state, wait, left, reset, limit

    def each(
        self, state: tuple[Any, ...] | None, now: int, cost: int, ahead: int, slack: int, take: bool
    ) -> list[Answer]:
        pairs = zip(self._algorithms, state or [None] * len(self._algorithms), strict=True)
        return [algorithm.decide(part, now, cost, ahead, slack, take) for algorithm, part in pairs]


def share_used(algorithm: Algorithm, state: Any, now: int) -> float:
    """How much of its fullest limit a key has used, from 0 to 1. At 0 it is the same as a new key."""
    if isinstance(algorithm, AllOf):
        return max(map(_share, algorithm.each(state, now, 1, 0, 0, False)))
    return _share(algorithm.decide(state, now, 1, 0, 0, False))


def _share(answer: Answer) -> float:
    return 1 - answer[2] / answer[4].burst
