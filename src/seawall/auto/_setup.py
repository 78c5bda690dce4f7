"""Takes the settings, and applies the patches that all libraries share. `_hook` loads it with the first library."""

from collections.abc import Mapping
from typing import Any

from seawall._calls.call_events import Observed
from seawall._server.events import RequestObserved
from seawall._startup.import_hooks import when_imported
from seawall._util import events
from seawall.auto import _patching, _settings, _work
from seawall.auto._calls import endpoints, executors, exemptions, sockets
from seawall.auto._clients import writes
from seawall.auto._notices import notify


def start(command_options: Mapping[str, Any] | None) -> None:
    """Call this before the first library is patched. It starts no thread, since the process may yet fork."""
    if command_options is not None:
        _settings.current = _settings.from_command(command_options)
    exemptions.patch()
    executors.patch()
    sockets.patch()
    _patching.on_undo(endpoints.forget)
    if _settings.current.observe_only:
        _patching.replace(_work, "request_type", _work.ObservedRequest)
        _patching.on_undo(events.subscribe(_print_observation))
    else:
        when_imported("http.client", writes.patch_http_client)


def _print_observation(event: events.Event) -> None:
    """Prints what would have been done. The log has it at INFO, which a service that was not edited does not show."""
    if isinstance(event, Observed | RequestObserved):
        notify(event._log_group, str(event))
