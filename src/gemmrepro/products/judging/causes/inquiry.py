"""The hypotheses about one window, and which of them its error proves."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from gemmrepro.core.formats import Array, differ
from gemmrepro.core.lazy import lazy
from gemmrepro.judge import places
from gemmrepro.judge.comparison import every_kernel
from gemmrepro.judge.judgement import Reason
from gemmrepro.judge.thresholds import ENOUGH, LEAST_FAULT, MIMICKED, NEARLY_ALL_MISSED
from gemmrepro.products.judging.causes import factors, terms
from gemmrepro.products.judging.causes.by_place import cuts_through_tiles
from gemmrepro.products.judging.causes.hypothesis import Hypothesis, Support, support
from gemmrepro.products.judging.causes.misreadings import misreadings
from gemmrepro.products.judging.evidence import Evidence
from gemmrepro.products.judging.inspection import Inspection
from gemmrepro.products.judging.residual import Residual

_MOST_RANGES = 16


@dataclass(frozen=True)
class Inquiry:
    """`healthy` is what the output should be, and `marked` the elements that stray from it more than the rest."""

    seen: Inspection
    healthy: Array
    marked: Array
    mark: Callable[[Residual], Array]  # the same for any other piece of the output
    is_noisy: bool = True  # `healthy` leaves out roundings that the kernel may have made
    # What was tried and not proven, with how far the evidence went.
    unproven: list[tuple[Support, Hypothesis]] = field(default_factory=list)
    # Searching the ranges of k is the costly part, and several questions need it.
    _evidence: dict[bytes, Evidence] = field(default_factory=dict)
    _proposals: dict[Evidence, list[terms.SomeTerms]] = field(default_factory=dict)

    def proof(self) -> tuple[Hypothesis, Evidence] | None:
        """The proven hypothesis that comes closest to the error, and the elements that prove it."""
        if not self._has_room_for_a_fault():
            return None
        for evidence in self.regions():
            proven = [each for each in self.simple_faults(evidence) if self._proves_either_way(each, evidence)]
            if proven_terms := self.proven_terms(evidence):
                proven.append(proven_terms)
            # A region was chosen for its errors, so they would seem to have a trend.
            if not proven and evidence.region.all():
                proven = [each for each in factors.trends(evidence) if self.proves(each, evidence)]
            if proven:
                return min(proven, key=lambda each: evidence.misfit(each.change)), evidence
        return None

    @property
    def suspected(self) -> Reason | None:
        """After `proof`: a change that the error follows, and that of no simulated kernel does."""
        suspected = next((each.reason for found, each in self.unproven if found == Support.SUSPECTED), None)
        # A kernel's last rounding can have a pattern that its error before that rounding lacks, as ties do.
        kernels = self.seen.kernels
        if suspected and any(map(kernels.nearly_gives, kernels.common.get("bias", []))):
            return None
        return suspected

    def giving_the_bits(self, unrounded: Array) -> Reason | None:
        """A fault that turns these healthy values into nearly every bit of the output, as no legal kernel does.

        It may be far smaller than an ulp. It then shows only in which way the elements near a boundary were rounded.
        """
        window, sample, evidence = self.seen.window, self.seen.sample, self.regions()[0]
        without_fault = window.count_misses(unrounded, window.out)
        distinct = int(np.count_nonzero(differ(window.stored(unrounded), window.out) & window.distinct))
        if min(without_fault, distinct) < ENOUGH / 2:
            return None
        lost = (terms.hypothesis(evidence, each) for each in terms.tails(window.k) + self.likely_terms(evidence))
        faults = [each for each in (*lost, *self.simple_faults(evidence)) if not each.is_fitted]
        misses = [window.count_misses(unrounded + each.change, window.out) for each in faults]
        if not faults or min(misses) > NEARLY_ALL_MISSED * without_fault:
            return None
        fault = faults[int(np.argmin(misses))]

        def misses_in_sample(values: Array) -> int:
            return sample.residual.count_misses(values, sample.residual.out)

        # A bias that is added after rounding, for one, can be swallowed whole. Then the bits do not tell the two apart.
        own = misses_in_sample(sample.of(unrounded + fault.change))
        legal = (sample.residual.exact + each.error for each in every_kernel(self.seen.kernels.with_rare))
        return None if any(misses_in_sample(values) <= own for values in legal) else fault.reason

    def keeps_to_lines(self) -> bool:
        """Whether the place of the marks is a proof by itself."""
        window, bounds = self.seen.window, self.seen.bounds
        beyond_one_rounding = np.abs(window.out - self.healthy) > bounds.expected + 2 * bounds.resolution
        if not np.any(self.marked & beyond_one_rounding):
            return False
        is_in_lines = cuts_through_tiles(self.marked, bounds.sensitive, self.seen.survey)
        return is_in_lines and not (self.is_noisy and self._are_marks_mimicked())

    def _are_marks_mimicked(self) -> bool:
        """Whether a legal kernel's noise gathers in the same elements, as it can on smooth data."""
        sample = self.seen.sample
        marked = sample.of(self.marked) & sample.residual.finite

        def size(error: Array) -> float:
            return float(np.linalg.norm((error / sample.bounds.size)[marked]))

        return any(size(kernel.error) > MIMICKED * size(sample.residual.error) for kernel in self.seen.as_quiet)

    def regions(self) -> list[Evidence]:
        """The whole window, and then the marks' own rows and columns if those are few."""
        box = places.hull(self.marked)
        regions = [np.ones_like(box), box] if 0 < box.mean() < 1 / 2 else [np.ones_like(box)]
        return [self.evidence_on(region) for region in regions]

    def evidence_on(self, region: Array) -> Evidence:
        return self._evidence.setdefault(region.tobytes(), Evidence(self.seen.window, region, self.healthy))

    def likely_terms(self, evidence: Evidence) -> list[terms.SomeTerms]:
        if evidence not in self._proposals:
            self._proposals[evidence] = terms.proposals(evidence)
        return self._proposals[evidence]

    @lazy
    def misreadings(self) -> list[Hypothesis]:
        return misreadings(self.seen)

    def simple_faults(self, evidence: Evidence) -> Iterator[Hypothesis]:
        yield from self.misreadings
        yield from factors.addends(evidence)

    def proves(self, hypothesis: Hypothesis, evidence: Evidence) -> bool:
        found = support(hypothesis, evidence, self.seen, self.is_noisy)
        # Where many sums lie near one rounding boundary, a small addend seems to count for more or less than it does.
        if found in (Support.NARROW, Support.SUSPECTED) and not hypothesis.is_fitted:
            self.unproven.append((found, hypothesis))
        return found == Support.PROVEN

    def proven_terms(self, evidence: Evidence) -> Hypothesis | None:
        """Range after range, while each is proven in what the others leave, and has the factor of the first."""
        found: terms.SomeTerms | None = None
        rest = evidence
        for _ in range(_MOST_RANGES):
            more = next((each for each in self.likely_terms(rest) if self._proves_terms(each, rest)), None)
            if more is None or (found and (more.factor != found.factor or np.any(more.chosen & found.chosen))):
                break
            found = terms.SomeTerms(found.chosen | more.chosen, more.factor) if found else more
            window, change = self.seen.window, terms.hypothesis(evidence, found).change
            if not np.any((np.abs(window.error - change) - window.slack > self._least_fault) & evidence.region):
                break
            rest = replace(evidence, healthy=evidence.healthy + change)
        return terms.hypothesis(evidence, found) if found else None

    def _proves_terms(self, some: terms.SomeTerms, evidence: Evidence) -> bool:
        is_proven = self.proves(terms.hypothesis(evidence, some), evidence)
        return is_proven and (not some.could_be_any or terms.stand_out(evidence, some))

    def _proves_either_way(self, hypothesis: Hypothesis, evidence: Evidence) -> bool:
        """On data of one sign, a wrong bias or scale changes a whole line alike, and goes out with the trend."""
        if self.proves(hypothesis, evidence):
            return True
        return bool(evidence.region.all()) and self.proves(hypothesis._replace(less="gain"), evidence)

    def _has_room_for_a_fault(self) -> bool:
        window = self.seen.window
        return bool(np.any((window.out != self.healthy) & (window.excess > self._least_fault)))

    @lazy
    def _least_fault(self) -> Array:
        """A fault that can be proven moves elements by a good part of the resolution, as healthy noise seldom does."""
        least: Array = np.minimum(LEAST_FAULT * self.seen.bounds.resolution, self.seen.bounds.expected)
        return least
