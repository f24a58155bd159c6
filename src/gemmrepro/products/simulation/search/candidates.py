"""The plans worth trying on a product, in families that differ only in how K is cut. The commonest come first."""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple

from gemmrepro.core.formats import FORMATS, is_integer
from gemmrepro.products.product import Product
from gemmrepro.products.simulation.architectures import FP8
from gemmrepro.products.simulation.inputs import SPLIT_FORMS
from gemmrepro.products.simulation.objections import objection
from gemmrepro.products.simulation.plan import HALF_FORMATS, UNCUT, Fields, Plan
from gemmrepro.products.simulation.search import orders
from gemmrepro.products.simulation.search.arithmetic import NO_HINTS, Arithmetic, Hints, arithmetics, wide_fp8
from gemmrepro.products.simulation.search.effort import EFFORT, affordable, cost

# The families that cut K may spend this much of the effort. The rest is kept for the modelled steps, which come last
# so that a measured one is named wherever it fits too.
_MEASURED_SHARE = 0.8
# Plans that do not cut K are few, so even those of unlikely arithmetic come before the rarest cuts of the likeliest.
_LAST_PLAIN_RANK = 4


class _Entry(NamedTuple):
    arithmetic: Arithmetic
    group: orders.Group
    group_rank: int  # 0 for the few plans that do not cut K

    def priority(self) -> tuple[bool, int, int]:
        rank = self.arithmetic.rank + self.group_rank
        if self.group_rank == 0:
            rank = min(rank, _LAST_PLAIN_RANK)
        return self.arithmetic.modelled, rank, self.arithmetic.rank


def usual_plan(piece: Product) -> Plan | None:
    """The commonest plan that computes a piece at full precision. None only if no plan gives its integer output."""
    out = piece.format("out")
    if is_integer(FORMATS[out]):
        exact = Plan(step="integer", overflow="saturate", out=out)
        return None if objection(exact, piece) else exact

    options: list[Fields] = [
        {"step": "integer"},
        {"step": "hopper"} | wide_fp8(piece),
        {"step": "fma"},
        {"step": "fma", "dequantise": piece.accumulator},
    ]
    plans = (Plan(**option, **_output(piece)) for option in options)
    return next(plan for plan in plans if not objection(plan, piece))


def families(piece: Product, hints: Hints, shown: Fields, narrow_sums: bool) -> Iterator[list[Plan]]:
    """`shown` has the fields of a plan that the error points to. With `narrow_sums`, plans add in the output's format.

    What is shown is tried first, but not alone: the error cannot always tell one rounding from another, or from none.
    """
    spent = 0
    for entry in sorted(_entries(piece, hints, shown), key=_Entry.priority):
        is_limited = entry.group_rank > 0 and not entry.arithmetic.modelled
        for common, cuts in _variations(piece, hints, entry, narrow_sums):
            left = int(_MEASURED_SHARE * EFFORT) - spent
            if is_limited and left <= 0:
                break
            plans = [Plan(**common | cut) for cut in cuts]
            if is_limited:
                plans = affordable(plans, piece.k, left)
            spent += cost(plans, piece.k)
            yield plans


def families_of(piece: Product, arithmetic: Arithmetic, group_rank: int) -> Iterator[list[Plan]]:
    """Those of one arithmetic that cut K in the ways of one rank, with wide sums and then with narrow ones."""
    groups = _groups(piece.k, (), *_kind_of_orders(arithmetic))
    for group in groups[group_rank : group_rank + 1]:
        for narrow_sums in (False, True):
            for common, cuts in _variations(piece, NO_HINTS, _Entry(arithmetic, group, group_rank), narrow_sums):
                yield [Plan(**common | cut) for cut in cuts]


def _output(piece: Product) -> Fields:
    out = piece.format("out")
    return {"out": out, "overflow": "saturate" if out in FP8 else ""}


def _entries(piece: Product, hints: Hints, shown: Fields) -> Iterator[_Entry]:
    # Many kinds of arithmetic share their orders, so each group is made once.
    groups = cache(partial(_groups, piece.k, hints.slices))
    for arithmetic in arithmetics(piece, hints, shown):
        own = groups(*_kind_of_orders(arithmetic))
        # Modelled steps are slow to simulate, and their libraries' orders are unknown: only plain splits are tried.
        for rank, group in enumerate(own[:2] if arithmetic.modelled else own):
            yield _Entry(arithmetic, group, rank)


