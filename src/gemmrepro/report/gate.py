"""The outcome of `gemmrepro run`, for a terminal, a program, a CI system and a pull request."""

import json
import re
from collections import Counter
from dataclasses import asdict, dataclass, field
from xml.etree import ElementTree

from gemmrepro.pipeline.cases.case import Case
from gemmrepro.pipeline.runner.records import Message
from gemmrepro.report.analysis.gate import Status, past_outputs
from gemmrepro.report.findings import Findings
from gemmrepro.report.markdown import markdown
from gemmrepro.report.wording import listing, paragraphs, say

# Each file starts with its mark, by which a later run knows that it may replace it.
JUNIT_MARK = '<testsuites name="gemmrepro"'
MARKDOWN_MARK = "<!-- gemmrepro run -->"

# The gravest first, each with its word and its element in JUnit. What `skipped` marks leaves a build green.
_STATUSES: dict[Status, tuple[str, str]] = {
    "failed": ("failed", "failure"),
    "unexpected-pass": ("passed unexpectedly", "failure"),
    "broken": ("stopped by a fault in gemmrepro", "error"),
    "invalid": ("invalid", "error"),
    "not-run": ("not run", "error"),
    "undecided": ("undecided", "error"),
    "expected-defect": ("failed as expected", "skipped"),
    "passed": ("passed", ""),
}
_MOST_DETAILS = 10  # of one case
_MOST_CHARACTERS = 60_000  # of the table; a comment on GitHub may have 65,536
_MOST_MESSAGES, _LOG_LINES = 3, 12


@dataclass(frozen=True)
class Entry:
    """One case. Its words may be published."""

    case: str
    file: str
    status: Status
    answer: str
    details: list[str] = field(default_factory=list)
    title: str = ""
    report: str | None = None  # the path of its page
    seconds: float = 0.0


def remarks(status: Status, case: Case) -> list[str]:
    """Why the case has this status, where its answer alone would suggest another."""
    said = {
        "expected-defect": ["The case has `expect: defect`, so this failure is expected."],
        "unexpected-pass": ["The case has `expect: defect`, but nothing failed. If it is mended, delete that line."],
        "not-run": ["The case is no pass while some of it has not run."],
    }.get(status, [])
    if (past := past_outputs(case)) and status in ("passed", "unexpected-pass"):
        names = listing(f"`{name}`" for name in sorted(past))
        said.append(f"Your kernel passes. The attached output {names} is of an earlier run, and does not count.")
    return said


def details_of(status: Status, found: Findings) -> list[str]:
    """What a reader needs beside the case's answer, in the report's own words where it has some."""
    past, details = past_outputs(found.case), remarks(status, found.case)
    for fault in found.faults:
        if fault.implementation not in past:
            details.append(f"{say('faults.summary', fault, found)} {say('faults.cause', fault)}".strip())
    return [*details[:_MOST_DETAILS], *paragraphs("faults.gaps", found)[:_MOST_DETAILS]]


def tally(entries: list[Entry]) -> str:
    counts = Counter(entry.status for entry in entries)
    return ", ".join(f"{counts[status]:,} {word}" for status, (word, _) in _STATUSES.items() if counts[status])


def for_terminal(entry: Entry) -> str:
    lines = [f"{_STATUSES[entry.status][0].upper()}: {entry.file}: {entry.answer}"]
    return _printable("\n  ".join(lines + entry.details))


def messages_for_terminal(messages: list[Message]) -> str:
    """In the programs' own words, which are for the user alone. A compiler's error comes first, and Python's last."""
    lines = []
    for message in messages[:_MOST_MESSAGES]:
        log = message.log.strip().splitlines()
        if len(log) > 2 * _LOG_LINES:
            log = [*log[:_LOG_LINES], "...", *log[-_LOG_LINES:]]
        lines += [f"  `{message.implementation}` at {message.point}: {message.reason}", *(f"    {x}" for x in log)]
    return _printable("\n".join(lines))


def as_json(entries: list[Entry], exit_status: int) -> str:
    return json.dumps({"version": 1, "exit_status": exit_status, "cases": list(map(asdict, entries))})


def as_junit(entries: list[Entry]) -> str:
    elements = Counter(_STATUSES[entry.status][1] for entry in entries)
    counts = {"tests": len(entries), "failures": elements["failure"], "errors": elements["error"]}
    attributes = {"name": "gemmrepro"} | {name: str(count) for name, count in counts.items()}
    root = ElementTree.Element("testsuites", attributes)
    suite = ElementTree.SubElement(root, "testsuite", attributes, skipped=str(elements["skipped"]))
    for entry in entries:
        names = {"classname": "gemmrepro", "name": entry.case, "file": _printable(entry.file)}
        test = ElementTree.SubElement(suite, "testcase", names, time=f"{entry.seconds:.3f}")
        word, element = _STATUSES[entry.status]
        text = _printable("\n".join([entry.answer, *entry.details]))
        if element:
            message = _printable(f"{word}: {entry.answer}")
            ElementTree.SubElement(test, element, type=entry.status, message=message).text = text
        else:
            ElementTree.SubElement(test, "system-out").text = text
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'


def as_markdown(entries: list[Entry]) -> str:
    text = f"{MARKDOWN_MARK}\n### gemmrepro: {tally(entries)}\n\n| Case | Result | Answer |\n|---|---|---|\n"
    for shown, entry in enumerate(sorted(entries, key=lambda entry: list(_STATUSES).index(entry.status))):
        word, element = _STATUSES[entry.status]
        answer = "<br>".join(map(markdown, [entry.answer, *entry.details]))
        row = f"| `{entry.case}` | {f'**{word}**' if element in ('failure', 'error') else word} | {answer} |\n"
        if len(text) + len(row) > _MOST_CHARACTERS:
            return f"{text}\nThere is no room for the other {len(entries) - shown:,} cases.\n"
        text += row
    return text


def _printable(text: str) -> str:
    """XML cannot hold control characters or lone surrogates, and a terminal would obey the former."""
    return re.sub("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]", "\N{REPLACEMENT CHARACTER}", text)
