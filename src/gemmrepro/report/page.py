"""The report as one HTML page, which needs no network and no script. The same rows give the same text."""

from collections.abc import Sequence

from markupsafe import Markup

from gemmrepro.analysis.environments import Environment, merged
from gemmrepro.report.layout import render
from gemmrepro.report.section import Section

# Characters of cases' sections. Past it, a case has only its answers, which keeps the page under 5 MB.
DETAIL_BUDGET = 3_000_000


def page(sections: Sequence[Section]) -> str:
    in_order = sorted(sections, key=lambda each: each.findings.answer.order)
    environments = merged(each for part in in_order for each in part.findings.environments)
    bodies, room = [], DETAIL_BUDGET
    for part in in_order:
        bodies.append(Markup(render("case.html", part=part, found=part.findings, is_brief=room <= 0)))
        room -= len(bodies[-1])
    columns = _columns(environments)
    return render("page.html", sections=in_order, bodies=bodies, columns=columns, environments=environments)


def _columns(environments: list[Environment]) -> list[Environment]:
    # A case that did not run under a toolkit says so in the column that other cases give it, and needs none of its own.
    with_machine = {each.toolkit for each in environments if each.place}
    shown = [each for each in environments if each.place or each.toolkit not in with_machine]
    # A bisection adds a dozen releases that one case ran. They are listed in that case's own table.
    return [each for each in shown if not each.bisected] or shown
