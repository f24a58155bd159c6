"""The differences and errors across a sweep: a panel for each pair or implementation, a series for each environment."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from markupsafe import Markup

from gemmrepro.pipeline.runner.jobs import Series
from gemmrepro.report.analysis.case_results import MODELS, CaseResults, subjects_of
from gemmrepro.report.analysis.checks import Subjects
from gemmrepro.report.analysis.environments import Environment, grouped
from gemmrepro.report.plots.marks import MARKS, Mark
from gemmrepro.report.plots.scales import Scale, log_scale, sweep_scale
from gemmrepro.report.plots.sweep_plot import SweepAxes

_MOST_PANELS = 4  # of differences, and again of errors
_MOST_SOLID_MARKS = 20

# By subjects, a frame with the columns environment, position, value and wrong. It has the worst value at each position.
Curves = dict[Subjects, pd.DataFrame]


@dataclass(frozen=True)
class Panel:
    subjects: Subjects
    metric: str
    is_modelled: bool
    axes: SweepAxes
    points: pd.DataFrame
    only: int | None = None  # the one series that it shows, if it does not show all

    @property
    def has_wrong(self) -> bool:
        return bool(self.points["wrong"].any())

    def draw(self, x_label: str, y_label: str, description: str) -> Markup:
        return self.axes.draw(self.points, x_label, y_label, description)


@dataclass(frozen=True)
class SweepFigure:
    variant: str
    axis: str
    has_other_axes: bool
    series: list[tuple[Mark, list[Environment]]]
    left_out: int  # environments, for which there are no more marks
    panels: list[Panel]


def sweep_figures(data: CaseResults) -> list[SweepFigure]:
    return [figure for series in data.case.series if (figure := _figure(data, series))]


def _figure(data: CaseResults, sweep: Series) -> SweepFigure | None:
    """Along the axis that has the most values."""
    values = {axis: list(dict.fromkeys(point.axes[axis] for point in sweep.points)) for axis in sweep.points[0].axes}
    axis = max(values, key=lambda name: len(values[name]))
    if len(values[axis]) < 2:
        return None
    x = sweep_scale(values[axis])
    positions = {point.name: x.position(point.axes[axis]) for point in sweep.points}
    pair_metric = next(reversed(data.symptom.reported), "max_diff")
    differences, errors = _differences(data, sweep, pair_metric, positions), _errors(data, sweep, positions)
    if not errors:
        return None
    alike = _alike([*differences.values(), *errors.values()])
    drawn = {group[0]: number for number, group in enumerate(alike[: len(MARKS)])}
    return SweepFigure(
        variant=sweep.variant,
        axis=axis,
        has_other_axes=len(values[axis]) < len(sweep.points),
        series=[(mark, list(map(data.environment, group))) for mark, group in zip(MARKS, alike, strict=False)],
        left_out=sum(map(len, alike[len(MARKS) :])),
        panels=[
            *_panels(data, sweep, differences, pair_metric, x, positions, drawn),
            *_panels(data, sweep, errors, "mean_diff", x, positions, drawn),
        ],
    )


def _differences(data: CaseResults, sweep: Series, metric: str, positions: dict[str, float]) -> Curves:
    checks = _of_sweep(data, data.checks, sweep)
    checks = checks[(checks["right"] != "") & checks[metric].notna()]
    pairs = checks.assign(value=checks[metric], wrong=checks["at_fault"]).groupby(["left", "right"], sort=False)
    return {subjects_of(*names): _worst(rows, positions) for names, rows in list(pairs)[:_MOST_PANELS]}


def _errors(data: CaseResults, sweep: Series, positions: dict[str, float]) -> Curves:
    """Of the symptom's own implementations and their controls first."""
    columns = ["environment", "variant", "point", "implementation", "mean_error", "wrong"]
    results = _of_sweep(data, data.results.loc[data.results["status"] == "ok", columns], sweep)
    results = results.assign(value=results["mean_error"])
    jobs = sorted(sweep.implementations, key=lambda job: job.base not in data.symptom.subjects)
    names = [job.name for job in jobs if (results["implementation"] == job.name).any()]
    return {(name,): _worst(results[results["implementation"] == name], positions) for name in names[:_MOST_PANELS]}


