"""The faults that the search knows so far: their rules, and whether a new one is one of them in another guise."""

from dataclasses import dataclass, field

import numpy as np

from gemmrepro.hunting.calls import Call, Result
from gemmrepro.hunting.conditions import Row
from gemmrepro.hunting.drawing import FEW_FOR_STATISTICS
from gemmrepro.hunting.quantities import HISTORY, is_known_before, quantity_named, row_of, topics
from gemmrepro.hunting.rules import COVER_ALL, Clause, Evidence, covers, fit_rule, leaving_others
from gemmrepro.hunting.table import Table
from gemmrepro.hunting.trials import Kind, Trial, Trials
from gemmrepro.judge.judgement import Judgement

FEW_ELEMENTS = 8  # in a, b or the output. With fewer, a wrong product of 1 and -1 often comes out right
FATAL: tuple[Kind, ...] = ("crash", "hang")

# The judge's codes that one mistake gives by turns, at different shapes. Any other code says only that data is wrong.
_SYMPTOMS = {
    "terms": ("terms", "equal-terms"),
    "unwritten": ("zeros", "constant", "not-finite"),
    "addend": ("addend", "beta", "bias-by-row"),
    "factor": ("gain", "line-factors", "misread", "block-scale"),
    "offset": ("offset", "line-offsets"),
}
_VAGUE = ("other", "overrun")


@dataclass(frozen=True)
class Confirmed:
    """A failure that the CPU has confirmed."""

    trial: Trial
    result: Result
    judgement: Judgement | None

    @property
    def call(self) -> Call:
        return self.trial.call

    @property
    def symptom(self) -> str:
        if self.trial.wrong != "values" or self.judgement is None:
            return str(self.trial.wrong)
        codes = {reason.code for reason in self.judgement.reasons}
        return next((name for name, members in _SYMPTOMS.items() if codes.intersection(members)), "other")


@dataclass(eq=False)
class Suspect:
    """A fault while the search goes on. Its rule has a clause around each anchor, which is a shrunk failure."""

    kind: Kind
    smallest: Confirmed
    example: Confirmed  # a larger failure, where the judge has more to go on
    anchors: list[Trial]
    symptoms: set[str]
    is_intermittent: bool = False
    has_crashed: bool = False  # a call that was made to look into it ended the search
    clauses: list[Clause] = field(default_factory=list)
    failing: list[Call] = field(default_factory=list)  # from which experiments start

    @property
    def accounts_for(self) -> tuple[Kind, ...]:
        return family(self.kind) + (("precision",) if "values" in family(self.kind) else ())

    def covers(self, row: Row) -> bool:
        return any(covers(clause, row) for clause in self.clauses)

    def topics(self, *, only_specific: bool) -> set[str]:
        """Of its conditions. That a size exceeds 1 is not specific, since very many mistakes need that to show."""
        conditions = [each for clause in self.clauses for each in clause]
        kept = [each for each in conditions if not only_specific or (each.test, each.value) != (">", 1)]
        return set().union(*(topics(name) for each in kept for name in (each.name, each.other) if name))


def family(kind: Kind) -> tuple[Kind, ...]:
    """A store to the wrong place spoils the output at some shapes, and its surroundings at others."""
    return ("values", "overrun") if kind in ("values", "overrun") else (kind,)


