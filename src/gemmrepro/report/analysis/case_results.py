"""One case's two Parquet tables as pandas frames, from which every finding is computed."""

import json
from dataclasses import fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa

from gemmrepro.judge.passing import decide
from gemmrepro.pipeline.backends import Backend
from gemmrepro.pipeline.backends.base import OWN_SIZES
from gemmrepro.pipeline.backends.builtin import Model
from gemmrepro.pipeline.cases.case import Case
from gemmrepro.pipeline.cases.symptom import Observation
from gemmrepro.pipeline.results.runs import MODELLED, NO_TOOLKIT
from gemmrepro.pipeline.results.schema import COMPARISONS, RESULTS, Row, table
from gemmrepro.pipeline.runner.failures import NO_CRASH
from gemmrepro.pipeline.runner.jobs import Point, Series
from gemmrepro.report.analysis.checks import (
    METRICS,
    STATUSES,
    Check,
    Subjects,
    check_subjects,
    jobs_that_ran,
    rank_as_examples,
    status_ranks,
)
from gemmrepro.report.analysis.environments import Environment, environments, grouped, libraries_of
from gemmrepro.report.analysis.points import Points, points_named
from gemmrepro.report.analysis.result import ResultRow, judgement_of, kernel_names

MODELS = -1  # the `environment` of the case's models, which ran in none


