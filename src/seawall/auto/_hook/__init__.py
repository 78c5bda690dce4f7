"""Patches each library as the service imports it. Under `seawall run`, `install` starts this before any other code.

This package imports only the standard library, as `seawall._startup` requires. The rest of Seawall is imported with
the first library that needs a patch, which leaves gevent the time to go first.
"""

import atexit
import importlib
import importlib.util
import json
import os
import sys
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any

from seawall._startup.import_hooks import when_imported
from seawall.auto._hook.libraries import (
    BUILT_ON_OTHERS,
    NOT_COVERED,
    OTHER_FRAMEWORKS,
    PATCHES,
    START_WORKERS,
    LibraryPatch,
)
from seawall.auto._hook.report import CoverageReport

OPTIONS_VARIABLE = "SEAWALL_RUN"

_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))

# The report of the watch that is on, if one is.
coverage: CoverageReport | None = None
# The options of `seawall run`, until the rest of Seawall is imported and can take them.
_command_options: dict[str, Any] | None = None
_has_started = False


def install() -> None:
    global _command_options
    options = _command_options = json.loads(os.environ[OPTIONS_VARIABLE])
    _check_own_seawall()
    if options["pid"] == os.getpid():
        check_libraries(options["metrics"], options["redis"])
    watch(options["timeout"], options["observe_only"])
    # A script may never load an application or make a call. The first Python process reports when it ends.
    if options["pid"] == os.getpid() or _take_marker(options["marker"]):
        atexit.register(_report_at_exit)


def _take_marker(path: str | None) -> bool:
    """Deleting the marker tells `seawall run` that the hook got into a command that is not itself Python."""
    if path is not None:
        with suppress(OSError):
            os.remove(path)
            return True
    return False


def check_libraries(metrics: str | None, redis: str | None) -> None:
    for option, value, module in (("metrics", metrics, "prometheus_client"), ("redis", redis, "redis")):
        if value is not None and importlib.util.find_spec(module) is None:
            raise ModuleNotFoundError(f"the {option} option needs a library here: pip install {module}", name=module)


def is_watching() -> bool:
    return coverage is not None


def watch(timeout: float, observe_only: bool) -> None:
    global coverage
    report = coverage = CoverageReport(timeout, observe_only)
    for name, label in NOT_COVERED.items():
        when_imported(name, partial(_note_not_covered, report, name, label))
    for name in OTHER_FRAMEWORKS:
        when_imported(name, partial(_note_framework, report, name))
    for name, label in BUILT_ON_OTHERS.items():
        when_imported(name, partial(_note_covered, report, label))
    for name, patch in PATCHES.items():
        when_imported(name, partial(_apply, report, patch))


def stop_watching() -> None:
    global coverage, _has_started
    coverage, _has_started = None, False


def print_report() -> None:
    if coverage is not None:
        coverage.print_once()


def _report_at_exit() -> None:
    if not any(name in sys.modules for name in START_WORKERS):
        print_report()


def has_unseen_writes() -> bool:
    """Whether the service has loaded a library whose writes are not noticed."""
    return coverage is not None and coverage.has_unseen_writes


def note_not_covered(label: str) -> None:
    if coverage is not None:
        coverage.not_covered(label)


def note_unseen_writes(label: str) -> None:
    if coverage is not None:
        coverage.not_covered(label)
        _assume_unseen_writes(coverage)


def _assume_unseen_writes(report: CoverageReport) -> None:
    if not report.has_unseen_writes:
        importlib.import_module("seawall.auto._work").assume_unseen_writes()
        report.has_unseen_writes = True


def _note_covered(report: CoverageReport, label: str, module: ModuleType) -> None:
    if report is coverage:
        report.covered(label)


def _note_framework(report: CoverageReport, name: str, module: ModuleType) -> None:
    if report is coverage:
        report.not_covered(name)


def _note_not_covered(report: CoverageReport, name: str, label: str, module: ModuleType) -> None:
    if report is coverage:
        report.not_covered(label)
        _start_once()
        if not importlib.import_module("seawall.auto._clients.writes").watch(name):
            _assume_unseen_writes(report)


def _apply(report: CoverageReport, patch: LibraryPatch, module: ModuleType) -> None:
    if report is not coverage:
        return
    _start_once()
    where, _, function = patch.function.partition(":")
    try:
        getattr(importlib.import_module(f"seawall.auto.{where}"), function)(module)
    except ImportError as error:
        # The service can run with one client unprotected. Without its framework, nothing would be protected.
        if patch.serves:
            raise RuntimeError(str(error)) from error
        report.not_covered(f"{patch.label or module.__name__} ({error})")
        # A patch of an SDK's sleeps is not what sees that SDK's writes.
        if where.startswith("_clients"):
            _assume_unseen_writes(report)
    else:
        if patch.label:
            report.covered(patch.label, serves=patch.serves)


def _start_once() -> None:
    global _has_started
    if _has_started:
        return
    _has_started = True
    if "seawall" not in sys.modules and importlib.util.find_spec("seawall") is None:
        _import_seawall_from_here()
    importlib.import_module("seawall.auto._setup").start(_command_options)


def _import_seawall_from_here() -> None:
    """The service's environment has no Seawall. The core needs only the standard library, so this copy will do."""
    spec = importlib.util.spec_from_file_location("seawall", os.path.join(_PACKAGE_FOLDER, "__init__.py"))
    assert spec is not None and spec.loader is not None
    sys.modules["seawall"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["seawall"])


def _check_own_seawall() -> None:
    spec = importlib.util.find_spec("seawall")
    if spec and spec.origin and not os.path.isdir(os.path.join(os.path.dirname(spec.origin), "auto")):
        raise RuntimeError(f"this environment has an older Seawall at {spec.origin}. Upgrade it, or remove it.")
