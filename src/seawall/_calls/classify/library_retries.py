"""Tells whether a library had already retried the request that an error is about, so that we do not multiply its tries.

Few errors say so. But an error's traceback still holds the frame of the library's retry loop, with its count of tries.
Those names are private, so tests check them against the real libraries. If one changes, the error is retried as usual.
"""

import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from seawall._calls.classify.verdicts import RETRY_INFO

Probe = Callable[[Mapping[str, Any], Any], object]


def _stripe_response(names: Mapping[str, Any], error: Any) -> object:
    """Its loop has returned by the time that a status is raised. It retries by these rules, if it may retry at all."""
    advice = {name.lower(): value for name, value in error.headers.items()}.get("stripe-should-retry")
    is_retried = advice == "true" or (advice != "false" and (error.http_status == 409 or error.http_status >= 500))
    return is_retried and names["requestor"]._options.to_dict()["max_network_retries"]


def _elasticsearch_response(names: Mapping[str, Any], error: Any) -> object:
    client = names["self"]
    most = client._max_retries if isinstance(client._max_retries, int) else client.transport.max_retries
    statuses = client._retry_on_status
    return most and error.meta.status in (
        statuses if hasattr(statuses, "__len__") else client.transport.retry_on_status
    )


def _llm_request(names: Mapping[str, Any], error: Any) -> object:
    """When one of our clients is underneath, it refuses the SDK's retries, so they do not count."""
    return not hasattr(error.__cause__, RETRY_INFO) and int(error.request.headers["x-stainless-retry-count"])


# By package, and then by the name of the function. Each probe gets the function's variables and the error.
_PROBES: dict[str, dict[str, Probe]] = {
    "anthropic": {"request": _llm_request},
    "azure": {
        "send": lambda names, error: len(names["retry_settings"]["history"]) > 1,
        "*": lambda names, error: names["pipeline_response"].context["history"],
    },
    "botocore": {"_send_request": lambda names, error: names["attempts"] > 1},
    "elastic_transport": {"perform_request": lambda names, error: names["attempt"]},
    "elasticsearch": {"_perform_request": _elasticsearch_response},
    "kombu": dict.fromkeys(("retry_over_time", "_ensured"), lambda names, error: names["retries"]),
    "openai": {"request": _llm_request},
    "pymongo": {"run": lambda names, error: names["self"]._retrying},
    "redis": {"call_with_retry": lambda names, error: names["failures"] > 1},
    "stripe": {
        **dict.fromkeys(("request", "request_async"), _stripe_response),
        **dict.fromkeys(
            ("_request_with_retries_internal", "_request_with_retries_internal_async"),
            lambda names, error: names["num_retries"],
        ),
    },
    "urllib3": {"increment": lambda names, error: any(not each.redirect_location for each in names["self"].history)},
}


def was_retried_by_library(error: BaseException) -> bool:
    for frame, _ in traceback.walk_tb(error.__traceback__):
        probes = _PROBES.get(str(frame.f_globals.get("__name__")).partition(".")[0])
        if probes and (probe := probes.get(frame.f_code.co_name) or probes.get("*")):
            with suppress(Exception):  # another function of that name, or a release that has renamed something
                if probe(frame.f_locals, error):
                    return True
    return False
