"""Run a bundle's case on this machine, and say what is the same and what differs."""

from dataclasses import dataclass, replace
from pathlib import Path

from gemmrepro.errors import InputError
from gemmrepro.evidence.bundle.contents import BundleContents
from gemmrepro.pipeline.cases.case import Case
from gemmrepro.pipeline.results.produce import run_jobs
from gemmrepro.pipeline.results.runs import StoredRun, write_run
from gemmrepro.pipeline.results.schema import Row
from gemmrepro.pipeline.runner.jobs import Implementation, JobList, Series
from gemmrepro.pipeline.runner.machine import probe
from gemmrepro.pipeline.runner.store import Store
from gemmrepro.pipeline.toolkits.project import Project
from gemmrepro.report.analysis.diff import diff
from gemmrepro.report.analysis.environments import environments, grouped, libraries_of
from gemmrepro.report.analysis.points import points_named
from gemmrepro.report.analysis.tables import tables_of
from gemmrepro.report.wording import say


@dataclass(frozen=True)
class Rerun:
    results: list[Row]
    lines: list[str]


def runnable(contents: BundleContents) -> JobList:
    """The case's jobs, without those whose tensors or arguments were withheld."""

    def is_whole(series: Series, job: Implementation) -> bool:
        backend = contents.case.backends[series.variant][job.base, job.control]
        return not contents.lacks(series, job) and set(backend.placeholders()) <= backend.env.keys()

    jobs = contents.case.jobs
    series = [
        replace(each, implementations=[job for job in each.implementations if is_whole(each, job)])
        for each in jobs.series
    ]
    if not any(each.implementations for each in series):
        lacking, option = ("tensors", "--with-tensors") if contents.withheld else ("arguments", "publish")
        raise InputError(f"the reporter's own {lacking} are left out, so nothing can run; ask for `{option}`")
    return replace(jobs, series=[each for each in series if each.implementations])


def rerun(project: Project, contents: BundleContents, toolkit: str, folder: Path) -> Rerun:
    """Outputs are screened here. None of the bundle's verdicts is taken over."""
    case = contents.case
    stored = StoredRun(run_jobs(project, runnable(contents), toolkit, probe(), Store(folder / "outputs")))
    write_run(folder, stored.run)
    if error := stored.run.import_error():
        raise error
    results, comparisons = (table.to_pylist() for table in tables_of(case, [stored], {}))
    lines = [
        f"Here ({say('phrases.environment_name', environments(results)[0])}), the symptom is {_symptom(comparisons)}."
    ]
    if any(backend.placeholders() for each in case.backends.values() for backend in each.values()):
        lines.append("  The reporter's runs had settings that the bundle leaves out, and these may matter.")
    for reason, absent in grouped((row for row in results if row["status"] != "ok"), lambda row: row["reason"]).items():
        lines.append(
            f"  {absent[0]['status']}: {', '.join(dict.fromkeys(r['implementation'] for r in absent))}: {reason}"
        )
    for there in environments(contents.rows[0]):
        old, pairs = (
            [r for r in side if (r["machine"], r["toolkit"]) == (there.machine, there.toolkit)]
            for side in contents.rows
        )
        lines += ["", f"In the bundle ({say('phrases.environment_name', there)}), the symptom is {_symptom(pairs)}."]
        lines += _against(case, old, results)
    return Rerun(results, lines)


def _symptom(comparisons: list[Row]) -> str:
    return str(comparisons[0]["symptom"]) if comparisons else "not-run"


def _against(case: Case, old: list[Row], new: list[Row]) -> list[str]:
    """`diff` pairs the rows; a time says little from one machine to another, and is left out."""
    changed = diff(old, new)
    changed = replace(changed, changes=[change for change in changed.changes if change.old])
    if not changed.compared:
        return ["  No job ran both there and here."]
    here = {(row["point"], row["implementation"]): row for row in new}
    kinds = [
        (
            f"the verdict {before} becomes {after}" if kind == "verdict" else f"other {kind}",
            here[c.point, c.implementation],
        )
        for c in changed.changes
        for kind, (before, after) in c.changes.items()
        if kind != "time_ms" and not c.lost
    ]
    unequal = sum(not c.lost and c.changes.keys() - {"kernels", "time_ms"} != set() for c in changed.changes)
    lines = [f"  The same bits in {changed.compared - unequal:,} of the {changed.compared:,} jobs that ran in both."]
    for (kind, name, variant), group in grouped(
        kinds, lambda x: (x[0], x[1]["implementation"], x[1]["variant"])
    ).items():
        series = next(each for each in case.series if each.variant == variant)
        points = say("phrases.points", points_named(series, [row["point"] for _, row in group]))
        lines.append(f"  {name}: {kind} at {points} ({variant})" if variant else f"  {name}: {kind} at {points}")
    before, after = ({(name, version) for name, version, _ in libraries_of(side)} for side in (old, new))
    was, now = (", ".join(map(" ".join, sorted(only))) or "nothing" for only in (before - after, after - before))
    return [*lines, "  The same libraries." if before == after else f"  Loaded only there: {was}. Only here: {now}."]
