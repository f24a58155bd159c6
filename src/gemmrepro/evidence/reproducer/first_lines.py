"""The comment that a reproducer opens with. Users' words reach a reproducer only here, and only within one line."""

import textwrap

from gemmrepro.evidence.reproducer.trial import Limit, Trial
from gemmrepro.pipeline.backends import Backend
from gemmrepro.pipeline.cases.case import Case
from gemmrepro.report.analysis.environments import NOT_PACKAGES
from gemmrepro.report.analysis.result import ResultRow
from gemmrepro.report.reproduction import Reproducer
from gemmrepro.report.wording import say

_WIDTH = 112
_TELLING_LIBRARIES = ("torch", "cublas", "cublasLt", "cusparse")  # the first that a call loaded is named


def first_lines(case: Case, trial: Trial, limit: Limit | None, backends: list[Backend], file: Reproducer) -> list[str]:
    ticket = [case.document.title, case.document.ticket.url]
    notes = [f"{job.name}: {backend.note()}" for job, backend in zip(trial.jobs, backends, strict=True) if job.note]
    return [
        *_wrapped(ticket),
        "",
        *_wrapped([say("reproducer.statuses", file.shown), *_expectations(trial, limit)]),
        "",
        *_wrapped([say("reproducer.needs", file), *_packages(trial)]),
        *(f"    {command}" for command in [*file.setup, *file.commands]),
        "",
        *_wrapped(notes),
    ]


def _expectations(trial: Trial, limit: Limit | None) -> list[str]:
    """From the case's runs of the same call, but for any that the reproducer's own limit would judge otherwise."""
    failing = [each for each in trial.failing if not limit or limit.catches(each)]
    passing = [each for each in trial.passing if not limit or not limit.catches(each)]
    lines = [f"It fails on {place}." for place in _places(failing)] or ["That was not seen in the case's runs."]
    return lines + [f"It passes on {place}." for place in _places(passing)]


def _places(results: list[ResultRow]) -> list[str]:
    """One for each GPU."""
    found: dict[str, dict[str, None]] = {}
    for result in results:
        environment = result.environment
        software = say("phrases.toolkit_in_full", environment)
        versions = {name: version for name, version, _ in result.libraries}
        name = next((name for name in _TELLING_LIBRARIES if name in versions), "")
        if name and not environment.varied:
            software += f" ({say('phrases.library', (name, versions[name]))})"
        found.setdefault(result.gpu or "a CPU", {})[software] = None
    return [f"{gpu} under {', '.join(software)}" for gpu, software in found.items()]


def _packages(trial: Trial) -> list[str]:
    """As pip takes them. PyPI's releases have no suffix such as +cu126."""
    loaded = trial.libraries
    pins = sorted({f"{name}=={version.partition('+')[0]}" for name, version, _ in loaded if name not in NOT_PACKAGES})
    return [f"Where it {'failed' if trial.failing else 'ran'}, the packages were: {' '.join(pins)}"] if pins else []


def _wrapped(texts: list[str]) -> list[str]:
    # A backslash would join the next line to a C++ comment, and so would the trigraph for it.
    plain = ("".join(c if c.isprintable() and c != "\\" else " " for c in text).replace("??", "?") for text in texts)
    wrapper = textwrap.TextWrapper(_WIDTH, break_long_words=False, break_on_hyphens=False)
    return [line for text in plain for line in wrapper.wrap(text)]
