"""`Budget`, the token bucket that limits retries to a share of the calls.

Without it, three attempts for each call would triple the load on a dependency just when it is weakest.
"""

CAP = 10.0
# Lets a dependency that is rarely called be retried too.
_TOKENS_A_SECOND = 1.0


class Budget:
    """Tokens that calls earn and retries spend.

    Earnings are worked out from the running count of calls when a retry asks, so a good call does no work here.
    """

    def __init__(self, share: float) -> None:
        self._share = share
        self._tokens = CAP
        self._calls = 0
        self._at = 0.0

    def left(self, now: float, calls: int) -> float:
        earned = self._share * (calls - self._calls) + _TOKENS_A_SECOND * max(0.0, now - self._at)
        return min(CAP, self._tokens + earned)

    def spend(self, now: float, calls: int) -> bool:
        tokens = self.left(now, calls)
        if tokens < 1:
            return False
        self._tokens, self._calls, self._at = tokens - 1, calls, max(now, self._at)
        return True
