"""The sentences for what is found against a reference function. wording.py has the others, and the rules for all."""

from collections.abc import Callable, Sequence
from typing import Any

Ranges = Sequence[Sequence[int]]  # each is [first, last]
Step = dict[str, Any]  # an operator, and the line of the reference that calls it

_SHOWN_RANGES = 4
_SHOWN_STEPS = 3
_OPERATORS = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot"), "product"),
    "mul": "multiplication",
    "div": "division",
    "add": "addition",
    "sub": "subtraction",
    "pow": "power",
    "exp": "exponential",
    "cumsum": "running sum",
    "safe_softmax": "softmax",
    "masked_fill": "mask",
    "where": "mask",
    "reshape": "sharing of heads",
}
_UNFOLLOWED = {
    "unknown": "whose arithmetic is not known here",
    "no-fp64": "which cannot be run in fp64",
    "too-large": "which is too large to run in fp64 on this device",
    "random": "which draws random numbers. Draw them outside, and give them to the reference as an argument",
    "fused": "which is a fused kernel itself. Write it out in plain operators",
    "reads-bits": "to read the bits of a value that it has computed",
    "leaves-pytorch": "so it computes outside PyTorch, where it cannot be followed",
    "unwritten": "and no operator fills all of that memory. It may call a kernel of its own",
}
_BLIND = (
    "Libraries differ there: FlashAttention, flex attention and SDPA give zeros, a plain softmax gives NaN, and a "
    "finite mask gives the mean of v. The LSE is +inf in FlashAttention 2, and -inf in 3."
)
_FORMATS_BY_BITS = {8: "bf16", 11: "fp16", 24: "fp32"}
_PADDINGS = {"circular": "wraps around", "reflect": "reflects the input", "replicate": "repeats the input's edge"}
_PARTNERS = {"neighbours": "its neighbour", "halves": "its like in the other half"}
_WINDOWS = "a window of w has w + 1 keys in FlashAttention, FlashInfer and JAX, and w keys in cuDNN and vLLM"
_ALIGNMENTS = "PyTorch and JAX line it up with the first key, and FlashAttention, FlashInfer and vLLM with the last"
# `s` and `es` end a verb whose subject is one query.
_OTHER_KEYS = {
    "one-later": "{Who} also see{s} the key after the last that is allowed.",
    "one-earlier": "{Who} also see{s} the key {window} places back, so the window is one key too wide: it has {wider} "
    "keys, and the reference's has {window}. That is another convention: " + _WINDOWS + ".",
    "not-latest": "{Who} miss{es} the last key that is allowed.",
    "not-earliest": "{Who} miss{es} the first key that is allowed, so a window is one key too narrow. "
    "That is another convention: " + _WINDOWS + ".",
    "first-key": "The kernel lines its causal mask up with the first key (top left), and the reference with the last "
    "(bottom right). That is another convention: " + _ALIGNMENTS + ".",
    "last-key": "The kernel lines its causal mask up with the last key (bottom right), and the reference with the "
    "first (top left). That is another convention: " + _ALIGNMENTS + ".",
    "no-mask": "The mask is not applied, so {who} see{s} every key.",
    "mask": "One mask is not applied, so {who} see{s} keys that it hides.",
    "no-window": "The window is not applied, so {who} see{s} all earlier keys.",
    "not-causal": "The mask does not hide later keys, so {who} see{s} them all.",
    "causal": "The kernel applies a causal mask, so {who} miss{es} the later keys.",
    "lost": "{Who} miss{es} {keys}, of {count}.",
}


def spell_ranges(ranges: Ranges, most: int = _SHOWN_RANGES) -> str:
    """Such as "3, 16 to 31 and 2 more ranges"."""
    shown = ", ".join(str(first) if first == last else f"{first} to {last}" for first, last in ranges[:most])
    hidden = len(ranges) - most
    if hidden <= 0:
        return shown
    return f"{shown} and {hidden} more {'range' if hidden == 1 else 'ranges'}"


def _some(one: str, several: str, ranges: Ranges) -> str:
    is_one = len(ranges) == 1 and ranges[0][0] == ranges[0][1]
    return f"{one if is_one else several} {spell_ranges(ranges)}"


def _step(step: Step) -> str:
    """Such as "the sum in line 12 of test_norm.py (`total = x.sum(-1)`)"."""
    what = f"the {_OPERATORS.get(step['operator'], step['operator'])}"
    if "line" not in step:
        return f"{what} in the reference"
    place = f"{'the backward pass of ' * step.get('backward', False)}line {step['line']} of {step['file']}"
    return f"{what} in {place}" + (f" (`{step['code']}`)" if step.get("code") else "")


def _quoted(names: list[str]) -> str:
    return " and ".join(f"`{name}`" for name in names)


def _sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."


