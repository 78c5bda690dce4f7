"""What names and remarks say that code is for. They are only hints, so they turn a defect into a review, no more."""

import ast
import re
from pathlib import Path

from seawall._check.model.scopes import Scope, scope_of

_BEST_EFFORT = (
    r"telemetry|analytics|metric|heartbeat|(?<![a-z])(ping|track(ing)?|usage|stats|progress|(pre)?warm\w*|logs?|tests?)"
    r"(?![a-z])"
)
_COMES_BACK = (
    r"(?i)sweep|reconcil|watchdog|re-?(enqueue|queue)|will (be )?retr|next (beat|run|tick|cycle)|beat task|periodic"
)
_TOOL_FOLDERS = r"scripts?|bin|cli|commands|docs?|examples?|dev|devtools|dev[-_]tools|ci|cdk|benchmarks?|hack|packaging"
_TOOL_FILES = r"cli|manage|fabfile|build(_\w+)?|\w+_build|install\w*|__main__"
_COMMAND_LINES = ("argparse", "optparse", "click", "typer", "fire", "docopt", "invoke", "setuptools")


def is_best_effort(*names: str) -> bool:
    """Whether these name a message whose loss harms nobody."""
    return re.search(_BEST_EFFORT, " ".join(names).lower()) is not None


def is_periodic(name: str) -> bool:
    """Whether this names work that looks for what is due, and so finds it again next time."""
    return re.match(r"_*(check_for|poll|scan_for|sweep|monitor|watch|reconcile)(_|$)", name.lower()) is not None


def is_tried_later(node: ast.AST) -> bool:
    """Whether a comment or log line in or just above this code says that something comes back to it."""
    first, last = getattr(node, "lineno", 1), getattr(node, "end_lineno", 1)
    lines = scope_of(node).source.lines[max(0, first - 5) : min(last, first + 60)]
    return any(re.search(_COMES_BACK, remark) for line in lines for remark in re.findall(r"""[#"'].*""", line[:300]))


def is_run_by_hand(module: Scope, root: Path) -> bool:
    """A script, command or build step: somebody watches it, and no request waits behind it."""
    path = module.source.path
    folders = path.parent.relative_to(root).parts if path.is_relative_to(root) else (path.parent.name,)
    if re.fullmatch(_TOOL_FILES, path.stem) or any(re.fullmatch(_TOOL_FOLDERS, folder) for folder in folders):
        return True
    imports = (each.name for bound in module.bindings.values() for each in bound if each.kind == "import")
    return module.source.text.startswith("#!") or any(name.partition(".")[0] in _COMMAND_LINES for name in imports)
