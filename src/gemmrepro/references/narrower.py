"""Which narrow steps would account for an error that is louder than the reference permits."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import torch

from gemmrepro.judge import thresholds
from gemmrepro.judge.steps import Narrow, covered_by
from gemmrepro.references.departure import Departure
from gemmrepro.references.graph import Node, edited, users_of
from gemmrepro.references.inquiry import OutputInquiry
from gemmrepro.references.luck import Luck
from gemmrepro.references.operators import (
    PRODUCTS,
    REARRANGING,
    SOFTMAXES,
    computes,
    gives_several,
    is_compound,
    significant_bits,
    terms,
)
from gemmrepro.references.precision import Precision
from gemmrepro.references.roundings import rounded
from gemmrepro.references.simulation import is_summed_product, last_roundings, rounded_inside
from gemmrepro.references.yardstick import Yardstick

_RUNS_OF_A_VALUE = 8
_MOST_REPLAYED = 3  # roundings that are tried together
_TERMS_IN_A_STEP = (16, 1)  # that a tensor core, or a plain loop, adds before it rounds to a narrow accumulator
_USUAL_PARTS = (2, 4, 32)  # into which a kernel cuts a long sum


class Site(NamedTuple):
    """A step of one line at which a kernel could round. In a loop it is several nodes."""

    nodes: tuple[Node, ...]
    is_inside: bool = False  # a compound operator, and not its result


@dataclass(frozen=True)
class Narrowing:
    """A kind of kernel that gives such an error."""

    steps: list[Narrow]
    precision: Precision
    yardstick: Yardstick
    errors: list[torch.Tensor]  # of some runs of such a kernel, and of each that takes only one of its roundings
    sites: list[Site] = field(default_factory=list)  # the values that it rounds, for `intermediates`
    is_shown: bool = False  # the error follows the very rounding of those, and does not only have its size
    is_replayed: bool = False  # that rounding gives the output, which leaves no room for a fault


def narrowings(inquiry: OutputInquiry, allow: Collection[str]) -> list[Narrowing]:
    """Each kind that accounts for the error, the most usual first."""
    allowed, found = covered_by(allow), list[Narrowing]()
    if "quantised-inputs" not in allowed and _is_beyond_all_steps(inquiry, "scalars" in allowed):
        return []
    for steps, precision in _kinds(inquiry, allowed):
        is_needless = steps == ["cast-inputs"] and found and "cast-inputs" not in allowed
        if not is_needless and all(each.steps != steps for each in found):
            found += filter(None, [_narrowing(inquiry, steps, precision, allowed)])
        if found and found[-1].is_replayed and allowed >= {"intermediates"}:
            break
    if not any(each.is_shown for each in found):
        return found
    # Other kinds only have an error of the same size, so they are no match for a rounding that shows.
    return [each for each in found if each.is_shown or set(each.steps) <= allowed]


def has_size_of_narrow_sums(inquiry: OutputInquiry) -> bool:
    """It need not be spread as theirs is. Where some of a short sum's additions are exact, the error is uneven."""
    kinds = [precision for steps, precision in _kinds(inquiry, set()) if precision.terms_in_partial]
    return any(
        yardstick.loudness(inquiry.departure).passes
        and inquiry.yardstick.could_partly_come_from(inquiry.departure, yardstick.errors)
        for yardstick in map(inquiry.yardstick_of, kinds)
    )


def is_nearly_tf32(inquiry: OutputInquiry) -> bool:
    """Among millions of elements, one of a healthy kernel may be a little beyond what the simulation allows."""
    kinds = [precision for steps, precision in _kinds(inquiry, set()) if steps == ["tf32"]]
    return any(
        yardstick.loudness(inquiry.departure).times <= thresholds.TOO_LOUD
        and inquiry.yardstick.could_come_from(inquiry.departure, yardstick.errors)
        for yardstick in map(inquiry.yardstick_of, kinds)
    )