def _other_constant(step: Step, value: float, used: float, neutral: float | None) -> str:
    left_out = ", as if it left that step out" if used == neutral else ""
    digits = 4 if f"{value:.4g}" != f"{used:.4g}" else 9
    own, other = (f"{float(f'{each:.{digits}g}'):.9g}" for each in (value, used))  # 10000, and not 1e+04
    return _sentence(f"{_step(step)} has the constant {own}, but the kernel uses {other}{left_out}")


def _other_keys(
    how: str, step: Step, queries: Ranges, keys: Ranges, window: int, lengths: list[int], **first: Any
) -> str:
    """`first` is the first query that is wrong, with its `extra` and `missed` keys."""
    who = _some("query", "queries", queries)
    is_one = who.startswith("query")
    grammar = {"who": who, "Who": who.capitalize(), "s": "s" * is_one, "es": "es" * is_one}
    facts = {"window": window, "wider": window + 1, "keys": _some("key", "keys", keys), "count": lengths[1]}
    example = f" For example, query {first['query']} {_sees(first['extra'], first['missed'])}." * (how != "lost")
    return f"{_OTHER_KEYS[how].format(**grammar, **facts)}{example} The kernel departs from {_step(step)}."


def _sees(extra: Ranges, missed: Ranges) -> str:
    verbs = (("also sees", extra), ("misses", missed))
    return " and ".join(f"{verb} {_some('key', 'keys', keys)}" for verb, keys in verbs if keys)


def _keys_seen(row: list[int], extra: Ranges, missed: Ranges, step: Step) -> str:
    return (
        f"In {_step(step)}, the query of the output's row {row} {_sees(extra, missed)}. That gives its output, "
        "which is the worst. Other queries may see other keys."
    )


def _phantom_terms(step: Step, terms: int, is_attention: bool, used: float) -> str:
    total = _step(step) if step["operator"] in ("sum", "mean") else f"the denominator of {_step(step)}"
    things, each = ("keys", "with a score of 0") if is_attention else ("elements", "read as 0")
    effect = ", so every row is too small" if is_attention else ""
    counted = f"{total} counts {used:g} {things} that do not exist, each {each}: it has {terms + used:g} for {terms}"
    return f"{_sentence(counted)} The padding past the end is probably not masked{effect}."


def _rounds_values(steps: list[Step], format: str, is_shown: bool) -> str:
    values = " and of ".join(map(_step, steps[:_SHOWN_STEPS]))
    if is_shown:
        return f"The error follows the rounding to {format} of the result of {values}."
    return f"Rounding the result of {values} would give an error of that size, and so would other values."


def _row_factors(step: Step | None = None, name: str = "") -> str:
    found = "Each row is the right one times a wrong factor of its own."
    if step is None:
        return found
    return f"{found} Each row gets {f'its `{name}`' if name else 'a factor'} from {_step(step)}."


def _elements(count: int, shape: list[int], where: dict[str, Ranges]) -> str:
    size, index = 1, []
    for axis, extent in enumerate(shape):
        ranges, size = where[f"axis {axis}"], size * extent
        if [list(each) for each in ranges] != [[0, extent - 1]]:
            index.append(f"{spell_ranges(ranges)} of axis {axis}")
    return f"The error shows in {count:,} of {size:,} elements{', at ' if index else ''}{' and '.join(index)}."


def _in_output(name: str, others: list[str]) -> str:
    if not others:
        return f"This is about `{name}`."
    listed = ", ".join(f"`{each}`" for each in others)
    return f"This is about `{name}`, and {listed} {'has' if len(others) == 1 else 'have'} the same verdict."


def _shape(sizes_and_format: list[Any]) -> str:
    *sizes, format = sizes_and_format
    return f"{tuple(sizes)} in {format}"


