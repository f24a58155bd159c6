"""Two outputs of one product: which side is wrong."""

from collections.abc import Mapping

from gemmrepro.operation.difference import difference
from gemmrepro.testing.checking.examine import Examined


def compare(sides: Mapping[str, Examined]) -> str:
    """Each side was judged against the exact product, so this only puts the two verdicts together."""
    left, right = sides.values()
    gap, verdicts = difference(left.out, right.out), {name: x.judgement.verdict for name, x in sides.items()}
    if not gap.differing:
        return f"The two are equal, and their verdict is {left.judgement.verdict}."
    text = f"They differ in {gap.differing:,} of {gap.elements:,} elements"
    text += f" (max {gap.max_diff:.6g}, mean {gap.mean_diff:.6g})."
    wrong, open_, narrow = (
        [name for name in sides if verdicts[name] == x] for x in ("defect", "inconclusive", "reduced-precision")
    )
    if wrong:
        return f"{text} {'Both are' if len(wrong) == 2 else f'{wrong[0]} is'} wrong."
    if open_:
        return f"{text} The evidence cannot tell whether {' or '.join(open_)} is wrong."
    errors = {name: x.judgement.errors.mean_abs for name, x in sides.items()}
    best, worst = sorted(errors, key=errors.__getitem__)
    why = f"{' and '.join(narrow)} took a narrow step" if narrow else "they only round differently"
    closer = f"{best} is the more accurate" if errors[worst] > 1.05 * errors[best] else "They are about as accurate"
    return f"{text} Neither is wrong: {why}. {closer} (mean error {errors[best]:.3g} against {errors[worst]:.3g})."
