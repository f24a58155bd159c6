"""What a case's results establish, as data. report/words/ puts it into words, and docs/report.md sums it up."""

from dataclasses import dataclass

from gemmrepro.pipeline.cases.case import Case
from gemmrepro.report.analysis.case_results import CaseResults
from gemmrepro.report.analysis.checks import STATUSES, Check, Status
from gemmrepro.report.analysis.environments import Environment, grouped
from gemmrepro.report.analysis.result import ResultRow
from gemmrepro.report.findings.advice import Advice, advice
from gemmrepro.report.findings.answer import Answer, answer
from gemmrepro.report.findings.bugs import Bug, bug
from gemmrepro.report.findings.calls import DescribedCall, calls
from gemmrepro.report.findings.causes import Explanation, OtherVariant, Padding, explanations, other_variants, padding
from gemmrepro.report.findings.controls import ControlTrial, trials
from gemmrepro.report.findings.examples import Example, examples, forced_example
from gemmrepro.report.findings.faults import Fault, faults
from gemmrepro.report.findings.outcomes import Absence, Outcome, gaps, outcomes
from gemmrepro.report.findings.steps import VersionStep, steps
from gemmrepro.report.findings.sweeps import Spread, SweepRule, spreads, sweep_rules
from gemmrepro.report.findings.ticket import Candidate, TicketFigure, candidates, ticket_figures
from gemmrepro.report.findings.versions import History, histories


@dataclass(frozen=True)
class Findings:
    case: Case
    environments: list[Environment]
    answer: Answer  # is it a bug?
    bug: Bug | None
    examples: list[Example]  # one for each variant that the ticket speaks of, the most important first
    forced: Example | None  # the forced pair, if that shows the symptom and is none of the examples
    explanations: list[Explanation]
    calls: list[DescribedCall]
    spreads: list[Spread]
    rules: list[SweepRule]
    histories: list[History]
    steps: list[VersionStep]
    advice: list[Advice]
    outcomes: list[Outcome]  # one for each environment
    gaps: list[Absence]
    faults: list[Fault]
    trials: list[ControlTrial]
    other_variants: list[OtherVariant]
    padding: Padding | None
    ticket_figures: list[TicketFigure]
    candidates: list[Candidate]
    lacked: str  # the optional package that judging takes, if no output was judged again

    @property
    def status(self) -> Status:
        return min((outcome.status for outcome in self.outcomes), key=STATUSES.index, default="not-run")

    @property
    def checks(self) -> list[Check]:
        return [example.check for example in self.examples]

    @property
    def lead(self) -> tuple[ResultRow, ...]:
        """The example that a card opens with and a reproducer shows: one wrong output, or else the ticket's calls."""
        answer = self.answer
        if self.bug:
            return (self.bug.example,)
        return answer.check.sides if answer.check and answer.kind != "not-run" else ()

    @property
    def key_result(self) -> ResultRow | None:
        """The measured result that says the most: a wrong one, if there is any."""
        results = [*self.answer.wrong_results, *(check.suspect for check in self.checks[:1])]
        return next((result for result in results if result.origin == "measured"), None)

    @property
    def fault_groups(self) -> list[list[Fault]]:
        """Faults whose examples have one and the same cause, which need be told only once."""

        def key(fault: Fault) -> tuple[object, ...]:
            example = fault.example
            cause = example.judgement.cause if example.judgement else ""
            return fault.kind, example.implementation, example.point, cause, example.reason

        return list(grouped(self.faults, key).values())

    @property
    def described(self) -> list[ResultRow]:
        """One result of each implementation that the verdict and its examples speak of."""
        checks = [*filter(None, [self.answer.check]), *self.checks]
        results = [side for check in checks if check.status != "not-run" for side in check.sides]
        if self.answer.other_bug:
            results.append(self.answer.other_bug.example)
        return [alike[0] for alike in grouped(results, lambda result: result.implementation).values()]

    @property
    def exact_figures(self) -> int:
        """How many figures the ticket gives, if the first example's environment has them all to the last digit."""
        wanted = sum(len(seen.reported) for seen in self.case.symptom.observations)
        unforced = [each for each in self.ticket_figures if not each.check.forced]
        exact = [each for each in unforced if each.is_exact_in(self.checks[0].environment)]
        return wanted if len(exact) == wanted else 0

    @property
    def lacks_tickets_gpu(self) -> bool:
        """Whether the ticket names a GPU that did not run the case."""
        wanted = self.case.document.ticket.gpu.lower()
        return bool(wanted) and not any(wanted in each.gpu.lower() for each in self.environments)


def findings(data: CaseResults) -> Findings:
    all_faults, all_gaps = faults(data), gaps(data)
    chosen = examples(data)
    checks = [example.check for example in chosen]
    verdict = answer(data, checks, all_faults)
    # What the verdict rests on is told first.
    chosen.sort(key=lambda example: example.check is not verdict.check)
    checks = [example.check for example in chosen]
    told = [*filter(None, [verdict.other_check]), *checks]
    all_trials = trials(data, verdict.other_check)
    explained = explanations(verdict.other_check, checks, all_faults)
    return Findings(
        case=data.case,
        environments=data.environments,
        answer=verdict,
        bug=bug(data, verdict.wrong_results[0]) if verdict.has_bug else None,
        examples=chosen,
        forced=forced_example(data, checks),
        explanations=explained,
        calls=calls(data, verdict),
        spreads=spreads(data, checks),
        rules=sweep_rules(data, checks),
        histories=histories(data, checks),
        steps=steps(data),
        advice=advice(told, all_trials),
        outcomes=outcomes(data, all_faults, all_gaps),
        gaps=all_gaps,
        faults=all_faults,
        trials=all_trials,
        other_variants=other_variants(data, checks, explained),
        padding=padding(data),
        ticket_figures=ticket_figures(data),
        candidates=candidates(data),
        lacked=_lacked(data),
    )


def _lacked(data: CaseResults) -> str:
    is_as_stored = set(data.results["judged"].dropna()) == {"screen"}
    return data.case.series[0].problem.judged_with if is_as_stored else ""