def _kinds(inquiry: OutputInquiry, allowed: set[str]) -> list[tuple[list[Narrow], Precision]]:
    """Those that the formats admit. The one with no steps is tried with rounded intermediates."""
    legal = inquiry.precision
    has_products = any(node.kind in PRODUCTS for node in inquiry.steps)
    longest = max(terms(node) for node in inquiry.steps if computes(node) or node is inquiry.node)
    kinds: list[tuple[list[Narrow], Precision]] = []
    if legal.inputs:
        kinds.append(([], legal))
        if "scalars" in allowed:  # otherwise it is a known change, which names the constant
            kinds.append((["scalars"], replace(legal, rounds_scalars=True)))
        if longest > 1:
            kinds += [(["partials"], replace(legal, terms_in_partial=-(-longest // parts))) for parts in _USUAL_PARTS]
            kinds += [(["accumulator"], replace(legal, terms_in_partial=step)) for step in _TERMS_IN_A_STEP]
    else:
        kinds += [(["tf32"], replace(legal, uses_tf32=True))] * has_products
        kinds += [(["cast-inputs"], replace(legal, inputs=dtype)) for dtype in (torch.float16, torch.bfloat16)]
    if has_products and any(node.kind == "widened" and node.dtype.itemsize == 1 for node in inquiry.steps):
        kinds.insert(0, (["fp8-accumulator"], replace(legal, has_fp8_accumulator=True)))
    if has_products and "quantised-inputs" in allowed:  # its noise is so loud that it would excuse most faults
        kinds.append((["quantised-inputs"], replace(legal, operands=torch.float8_e4m3fn)))
    return kinds


def _narrowing(
    inquiry: OutputInquiry, steps: list[Narrow], precision: Precision, allowed: set[str]
) -> Narrowing | None:
    if steps:
        yardstick, departure = inquiry.yardstick_of(precision), inquiry.departure
        may_be_partial = steps == ["partials"] and "partials" in allowed
        fits = inquiry.yardstick.could_partly_come_from if may_be_partial else inquiry.yardstick.could_come_from
        if not fits(departure, yardstick.errors):
            return None
        # Narrow sums make noise of almost any size, so unasked they excuse only an error that is spread as theirs is.
        is_alike = allowed >= set(steps) or inquiry.yardstick.is_spread_like(departure, yardstick.errors)
        if is_alike and yardstick.loudness(departure).passes:
            return Narrowing(steps, precision, yardstick, [yardstick.errors])
    may_round_more = steps in ([], ["cast-inputs"]) or allowed >= {*steps, "intermediates"}
    return _with_intermediates(inquiry, steps, precision) if precision.inputs and may_round_more else None


def _with_intermediates(inquiry: OutputInquiry, steps: list[Narrow], precision: Precision) -> Narrowing | None:
    """A rounding excuses nothing if it would have made a far larger usual error than the output has. Those that
    remain must account for the error together."""
    assert precision.inputs
    is_cast = steps == ["cast-inputs"]
    sites = sites_of(inquiry, precision.inputs, with_inputs=is_cast)
    if not steps and (replayed := _replayed(inquiry, sites, precision.inputs)):
        further = _rounding_at(replayed, precision)
        return Narrowing(["intermediates"], further, inquiry.yardstick_of(further), [], replayed, True, True)
    errors = {
        site: inquiry.errors_of(partial(_rounded_at, inquiry.node, site, precision.inputs), _RUNS_OF_A_VALUE)
        for site in sites
    }
    possible = [site for site in errors if inquiry.yardstick.could_come_from(inquiry.departure, errors[site])]
    if not possible or (is_cast and all(site.nodes[0].kind != "widened" for site in possible)):
        return None
    further = _rounding_at(possible, precision)
    yardstick = inquiry.yardstick_of(further)
    if not yardstick.loudness(inquiry.departure).passes:
        return None
    if is_cast:
        return Narrowing(steps, further, yardstick, [yardstick.errors])
    shown = shown_roundings(inquiry, possible, yardstick)
    loudest = max(possible, key=lambda site: float((errors[site] / yardstick.deviation).nan_to_num(0, 0, 0).norm()))
    return Narrowing(
        [*steps, "intermediates"],
        further,
        yardstick,
        [yardstick.errors, *(errors[site] for site in possible)],
        shown or [loudest],
        bool(shown),
    )


def _replayed(inquiry: OutputInquiry, sites: list[Site], dtype: torch.dtype) -> list[Site]:
    """A few values whose rounding gives the output, as it does if the kernel computes as the reference does."""
    yardstick, chosen = inquiry.yardstick, list[Site]()
    candidates, misfit = [site for site in sites if not site.is_inside], yardstick.misfit(inquiry.departure)

    def with_rounding_of(more: Site) -> Departure:
        together = Site(tuple(node for site in (*chosen, more) for node in site.nodes))
        return inquiry.departure.beside(inquiry.value_of(_rounded_at(inquiry.node, together, dtype)))

    while candidates and len(chosen) < _MOST_REPLAYED:
        misfits = {site: yardstick.misfit(with_rounding_of(site)) for site in candidates}
        best = min(candidates, key=misfits.__getitem__)
        departure = with_rounding_of(best)
        if not misfits[best] < misfit:
            break
        chosen.append(best)
        if gives_nearly_all_bits(inquiry, departure):
            further = inquiry.yardstick_of(_rounding_at(chosen, inquiry.precision))
            return chosen if further.worst_element(departure) <= 1 else []
        candidates, misfit = [site for site in candidates if site is not best and misfits[site] < misfit], misfits[best]
    return []


def can_confirm_a_replay(inquiry: OutputInquiry) -> bool:
    """If few elements are misrounded, a replay could give them by chance."""
    return int(inquiry.departure.misrounded.sum()) >= thresholds.ESTABLISHED


def gives_nearly_all_bits(inquiry: OutputInquiry, from_replay: Departure) -> bool:
    """A value that lies at a rounding boundary may go either way, so a few elements may still be off."""
    most_misses = thresholds.RARE * int(inquiry.departure.misrounded.sum())
    return can_confirm_a_replay(inquiry) and int(from_replay.misrounded.sum()) <= most_misses


def _rounding_at(sites: list[Site], precision: Precision) -> Precision:
    further = [node for site in sites if not site.is_inside for node in site.nodes]
    inside = [node for site in sites if site.is_inside for node in site.nodes]
    return replace(precision, further=precision.further.union(further), inside=precision.inside.union(inside))


def hidden_narrowing(inquiry: OutputInquiry) -> list[Narrowing]:
    """For an output that is as quiet as a legal kernel's. Its error may still follow the rounding of some value."""
    dtype = inquiry.precision.inputs
    if dtype is None:
        return []
    users = users_of(inquiry.steps)
    sites = [site for site in sites_of(inquiry, dtype) if not any(_is_multiplied(node, users) for node in site.nodes)]
    shown = shown_roundings(inquiry, sites, inquiry.yardstick)
    if not shown:
        return []
    further = _rounding_at(shown, inquiry.precision)
    yardstick = inquiry.yardstick_of(further)
    return [Narrowing(["intermediates"], further, yardstick, [yardstick.errors], shown, is_shown=True)]


def shown_roundings(inquiry: OutputInquiry, sites: list[Site], yardstick: Yardstick) -> list[Site]:
    """Those whose own rounding errors are in the output, the clearest first. One that adds nothing is left out."""
    dtype, departure = inquiry.precision.inputs, inquiry.departure
    assert dtype
    sites = [site for site in sites if not site.is_inside]
    effects = {site: inquiry.value_of(_rounded_at(inquiry.node, site, dtype)) - departure.exact for site in sites}
    shown: list[Site] = []
    while effects:
        leans = {site: yardstick.lean(departure, effect) for site, effect in effects.items()}
        site = max(leans, key=lambda each: float(leans[each].times))
        if leans[site].times <= 1 or leans[site].slope < thresholds.FULL_SIZE[0]:
            break
        shown.append(site)
        departure = departure.beside(departure.exact + effects.pop(site))
    return shown


def sites_of(inquiry: OutputInquiry, dtype: torch.dtype, with_inputs: bool = False) -> list[Site]:
    """The values that the reference keeps wider than that format."""
    last, users = last_roundings([inquiry.node]), users_of(inquiry.steps)
    sites: dict[tuple[object, bool], list[Node]] = {}
    for node in inquiry.steps:
        step = (node.line, node.op, node.shape, tuple(each.kind for each in node.inputs))
        is_made = (computes(node) and not gives_several(node)) or (node.kind == "getitem" and node.is_float)
        is_input = with_inputs and node.kind == "widened"
        is_made &= node not in inquiry.precision.further
        if (is_made or is_input) and node.bits > significant_bits(dtype) and (with_inputs or node not in last):
            sites.setdefault((step, False), []).append(node)
        if is_compound(node) or node.kind in SOFTMAXES or (node.kind in PRODUCTS and _is_scaled(node, users)):
            sites.setdefault((step, True), []).append(node)
    return [Site(tuple(nodes), is_inside) for (_, is_inside), nodes in sites.items()]


def _rounded_at(output: Node, site: Site, dtype: torch.dtype, luck: Luck | None = None) -> Node:
    """With no `luck`, the rounding is just that of a kernel which has these very values."""
    nodes = set(site.nodes)

    def edit(old: Node, node: Node) -> Node:
        if old not in nodes:
            return node
        if luck and site.is_inside:
            return rounded_inside(node, dtype, luck)
        return node.then(rounded, dtype, luck.scale(site) if luck else 1.0, 1)

    return edited([output], edit)[0]


def _is_scaled(product: Node, users: dict[Node, list[Node]]) -> bool:
    """By a constant, which a kernel may put into one factor first, and round that. Some do so with attention's q."""
    return any(
        (user.kind in ("mul", "div") and len(user.inputs) == 1)
        or (user.kind in REARRANGING and _is_scaled(user, users))
        for user in users[product]
    )


def _is_beyond_all_steps(inquiry: OutputInquiry, rounds_scalars: bool) -> bool:
    """This spares a plainly wrong output the trial of each step by itself."""
    dtype = inquiry.precision.inputs or torch.bfloat16
    precision = replace(inquiry.precision, inputs=dtype, terms_in_partial=1, rounds_scalars=rounds_scalars)
    everywhere = _rounding_at(sites_of(inquiry, dtype, with_inputs=True), precision)
    return inquiry.yardstick_of(everywhere).loudness(inquiry.departure).times > thresholds.BEYOND_ALL_STEPS


def _is_multiplied(node: Node, users: dict[Node, list[Node]]) -> bool:
    """Whether a product takes the value or a multiple of it, or the reference rounds it. Any kernel may round it."""
    return any(
        user.kind in PRODUCTS
        or is_summed_product(user)
        or (user.rounds and user.kind in REARRANGING)
        or (user.kind in REARRANGING | {"mul", "div", "where", "masked_fill"} and _is_multiplied(user, users))
        for user in users[node]
    )
