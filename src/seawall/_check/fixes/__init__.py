"""The changes that mend a defect.

`timeouts`, `jitter` and `logs` work out the changes that are safe to make unasked, and `files` makes them. For every
other defect, `sketches` works out a change that is only shown. `writing` and `drawing` have their edits.
"""

from collections.abc import Sequence

from seawall._check.edits import Edit
from seawall._check.fixes.jitter import add_jitter
from seawall._check.fixes.logs import add_log
from seawall._check.fixes.timeouts import add_timeout
from seawall._check.fixes.writing import Project, Unsafe
from seawall._check.model.scopes import scope_of
from seawall._check.rules.contract import Line, RuleVerdict

_FIXES = {"timeout": add_timeout, "jitter": add_jitter, "silent-fallback": add_log}


def safe_edits(rule: str, verdicts: Sequence[RuleVerdict], project: Project) -> list[Edit]:
    """The edits that mend all these defects of one place, or none if that needs a person."""
    at = verdicts[0].at
    if rule not in _FIXES or isinstance(at, Line):
        return []
    try:
        edits = [edit for verdict in verdicts for edit in _FIXES[rule](at, verdict, project)]
    except Unsafe:
        return []
    return edits if scope_of(at).source.restated.isdisjoint(edit.line for edit in edits) else []
