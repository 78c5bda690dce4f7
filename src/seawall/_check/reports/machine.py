"""The formats that programs read: JSON, SARIF 2.1.0 and GitHub's workflow commands."""

import json
from dataclasses import asdict, replace
from importlib.metadata import version
from urllib.parse import quote

from seawall._check.reports.notices import printable
from seawall._check.result import Finding, Result, summed_up
from seawall._check.rules import RULES

_IN_DATA = {ord(each): quote(each) for each in "%\r\n"}
_IN_PROPERTY = {ord(each): quote(each) for each in "%\r\n:,"}


def as_json(result: Result) -> str:
    document = asdict(replace(result, patches=[]))
    del document["patches"]
    return _json(document)


def _json(document: object) -> str:
    return json.dumps(document, indent=2).replace("##", r"#\u0023")  # A build server obeys `##[` anywhere in a log.


def as_sarif(result: Result) -> str:
    rules = [
        {
            "id": rule.name,
            "shortDescription": {"text": rule.check},
            "fullDescription": {"text": rule.why},
            "help": {"text": rule.fix},
        }
        for rule in RULES.values()
    ]
    notes = [*result.warnings, *(f"{each.path} was skipped: {each.reason}" for each in result.skipped)]
    invocation = {
        "executionSuccessful": True,
        "toolExecutionNotifications": [{"level": "warning", "message": {"text": note}} for note in notes],
    }
    run = {
        "tool": {"driver": {"name": "seawall", "version": version("seawall"), "rules": rules}},
        "invocations": [invocation],
        "results": [_sarif_result(finding) for finding in result.findings],
    }
    return _json({"version": "2.1.0", "runs": [run]})


def _sarif_result(finding: Finding) -> dict[str, object]:
    location = _sarif_location(finding.path, {"startLine": finding.line, "snippet": {"text": finding.code}})
    return {
        "ruleId": finding.rule,
        "ruleIndex": list(RULES).index(finding.rule),
        "level": "error" if finding.level == "defect" else "note",
        "message": {"text": _whole(finding).replace("[", r"\[").replace("]", r"\]")},  # Brackets would make a link.
        "locations": [{"physicalLocation": location}],
        "partialFingerprints": {"seawall/v1": finding.fingerprint},
    }


def _sarif_location(path: str, region: dict[str, object]) -> dict[str, object]:
    return {"artifactLocation": {"uri": quote(path, errors="surrogateescape")}, "region": region}


def as_github(result: Result) -> str:
    lines = []
    for finding in summed_up(result.findings):
        command = "error" if finding.level == "defect" else "notice"
        properties = f"file={_property(finding.path)},line={finding.line},title=seawall {finding.rule}"
        lines.append(f"::{command} {properties}::{_data(_whole(finding))}")
    lines += [f"::warning file={_property(each.path)}::{_data('Skipped: ' + each.reason)}" for each in result.skipped]
    return "\n".join(lines)


def _whole(finding: Finding) -> str:
    subject = f"{finding.dependency}: " if finding.level == "review" and finding.dependency else ""
    return f"{subject}{finding.message}\n{finding.why}\n{finding.fix}"


def _data(text: str) -> str:
    return printable(text.translate(_IN_DATA))


def _property(text: str) -> str:
    return printable(text.translate(_IN_PROPERTY))