def _of_sweep(data: CaseResults, rows: pd.DataFrame, sweep: Series) -> pd.DataFrame:
    left_out = [MODELS, *(index for index, each in enumerate(data.environments) if each.bisected)]
    return rows[(rows["variant"] == sweep.variant) & ~rows["environment"].isin(left_out)]


def _worst(rows: pd.DataFrame, positions: dict[str, float]) -> pd.DataFrame:
    placed = rows[["environment", "value", "wrong"]].assign(position=rows["point"].map(positions))
    finite: pd.DataFrame = placed[np.isfinite(placed["value"])]
    return finite.groupby(["environment", "position"], as_index=False).max()


def _alike(curves: list[pd.DataFrame]) -> list[list[int]]:
    """Environments that gave the same figures throughout are one series."""

    def figures(environment: int) -> tuple[bytes, ...]:
        own = (each[each["environment"] == environment] for each in curves)
        return tuple(each[["position", "value", "wrong"]].to_numpy(float).tobytes() for each in own)

    environments = sorted({index for each in curves for index in each["environment"].unique()})
    return list(grouped(environments, figures).values())


def _panels(
    data: CaseResults,
    sweep: Series,
    curves: Curves,
    metric: str,
    x: Scale,
    positions: dict[str, float],
    drawn: dict[int, int],
) -> list[Panel]:
    """They share their scales. `drawn` gives the series of the one environment that stands for each group."""
    stars = {subjects: _stars(data, sweep, subjects, metric, positions) for subjects in curves}
    values = [value for each in curves.values() for value in each["value"].unique()]
    y = log_scale([*values, *(value for each in stars.values() for _, value in each)])
    own = [positions[point] for point in data.points_seen(data.symptom) if point in positions]
    band = (min(own), max(own)) if 0 < len(own) < len(positions) else None
    models = {job.name for job in sweep.implementations if job.backend == "model"}

    panels = []
    for subjects, curve in curves.items():
        points = curve[curve["environment"].isin(drawn)]
        threshold = dict[str, float](data.symptom.above.items()).get(metric) if len(subjects) > 1 else None
        if threshold and not y.limits[0] < y.position(threshold) < y.limits[1]:
            threshold = None
        has_positive, has_zero = bool((points["value"] > 0).any()), bool((points["value"] == 0).any())
        if has_positive or has_zero:
            axes = SweepAxes(x, y, len(drawn), has_positive, has_zero, band, stars[subjects], threshold)
            points = points.assign(series=points["environment"].map(drawn))
            panels += _apart_if_crowded(Panel(subjects, metric, not models.isdisjoint(subjects), axes, points))
    return panels


def _apart_if_crowded(panel: Panel) -> list[Panel]:
    """The marks of wrong outputs are solid, so many of them would hide each other. Each series then gets a panel."""
    wrong = panel.points[panel.points["wrong"]]
    if wrong["series"].nunique() < 2 or panel.axes.x.categories or len(wrong) <= _MOST_SOLID_MARKS:
        return [panel]
    series = sorted(panel.points["series"].unique())
    return [replace(panel, points=panel.points[panel.points["series"] == each], only=int(each)) for each in series]


def _stars(
    data: CaseResults, sweep: Series, subjects: Subjects, metric: str, positions: dict[str, float]
) -> list[tuple[float, float]]:
    """The ticket's own figures, each at the first of its points."""
    symptom = data.symptom
    observations = (
        [symptom] if subjects == symptom.forced else [x for x in symptom.observations if x.subjects == subjects]
    )
    stars = []
    for seen in observations:
        value = dict[str, float](seen.reported.items()).get(metric)
        if value and seen.at.variant == sweep.variant:
            stars.append((positions[data.points_seen(seen)[0]], value))
    return stars
