"""What candidates cost to try, in multiply-adds. Counting work, not time, makes a search end alike on every machine."""

from collections.abc import Iterator
from itertools import accumulate

from gemmrepro.products.simulation.architectures import ARCHITECTURES, Method
from gemmrepro.products.simulation.inputs import SPLIT_FORMS
from gemmrepro.products.simulation.kernel import LANES
from gemmrepro.products.simulation.plan import Plan

# What one list of families may spend on witnesses: about a second on one core.
EFFORT = 3 * 2**29

# These were measured against one pass of Hopper's step along K.
_LEAST_K = 4096  # making a plan and handing it over takes as long as so many k
_PASSES_TO_FEED = 16  # converting and packing the witnesses, once for each family
_PASSES_IF_RARE = 6  # the steps of native/rare_steps.h

# At this K the effort just pays for cuBLAS's usual splits. A longer K is charged no more, so that they are still
# tried, until the search takes eight times as long as it should.
_LONG_K = 2**17
_MOST_DISCOUNT = 8


def cost(plans: list[Plan], k: int) -> int:
    return sum(_costs(plans, k))


def affordable(plans: list[Plan], k: int, effort: int) -> list[Plan]:
    """The first plans of a family that this effort pays for, and at least one."""
    count = sum(spent <= effort for spent in accumulate(_costs(plans, k)))
    return plans[: max(count, 1)]


def _costs(plans: list[Plan], k: int) -> Iterator[int]:
    first = plans[0]
    length = max(min(k, _LONG_K), k // _MOST_DISCOUNT)
    if first.inputs in SPLIT_FORMS:
        length *= len(SPLIT_FORMS[first.inputs].passes)
    slowness = _PASSES_IF_RARE if _is_rare(first) else 1
    feeding = _PASSES_TO_FEED * max(length, _LEAST_K)
    for before, plan in zip([None, *plans], plans, strict=False):
        # The native code sums the lanes once for neighbours that differ only in how they fold them.
        only_folds = before is not None and before.fold != plan.fold and before.lanes == plan.lanes
        work = plan.lanes.parts if only_folds else slowness * length
        yield LANES * (max(work, _LEAST_K) + (feeding if before is None else 0))


def _is_rare(plan: Plan) -> bool:
    steps = ARCHITECTURES[plan.step].steps.values() if plan.step in ARCHITECTURES else ()
    return plan.scales == "step" or any(step.method != Method.CUT for step in steps)
