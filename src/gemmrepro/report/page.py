"""The report as one HTML page, which needs no network and no script. The same rows give the same text."""

from collections.abc import Sequence

from markupsafe import Markup

from gemmrepro.report.comparison import comparison
from gemmrepro.report.layout import render
from gemmrepro.report.section import CaseSection

# Characters of cases' sections. Past it, a case has only its answers, which keeps the page under 5 MB.
DETAIL_BUDGET = 3_000_000


def page(sections: Sequence[CaseSection]) -> str:
    bodies, room = [], DETAIL_BUDGET
    for part in sorted(sections, key=lambda each: each.findings.answer.order):
        bodies.append(Markup(render("case.html", part=part, found=part.findings, is_brief=room <= 0)))
        room -= len(bodies[-1])
    return render("page.html", compared=comparison([part.findings for part in sections]), bodies=bodies)