class Suspects:
    def __init__(self, trials: Trials) -> None:
        self.all: list[Suspect] = []
        self._trials = trials
        self._table = Table(trials)

    def explain(self, trial: Trial) -> bool:
        suspects = [each for each in self.all if trial.wrong in each.accounts_for]
        row = self._trials.row(trial) if suspects else {}
        return any(each.covers(row) for each in suspects)

    def foretell(self, call: Call, kinds: tuple[Kind, ...], *, apart_from: Suspect | None = None) -> bool:
        """Whether a known rule says that the call would fail in one of these ways."""
        suspects = [each for each in self.all if each.kind in kinds and each is not apart_from]
        row = row_of(self._trials.space, call) if suspects else {}
        return any(each.covers(row) for each in suspects)

    def evidence_for(self, suspect: Suspect) -> tuple[Evidence, list[Trial]]:
        """The calls that can speak for or against its rule: those on its kind of data that no other fault explains."""
        record = self._trials.record
        columns = self._table.columns()
        is_exact = suspect.smallest.call.exact
        wrong = np.array([trial.wrong in family(suspect.kind) for trial in record], bool)
        if is_exact:
            weak = np.minimum.reduce([columns[name] for name in ("m x n", "m x k", "k x n")]) < FEW_ELEMENTS
        else:
            weak = columns["m x n"] < FEW_FOR_STATISTICS
        weak &= suspect.kind in ("values", "precision")
        evidence = Evidence({}, columns, wrong, weak)
        if suspect.kind in FATAL:
            kept = np.ones(len(record), bool)
        else:
            same_data = np.array([trial.call.exact == is_exact for trial in record], bool)
            right = np.array([trial.wrong is None for trial in record], bool)
            kept = same_data & (wrong | (right & (is_exact | ~weak)))
        if not suspect.is_intermittent:
            kept &= np.array([trial.is_news for trial in record], bool)
        own = evidence.inside(suspect.clauses)
        for other in self.all:
            if other is not suspect and suspect.kind in other.accounts_for:
                kept &= ~evidence.inside(other.clauses) | (own & (not self._outranks(other, suspect)))
        evidence = evidence.only(kept)
        quantities = {name: quantity_named(name) for name in columns if self._can_name(name, suspect, evidence)}
        trials = [record[index] for index in np.flatnonzero(kept)]
        return Evidence(quantities, evidence.columns, evidence.wrong, evidence.weak), trials

    def refit(self) -> None:
        """A fault is dropped if others cover all its anchors, or if it is a race that exact data has shown too."""
        has_exact_race = any(each.is_intermittent and each.kind != "precision" for each in self.all)
        for suspect in list(self.all):
            self.refit_one(suspect)
            if not suspect.clauses or (has_exact_race and suspect.is_intermittent and suspect.kind == "precision"):
                self.all.remove(suspect)

    def refit_one(self, suspect: Suspect) -> None:
        evidence, _ = self.evidence_for(suspect)
        earlier = [each for each in self.all if self._outranks(each, suspect)]
        anchors = sorted(suspect.anchors, key=lambda trial: len(self._trials.space.needs(trial.call)))
        rows = [self._table.row(trial) for trial in anchors]
        rows = [row for row in rows if not any(each.covers(row) for each in earlier)]

        # Crashes are too few to outweigh a condition, and the search makes no call inside their rule anyway.
        is_costly = suspect.kind in FATAL or suspect.is_intermittent
        left_out_cost = COVER_ALL if is_costly else leaving_others(int(evidence.wrong.sum()))
        suspect.clauses = fit_rule(evidence, rows, left_out_cost)

    def merge(self, new: Suspect) -> None:
        """Makes it a part of an earlier fault, if there is one that it may well be."""
        known = next((each for each in self.all if each is not new and self._is_same(each, new)), None)
        if known is not None:
            self.all.remove(new)
            known.anchors += new.anchors
            known.failing += new.failing
            known.has_crashed |= new.has_crashed
            known.symptoms |= new.symptoms
            known.is_intermittent |= new.is_intermittent
            known.smallest = min(known.smallest, new.smallest, key=lambda each: each.call.terms)
            known.clauses += new.clauses
        self.refit()

    def _outranks(self, other: Suspect, suspect: Suspect) -> bool:
        """A failure inside two rules goes to the earlier fault, or to the one that exact data shows."""
        if suspect.kind not in other.accounts_for:
            return False
        return other.kind not in family(suspect.kind) or self.all.index(other) < self.all.index(suspect)

    def _is_same(self, known: Suspect, new: Suspect) -> bool:
        """One mistake often has several clauses. Two are kept apart by their symptoms, or by what they depend on."""
        if family(known.kind) != family(new.kind):
            return False
        # A race, or a narrow step, looks different at each shape.
        if known.is_intermittent or new.is_intermittent or new.kind == "precision":
            return True
        if new.kind in FATAL and known.smallest.result.message != new.smallest.result.message:
            return False
        needs = self._trials.space.needs
        has_same_needs = any(needs(anchor.call) == needs(new.smallest.call) for anchor in known.anchors)
        if new.kind in FATAL:
            return has_same_needs or any(needs(anchor.call) & needs(new.smallest.call) for anchor in known.anchors)
        if known.symptoms & new.symptoms:
            # A wrong stride reads other data in many layouts, and may do so in the plain one too.
            count = sum(self._needs_a_layout(each) for each in (known, new))
            is_about_memory = count >= (1 if "other" in known.symptoms & new.symptoms else 2)
            shared_topics = known.topics(only_specific=False) & new.topics(only_specific=False)
            return has_same_needs or is_about_memory or bool(shared_topics)
        is_vague = any(symptom in _VAGUE for symptom in known.symptoms | new.symptoms)
        return is_vague and bool(known.topics(only_specific=True) & new.topics(only_specific=True))

    def _needs_a_layout(self, suspect: Suspect) -> bool:
        needs = (name for anchor in suspect.anchors for name in self._trials.space.needs(anchor.call))
        return any("memory" in topics(name) for name in needs)

    def _can_name(self, name: str, suspect: Suspect, evidence: Evidence) -> bool:
        if suspect.kind in FATAL:
            return is_known_before(name)
        # The search itself repeats the shapes that fail, so this may seem to matter unless it always does.
        return name not in HISTORY or bool((evidence.columns[name][evidence.wrong] == "True").all())
