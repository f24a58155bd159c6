"""Two outputs of one product: which side is wrong."""

from collections.abc import Mapping

from gemmrepro.operation.difference import difference
from gemmrepro.testing.checking.examine import Examined

# Mean errors within this factor of each other are called about equal.
_ABOUT_EQUAL = 1.05


def compare(sides: Mapping[str, Examined]) -> str:
    """Each side was judged against the exact product, so this only puts the two verdicts together."""
    left, right = sides.values()
    gap = difference(left.out, right.out)
    if not gap.differing:
        return f"The two outputs are equal, and their verdict is {left.judgement.verdict}."
    return (
        f"{_blame(sides)} They differ in {gap.differing:,} of {gap.elements:,} elements "
        f"(max {gap.max_diff:.6g}, mean {gap.mean_diff:.6g})."
    )


def _blame(sides: Mapping[str, Examined]) -> str:
    def having(verdict: str) -> list[str]:
        return [name for name, examined in sides.items() if examined.judgement.verdict == verdict]

    wrong, undecided, narrow = having("defect"), having("inconclusive"), having("reduced-precision")
    if len(wrong) == len(sides):
        return "Both are wrong."
    if wrong:
        return f"Of the two outputs, {wrong[0]} is wrong."
    if undecided:
        return f"The evidence cannot tell whether {' or '.join(undecided)} is wrong."
    why = f"{' and '.join(narrow)} took a step in lower precision" if narrow else "they only round differently"
    return f"Neither is wrong: {why}. {_more_accurate(sides)}"


def _more_accurate(sides: Mapping[str, Examined]) -> str:
    errors = {name: examined.judgement.errors.mean_abs for name, examined in sides.items()}
    best, worst = sorted(errors, key=errors.__getitem__)
    figures = f"(mean error {errors[best]:.3g} against {errors[worst]:.3g})"
    if errors[worst] > _ABOUT_EQUAL * errors[best]:
        return f"Of the two, {best} is the more accurate {figures}."
    return f"They are about as accurate {figures}."
