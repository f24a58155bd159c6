"""The table that the page opens with: each ticket in each environment, and what changed from the one before."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from gemmrepro.report.analysis.environments import Environment, grouped, merged
from gemmrepro.report.findings import Findings
from gemmrepro.report.findings.faults import Fault
from gemmrepro.report.findings.outcomes import Outcome
from gemmrepro.report.findings.steps import VersionStep


@dataclass(frozen=True)
class Cell:
    environment: Environment
    outcome: Outcome | None  # None if the case has no run there
    step: VersionStep | None
    has_new_outcome: bool  # another verdict, or other shapes, than at the start of that step
    faults_gone: list[Fault]  # of other calls than the ticket's, since then


@dataclass(frozen=True)
class Column:
    environment: Environment
    usual_step: VersionStep | None  # one that starts where most of the column's steps do
    outputs: int  # of all its steps
    changed: int


@dataclass(frozen=True)
class OpeningTable:
    environments: list[Environment]
    columns: list[Column]
    rows: list[tuple[Findings, list[Cell]]]

    @property
    def groups(self) -> list[list[Environment]]:
        """Neighbouring columns that share a heading: a machine's toolkits, or the drivers under one of them."""
        environments = (column.environment for column in self.columns)
        alike = groupby(environments, lambda each: (each.machine, each.swapped_driver and each.software))
        return [list(group) for _, group in alike]

    @property
    def tally(self) -> Counter[str]:
        """By the kind of answer. A ticket whose bug is in another call counts as `other-bug`."""
        return Counter("other-bug" if found.answer.other_bug else found.answer.kind for found, _ in self.rows)

    @property
    def totals(self) -> list[VersionStep]:
        """Each step summed over the cases that took it, named as in the whole report."""
        named = {each: each for each in self.environments}
        steps = [step for found, _ in self.rows for step in found.steps]
        alike = grouped(steps, lambda step: (step.axis, named[step.before], named[step.after]))
        totals = [
            replace(
                group[0],
                before=before,
                after=after,
                also_differs=list(dict.fromkeys(name for step in group if step.changed for name in step.also_differs)),
                outputs=sum(step.outputs for step in group),
                changed=sum(step.changed for step in group),
            )
            for (_, before, after), group in alike.items()
        ]
        return sorted(totals, key=lambda step: self.environments.index(step.after))


def comparison(cases: Sequence[Findings]) -> OpeningTable:
    """Bugs come first."""
    in_order = sorted(cases, key=lambda found: found.answer.order)
    environments = merged(each for found in in_order for each in found.environments)
    shown = _shown(environments)
    rows = [(found, [_cell(found, environment, environments) for environment in shown]) for found in in_order]
    columns = [_column(each, [cells[index] for _, cells in rows]) for index, each in enumerate(shown)]
    return OpeningTable(environments, columns, rows)


def _shown(environments: list[Environment]) -> list[Environment]:
    # A case that did not run under a toolkit says so in the column that other cases give it, and needs none of its own.
    with_machine = {each.toolkit for each in environments if each.place}
    shown = [each for each in environments if each.place or each.toolkit not in with_machine]
    # A bisection adds a dozen releases that one case ran. They are listed in that case's own table.
    return [each for each in shown if not each.bisected] or shown


def _cell(found: Findings, environment: Environment, environments: list[Environment]) -> Cell:
    outcomes = {outcome.environment: outcome for outcome in found.outcomes}
    step = next((step for step in found.steps if step.after == environment), None)
    if not step:
        return Cell(environment, outcomes.get(environment), None, False, [])
    step = replace(step, before=environments[environments.index(step.before)])  # as the whole page names it
    now, before = outcomes[environment], outcomes[step.before]
    return Cell(environment, now, step, now.differs_from(before), now.faults_gone_since(before))


def _column(environment: Environment, cells: list[Cell]) -> Column:
    steps = [cell.step for cell in cells if cell.step]
    usual = max(grouped(steps, lambda step: step.before).values(), key=len, default=[None])[0]
    return Column(environment, usual, sum(step.outputs for step in steps), sum(step.changed for step in steps))