SENTENCES: dict[str, str | Callable[..., str]] = {
    # Outputs that pass, or that have a narrow step.
    "within-noise": "The error is like that of a kernel that rounds only where the reference permits.",
    "rounds-values": _rounds_values,
    "narrow-output": "The output is {got}, which is narrower than the inputs and than the reference's {expected}.",
    # Outputs that cannot be decided.
    "unfollowed": lambda operator, why: (
        f"The reference has no exact value here: it calls {operator}, {_UNFOLLOWED[why]}."
    ),
    "unstable": "On these inputs a rounding can make most of the reference's output NaN or infinite. Try other inputs.",
    "near-tie": (
        "The output differs only where the reference chooses between values that are nearly tied, and a correct kernel "
        "may choose otherwise. Give the reference the kernel's choices, or try other inputs."
    ),
    "reference-is-nan": "The reference gives NaN where the kernel gives a number, so it does not say what is right.",
    # Faults.
    "other-outputs": "The kernel returned {got} tensors, and the reference {expected}.",
    "other-shape": lambda got, expected: (
        f"The output has the shape {_shape(got)}, and the reference's {_shape(expected)}."
    ),
    "stray-special": "Elements are {got} where the exact value is {exact}, and no step of the reference overflows.",
    "blind-queries": lambda queries, got, exact: (
        f"No key is visible to {_some('query', 'queries', queries)}. For that the kernel's values are {got} and the "
        f"reference's are {exact}, which is another convention. {_BLIND}"
    ),
    "other-constant": _other_constant,
    "outside-root": lambda step: _sentence(
        f"the kernel adds the constant of {_step(step)} after the root, not under it"
    ),
    "other-divisor": lambda step, value, used: _sentence(
        f"{_step(step)} divides by {value}, but the kernel by {used:g}"
    ),
    "step-left-out": lambda step: _sentence(f"the kernel leaves out {_step(step)}"),
    "other-function": lambda step, used: _sentence(f"the kernel computes {used} in the place of {_step(step)}"),
    "result-scaled": lambda step, used: _sentence(
        f"the kernel {f'adds {used:.6g} times' if used else 'does not add'} the result of {_step(step)}"
    ),
    "terms-lost": lambda step, lost, terms: _sentence(
        f"the kernel leaves {_some('term', 'terms', [lost])}, of {terms}, out of {_step(step)}"
    ),
    "other-padding": lambda step, mode: _sentence(
        f"{_step(step)} pads with zeros, but the kernel's padding {_PADDINGS[mode]}"
    ),
    "read-as-zero": lambda name, axis, index: (
        f"The kernel leaves out `{name}[{', '.join([*':' * axis, str(index)])}]`, as if it were zero."
    ),
    "read-first": lambda names, axis: (
        f"Along axis {axis} of {_quoted(names)}, the kernel reads index 0 for every index, as if that stride were zero."
    ),
    "read-reversed": lambda names, axis: f"The kernel reads {_quoted(names)} backwards along axis {axis}.",
    "read-shifted": lambda names, axis, by: (
        f"The kernel reads {_quoted(names)} one place too {'late' if by > 0 else 'early'} along axis {axis}."
    ),
    "read-negated": "The kernel takes `{name}` with the other sign.",
    "strides-ignored": lambda name, strides: (
        f"The kernel reads `{name}` as if it were contiguous, though its strides are {tuple(strides)}."
    ),
    "halves-exchanged": "The kernel exchanges the two halves of the last axis of `{name}`.",
    "arguments-exchanged": lambda names: f"The kernel takes `{names[0]}` for `{names[1]}`, and the other way round.",
    "other-pairs": lambda name, how: (
        f"Along the last axis of `{name}`, the kernel pairs each element with {_PARTNERS[how]}, and the reference with "
        f"{_PARTNERS['halves' if how == 'neighbours' else 'neighbours']}. That is another convention: in a rotary "
        "embedding, GPT-J pairs neighbours, and GPT-NeoX and Llama's Hugging Face weights pair halves."
    ),
    "lost-carry": lambda step, tile: _sentence(f"the kernel starts {_step(step)} afresh after every {tile} terms"),
    "holds-argument": "The wrong elements still have the values of `{name}`, as if nothing had been written there.",
    "rows-moved": "The wrong rows are right ones from other places. For example, row {row} has the values of {source}.",
    "read-transposed": "The kernel reads `{name}` with its last two axes exchanged.",
    "read-as": lambda name, bits, held: (
        f"The kernel reads the bytes of `{name}` as {_FORMATS_BY_BITS[bits]}, though they are {_FORMATS_BY_BITS[held]}."
        + (
            " So element i gets about the value of element 2 i + 1, and the second half lies past its end."
            * (bits == 24)
        )
    ),
    "output-scaled": lambda used: (
        "Elements are 1.4427 times the right value. That is another convention: a logarithm to base 2, as the LSE of "
        "FlashInfer's MLA is."
        if abs(used - 1.4427) < 1e-4
        else f"Elements are {used:.7g} times the right value."
    ),
    "row-factors": _row_factors,
    "other-keys": _other_keys,
    "keys-seen": _keys_seen,
    "phantom-terms": _phantom_terms,
    "other-heads": lambda step, group, count: (
        f"Query head h uses the keys and values of head h % {count}, "
        f"but {_step(step)} gives it those of head h // {group}."
    ),
    "stale-values": lambda step, keys, tile: _sentence(
        f"{_some('key', 'keys', keys)} get the values of the keys {tile} places earlier in {_step(step)}, "
        "as from a stale tile"
    ),
    # What is added to a cause.
    "leaves-some": "A little of the error is left after that, which may be rounding.",
    "in-some-rows": "That holds for the rows that are wrong, and the others are right.",
    "rounds-constant": lambda step, format: _sentence(f"the kernel rounds the constant of {_step(step)} to {format}"),
    "in-output": _in_output,
    "elements": _elements,
}
