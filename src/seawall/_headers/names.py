"""The headers that Seawall's clients and servers say to each other."""

TIMEOUT = "X-Request-Timeout-Ms"
SHOULD_RETRY = "X-Should-Retry"
DEGRADED = "X-Degraded"
IDEMPOTENCY_KEY = "Idempotency-Key"

# These methods change nothing, so a client may repeat them and a server may stop them half-way.
SAFE_METHODS = frozenset({"GET", "HEAD", "OPTIONS", "TRACE", "QUERY"})