class CaseResults:
    """`results` and `comparisons` have the tables' columns, but for those that hold lists.

    Both also have `environment`, which is an index into `environments`. `results` has the flags `wrong`,
    `undecided` and `crashed`, and its index is the position in the table.
    """

    def __init__(self, case: Case, results: pa.Table, comparisons: pa.Table) -> None:
        self.case, self.symptom = case, case.symptom
        self._table = results
        self._results: dict[int, ResultRow] = {}
        self._checks: dict[Subjects, pd.DataFrame] = {}
        self.results = _with_faults(_without_padding(_frame(results)))
        self.comparisons = _frame(comparisons)
        self.environments = self._environments()
        for frame in (self.results, self.comparisons):
            frame["environment"] = self._environment_of_each(frame)

    @classmethod
    def of_rows(cls, case: Case, results: list[Row], comparisons: list[Row]) -> Self:
        return cls(case, table(results, RESULTS), table(comparisons, COMPARISONS))

    @cached_property
    def implementations(self) -> list[str]:
        return list(dict.fromkeys(job.name for series in self.case.series for job in series.implementations))

    def series(self, variant: str) -> Series:
        return next(series for series in self.case.series if series.variant == variant)

    def points_seen(self, seen: Observation) -> list[str]:
        """The names of the points at which the ticket saw that."""
        variant = seen.at.variant
        return [point.name for point in self.series(variant).points if seen.at.matches(variant, point.axes)]

    def points_of(self, rows: pd.DataFrame) -> Points:
        """Those at which these results or checks lie. They must all be of one variant."""
        return points_named(self.series(rows["variant"].iloc[0]), rows["point"].tolist())

    def environment(self, index: Any) -> Environment:
        return Environment(MODELLED, NO_TOOLKIT) if index == MODELS else self.environments[index]

    def environments_of(self, rows: pd.DataFrame) -> list[Environment]:
        """Those in which any of these results or checks lie, in their usual order."""
        return [self.environments[index] for index in sorted(rows["environment"].unique())]

    def result(self, position: Any) -> ResultRow:
        position = int(position)
        if position not in self._results:
            self._results[position] = self._read_result(position)
        return self._results[position]

    def first_repeats_at(self, point: str) -> pd.DataFrame:
        """In the order of the case's implementations, and then of the environments."""
        rows = self.results
        rows = rows[(rows["point"] == point) & (rows["repeat"] == 0) & (rows["environment"] != MODELS)]
        return self.in_order(rows)

    def in_order(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Results sorted by variant and implementation as the case lists those, and then by environment."""
        variants = [series.variant for series in self.case.series]
        keys = [rows["variant"].map(variants.index), rows["implementation"].map(self.implementations.index)]
        return rows.iloc[np.lexsort([rows["environment"], *reversed(keys)])]

    def backend(self, variant: str, base: str, control: str = "", machine: str = "") -> Backend:
        """The options of an implementation. Among the case's models, `control` names the model."""
        if machine == MODELLED:
            return Model(plan=self.case.document.models[control][base])
        return self.case.backends[variant][base, control]

    def checks_of(self, subjects: Subjects) -> pd.DataFrame:
        """For any one or two implementations. `analysis.checks.check_subjects` gives the columns."""
        if subjects not in self._checks:
            self._checks[subjects] = check_subjects(subjects, self.symptom, self.results, self.comparisons, self.jobs)
        return self._checks[subjects]

    @cached_property
    def checks(self) -> pd.DataFrame:
        """Of the subjects that the ticket speaks of, and of the forced pair. These have further columns.

        `observation` is an index into the symptom's observations, or -1 at a point that is not the ticket's own.
        `reported_by` is the observation whose figures apply. `status` is an index into STATUSES, and `rank` says how
        good an example the check is.
        """
        observations = self.symptom.observations
        by_subjects = grouped(range(len(observations)), lambda index: frozenset(observations[index].subjects))
        parts = [self._against_ticket(observations[seen[0]].subjects, seen, False) for seen in by_subjects.values()]
        if self.symptom.forced:
            parts.append(self._against_ticket(self.symptom.forced, [0], True))
        checks = pd.concat(parts, ignore_index=True)
        checks["status"] = status_ranks(checks)
        checks["rank"] = rank_as_examples(checks, self.case, self.environments)
        return checks

    def check(self, label: Any) -> Check:
        """The row of `checks` that has this label."""
        row = self.checks.loc[label].to_dict()
        subjects = subjects_of(row["left"], row["right"])
        observations = self.symptom.observations
        reported = observations[row["reported_by"]].reported if row["reported_by"] >= 0 else {}
        return Check(
            environment=self.environments[row["environment"]],
            subjects=subjects,
            sides=(self.result(row["left_row"]), self.result(row["right_row"]))[: len(subjects)],
            figures={metric: row[metric] for metric in METRICS if pd.notna(row[metric])},
            shows=None if row["unclear"] else row["shows"],
            identical=row["identical"],
            faulty_repeats=row["faulty_repeats"],
            repeats=row["repeats"],
            status=STATUSES[row["status"]],
            forced=row["forced"],
            observation=observations[row["observation"]] if row["observation"] >= 0 else None,
            reported=dict[str, float](reported.items()),
        )

    def check_of_wrong(self, result: ResultRow) -> Check:
        """A wrong result by itself, where the ticket does not speak of it."""
        assert result.judgement
        jobs = self.within(result.environment, self.jobs)
        job = jobs[(jobs["implementation"] == result.implementation) & (jobs["point"] == result.point)].iloc[0]
        errors = result.judgement.errors
        return Check(
            environment=result.environment,
            subjects=(result.implementation,),
            sides=(result,),
            figures={"max_diff": errors.max_abs, "mean_diff": errors.mean_abs},
            shows=True,
            identical=False,
            faulty_repeats=job["wrong"],
            repeats=job["repeats"],
            status="reproduced-nearby",
            forced=False,
            observation=None,
            reported={},
        )

    def best(self, checks: pd.DataFrame) -> Check:
        """The best example among some rows of `checks`."""
        return self.check(checks["rank"].idxmin())

    def sweep_of(self, check: Check, among: pd.DataFrame | None = None) -> pd.DataFrame:
        """The checks of the same subjects in the same variant, at every point and in every environment."""
        checks = self.checks if among is None else among
        left, right = (*check.subjects, "")[:2]
        same_subjects = (checks["left"] == left) & (checks["right"] == right) & (checks["forced"] == check.forced)
        return checks[same_subjects & (checks["variant"] == check.variant)]

    def within(self, environment: Environment, rows: pd.DataFrame) -> pd.DataFrame:
        return rows[rows["environment"] == self.environments.index(environment)]

    @cached_property
    def jobs(self) -> pd.DataFrame:
        return jobs_that_ran(self.results)

    @cached_property
    def points(self) -> dict[str, tuple[Series, Point]]:
        return {point.name: (series, point) for series, point in self.case.jobs.points()}

    def _read_result(self, position: int) -> ResultRow:
        (row,) = self._table.slice(position, 1).to_pylist()
        row["mean_error"] = float(self.results["mean_error"].iloc[position])  # which leaves out any padding
        series, point = self.points[row["point"]]
        job = next((job for job in series.implementations if job.name == row["implementation"]), None)
        backend = self.backend(row["variant"], row["base"], row["control"], row["machine"])
        worked_out = {
            "position": position,
            "environment": self.environment(self.results["environment"].iloc[position]),
            "axes": point.axes,
            "call": series.problem_at(point, job),
            "code": backend.library(),
            "label": backend.label,
            "known_cause": backend.known_cause(row["narrow"] or []) if row["permitted"] is False else "",
            "judgement": judgement_of(row),
            "crashed": bool(self.results["crashed"].iloc[position]),
            "libraries": libraries_of([row]),
            "kernels": kernel_names(row),
        }
        known = row | worked_out
        return ResultRow(**{field.name: known[field.name] for field in fields(ResultRow)})

    def _against_ticket(self, subjects: Subjects, indices: list[int], forced: bool) -> pd.DataFrame:
        """The checks of `subjects`, each matched with the first of those observations that covers it."""
        checks = self.checks_of(subjects)
        checks = checks[checks["environment"] != MODELS].sort_values("environment", kind="stable")
        observation_at_point: dict[str, int] = {}
        observation_in_variant: dict[str, int] = {}
        for index in reversed(indices):
            seen = self.symptom.observations[index]
            observation_at_point |= dict.fromkeys(self.points_seen(seen), index)
            if not forced:
                observation_in_variant[seen.at.variant] = index
        observation = checks["point"].map(observation_at_point).astype(float)
        reported_by = observation.fillna(checks["variant"].map(observation_in_variant).astype(float))
        return checks.assign(
            forced=forced,
            subjects_order=indices[0],
            observation=observation.fillna(-1).astype(int),
            reported_by=reported_by.fillna(-1).astype(int),
        )

    def _environments(self) -> list[Environment]:
        # Libraries and containers are recorded once for each worker, so one row of each kind says all.
        kinds = ["machine", "toolkit", "implementation", "variant", "status"]
        samples = self.results.drop_duplicates(kinds, keep="last").index
        found = environments(self._table.take(samples.to_numpy()).to_pylist())
        # A job that did not run still has a row. Only a run of `bisect`, which is of the ticket's own call, has fewer.
        all_jobs = sum(len(series.points) * len(series.implementations) for series in self.case.series)
        jobs = self.results[self.results["repeat"] == 0].groupby(["machine", "toolkit"]).size().to_dict()
        return [replace(each, bisected=jobs.get((each.machine, each.toolkit), 0) < all_jobs) for each in found]

    def _environment_of_each(self, rows: pd.DataFrame) -> pd.Series:
        indices = {f"{each.machine}/{each.toolkit}": index for index, each in enumerate(self.environments)}
        names = rows["machine"] + "/" + rows["toolkit"]
        return names.map(indices).astype(float).fillna(MODELS).astype(int)


def subjects_of(left: Any, right: Any) -> Subjects:
    """From the columns of a frame of checks."""
    return (left, right) if right else (left,)


def _frame(stored: pa.Table) -> pd.DataFrame:
    """Columns of lists are slow to convert, and are needed only for single results."""
    frame: pd.DataFrame = stored.select([f.name for f in stored.schema if not pa.types.is_list(f.type)]).to_pandas()
    return frame


def _with_faults(results: pd.DataFrame) -> pd.DataFrame:
    decisions = pd.Series(decide(None, None), results.index)
    for verdict in results["verdict"].dropna().unique():
        for permitted in (True, False, None):
            is_so = results["permitted"].isna() if permitted is None else results["permitted"].eq(permitted)
            decisions[is_so & (results["verdict"] == verdict)] = decide(verdict, permitted)
    return results.assign(
        wrong=decisions == "fail",
        undecided=decisions == "undecided",
        crashed=(results["status"] == "failed") & ~results["failure"].isin(NO_CRASH),
    )


def _without_padding(results: pd.DataFrame) -> pd.DataFrame:
    """Added zeros have no error, and would make a padded output's mean error look better than the plain one's."""
    padded = results[results["padding"].notna()]
    if padded.empty:
        return results
    settings = [json.loads(text) for text in padded["settings"]]
    for axis in sorted(OWN_SIZES):
        padded_size = pd.Series([each.get(axis, 0) for each in settings], padded.index)
        results.loc[padded.index, "mean_error"] *= (padded_size / padded[axis]).clip(lower=1)
    return results