def _kind_of_orders(arithmetic: Arithmetic) -> tuple[str, int, bool, bool]:
    fields, step = arithmetic.fields, arithmetic.step
    kind = "tensor-core" if step else fields["step"]
    return kind, step.block if step else 1, fields.get("inputs") in SPLIT_FORMS, "products" in fields


def _groups(
    k: int, hinted_counts: Sequence[int], step: str, block: int, splits_inputs: bool, rounds_products: bool
) -> list[orders.Group]:
    if step == "integer":
        return [lambda: [{}]]
    if rounds_products:
        made = orders.rounded_product_orders(k)
    elif step == "fma":
        made = orders.fma_orders(k, hinted_counts)
    elif splits_inputs:
        made = orders.split_input_orders(k, block, hinted_counts)
    else:
        made = orders.tensor_core_orders(k, block, hinted_counts)
    return [cache(group) for group in made]


def _variations(
    piece: Product, hints: Hints, entry: _Entry, narrow_sums: bool
) -> Iterator[tuple[Fields, list[Fields]]]:
    """For each family of an entry, the fields that its plans share, and its cuts of K."""
    fields = entry.arithmetic.fields
    for sums in _narrow_sums(piece, entry, hints) if narrow_sums else [{}]:
        cuts = entry.group()
        if sums.keys() & {"partials", "join"}:
            cuts = [cut for cut in cuts if _has_slices(cut, piece.k)]
        if sums.keys() & {"partials", "accumulator"}:
            cuts = [cut for cut in cuts if not _leaves_single_terms(cut, piece.k)]
        for scales in _scale_orders(piece, fields) if cuts else []:
            for epilogue in _epilogues(piece, sums):
                yield fields | _output(piece) | scales | epilogue | sums, cuts


def _has_slices(cut: Fields, k: int) -> bool:
    return bool(cut.get("split", UNCUT).parts > 1 or cut.get("slice", k) < k)


def _leaves_single_terms(cut: Fields, k: int) -> bool:
    """To round the sum of one term is to round a product. That is a smaller liberty, and has its own name."""
    parts: int = cut.get("split", UNCUT).parts * cut.get("lanes", UNCUT).parts
    return parts > 1 and 2 * parts > k


def _late_words(piece: Product) -> list[Fields]:
    """Each way to round to the output's format before the epilogue is done."""
    words: list[Fields] = []
    if "bias" in piece.tensors:
        words.append({"bias": "late"})
    if "c" in piece.tensors:
        words.append({"fuse": "late"})
    if piece.activation and (piece.activation != "relu" or "scale_out" in piece.tensors):
        # ReLU gives the same before rounding as after.
        words += [{"activate": "late"}, *(word | {"activate": "late"} for word in words)]
    return words


def _narrow_sums(piece: Product, entry: _Entry, hints: Hints) -> list[Fields]:
    fields, out = entry.arithmetic.fields, piece.format("out")
    if out not in HALF_FORMATS:
        return []
    sums = _late_words(piece)
    if fields["step"] == "integer":
        return sums
    if "products" in fields:
        # They are narrow already. Only a plain loop, written in the output's format, also adds them narrowly.
        return [{}, *sums, {"accumulator": out}] if entry.group_rank == 0 else [{}, *sums]
    sums += [{"join": out}, {"partials": out}] if hints.in_place else [{"partials": out}, {"join": out}]
    if out == "fp16":
        sums += [{"accumulator": out}, {"accumulator": out, "join": out}]
    return [*sums, {"partials": out, "join": out}]


def _scale_orders(piece: Product, fields: Fields) -> list[Fields]:
    if "scales" in fields or "dequantise" in fields or not {"scale_a", "scale_b"} <= piece.tensors.keys():
        return [{}]
    return [{}, {"scales": "a-first"}, {"scales": "b-first"}]


def _epilogues(piece: Product, sums: Fields) -> list[Fields]:
    if "late" in sums.values():
        return [{}]
    given = piece.tensors.keys()
    in_place = "join" in sums and "accumulator" not in sums
    epilogues: list[Fields] = [{}]
    if "c" in given and given & {"alpha", "beta"} and not in_place:
        epilogues += [{"fuse": "beta"}, {"fuse": "none"}]
    if "bias" in given and (in_place or given & {"c", "alpha", "scale_a", "scale_b"}):
        epilogues += [{"bias": "first"}]
    if sums:
        epilogues += _late_words(piece)
    elif given & {"bias", "c"}:
        epilogues += [{"fuse": fuse, "bias": "first" if "bias" in given else "fp32"} for fuse in ("slices", "start")]
    return epilogues
