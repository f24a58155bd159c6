"""The Python interface. It takes NumPy arrays, or torch, CuPy or JAX tensors on any device."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from gemmrepro.checking.examine import Examined, examine
from gemmrepro.checking.given import DESCRIPTIONS, array_of, from_keywords, read_ignore
from gemmrepro.checking.matching_wording import describe_match
from gemmrepro.checking.replaying import replay_given
from gemmrepro.checking.wording import as_failure, describe
from gemmrepro.core.formats import Array
from gemmrepro.core.pytorch import unless_device_is_full
from gemmrepro.errors import InputError, missing_dependency
from gemmrepro.judge.judgement import Judgement
from gemmrepro.judge.passing import decide
from gemmrepro.judge.steps import read_allow
from gemmrepro.products.judging.deferred import MOST_ON_DEVICE, private_copy
from gemmrepro.products.operands import OPERAND_NAMES

if TYPE_CHECKING:
    from gemmrepro.models.comparing.difference import Difference
    from gemmrepro.models.comparing.runs import Source
    from gemmrepro.models.invariance import Invariance
    from gemmrepro.models.recorder import Recorder
    from gemmrepro.models.seen import References


def check(
    a: Any = None,
    b: Any = None,
    out: Any = None,
    *,
    allow: str | Iterable[str] | None = None,
    dtype: Any = None,
    out_dtype: Any = None,
    as_given: bool = False,
    ignore: str | Iterable[str] = (),
    **operands: Any,
) -> Judgement:
    """Judge `out` as `scale_out * activation(alpha * A @ B + beta * c + bias)`.

    `A` is `(a - zero_a) * scale_a + shift_a`, and `B` likewise. `operands` are those of these terms that the call had,
    and `block_a`, `block_b`, `group_ends`, `packing` and `swizzled`. Tensors may also have the names that they have in
    checkpoints, such as `weight` and `weight_scale`. `out` may be a function, which is called with the tensors.

    `allow` lists the narrow steps that the kernel may take, and the judgement's `permitted` says if it kept to them.
    `dtype` and `out_dtype` name the call's formats, where the tensors have been converted since. `as_given` rules out
    any other reading of the tensors, as `allow` does and as a function for `out` does. A tensor under an unknown name
    makes the verdict inconclusive, unless `ignore` lists it as no part of the product.
    """
    steps = None if allow is None else read_allow(allow)
    options = {"dtype": dtype, "out_dtype": out_dtype, "as_given": as_given, "ignore": ignore}
    return _examine(a, b, out, operands, allow=steps, strict=False, **options).judgement


def assert_correct(
    a: Any = None,
    b: Any = None,
    out: Any = None,
    *,
    allow: str | Iterable[str] | None = None,
    strict: bool = False,
    save_case: str | Path | None = None,
    dtype: Any = None,
    out_dtype: Any = None,
    as_given: bool = False,
    ignore: str | Iterable[str] = (),
    **operands: Any,
) -> Judgement:
    """Like `check`, but raise AssertionError unless the output passes.

    With `allow`, those steps must account for the error. With `strict`, only `rounding` passes. A failure is written as
    a case in the folder `save_case`; if `out` is a function, that case runs it.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line
    steps = None if allow is None else read_allow(allow)
    options = {"dtype": dtype, "out_dtype": out_dtype, "as_given": as_given, "ignore": ignore}
    examined = _examine(a, b, out, operands, allow=steps, strict=strict, **options)
    if examined.decision == "pass":
        return examined.judgement
    message = describe(examined, is_saved=save_case is not None)
    if save_case is not None:
        examined = examined.on_host()
        # A case holds the unpacked operands under our names, so it can only call a function that takes those.
        takes_operands = examined.is_as_held and operands.keys() <= {*OPERAND_NAMES, *DESCRIPTIONS}
        function = out if callable(out) and takes_operands else None
        if function and examined.operands.activation and not _takes(function, "activation"):
            function = None
        a, b = (a, b) if takes_operands else (examined.operands.a, examined.operands.b)

        def save(cases: ModuleType) -> Any:
            examined.require_whole_call()
            return cases.save_failure(Path(save_case), examined, a, b, function, steps)

        message += _saved(save)
    raise AssertionError(as_failure(examined.judgement, message))


def match(
    actual: Any,
    reference: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    gradients: bool = False,
    allow: str | Iterable[str] | None = None,
) -> Judgement:
    """Judge a kernel against `reference(*args, **kwargs)`, which is ordinary PyTorch.

    `actual` is the kernel's result, or the kernel, which is then called with copies of the arguments. With `gradients`
    it must be the kernel, and the gradients of all floating-point arguments are judged too. `allow` lists the narrow
    steps that it may take. The judgement's `outputs` has one for each tensor.
    """
    from gemmrepro.checking.matching import match_given  # imports torch

    return match_given(actual, reference, args, kwargs, gradients, [] if allow is None else read_allow(allow)).judgement


def assert_matches(
    actual: Any,
    reference: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    gradients: bool = False,
    allow: str | Iterable[str] | None = None,
    save_case: str | Path | None = None,
) -> Judgement:
    """Like `match`, but raise AssertionError unless every output passes.

    A failure is written as a case in the folder `save_case`; if `actual` is a function, that case runs it.
    """
    __tracebackhide__ = True
    from gemmrepro.checking.matching import match_given  # imports torch

    steps = [] if allow is None else read_allow(allow)
    matched = match_given(actual, reference, args, kwargs, gradients, steps)
    judgement, call = matched.judgement, matched.invocation
    if decide(judgement.verdict, judgement.permitted) == "pass":
        return judgement
    message = describe_match(judgement, steps, "python", is_saved=save_case is not None)
    if save_case is not None:
        saved = (reference, call.args, call.kwargs, matched.actual, actual if callable(actual) else None)
        message += _saved(lambda cases: cases.save_mismatch(Path(save_case), *saved, gradients=gradients, allow=steps))
    raise AssertionError(as_failure(judgement, message))


def replay(a: Any = None, b: Any = None, plan: str = "", *, dtype: Any = None, **operands: Any) -> Array:
    """The output that a GPU following `plan` would give, bit for bit, as a NumPy array. The rest is as for `check`."""
    if not isinstance(plan, str) or not plan:
        raise TypeError("`plan` must be text, such as a judgement's `replay.plan`")
    given = from_keywords(operands | {"a": a, "b": b}, "a", "b")
    if given.unused:
        raise TypeError(
            f"unexpected argument {min(given.unused)!r}; a plan computes only the product that `check` judges"
        )
    return replay_given(given.on_host(), plan, _format_name(dtype))


def capture(
    save_cases: str | Path | None = None,
    *,
    linear: Iterable[type] = (),
    references: "References | None" = None,
    calls: int | None = None,
) -> "Recorder":
    """A context manager that judges every operator of the PyTorch code inside it, on that operator's own inputs.

    Suspects are written as cases in the folder `save_cases`. `linear` names module classes that compute
    `x @ weight.T + bias` with kernels of their own. `references` gives any other such class a `forward` in plain
    PyTorch. With `calls`, only so many of the like calls from one module are judged.
    """
    from gemmrepro.models.recorder import Recorder  # imports torch

    return Recorder(
        None if save_cases is None else Path(save_cases), _save_draft, tuple(linear), references or {}, calls
    )


def compare(
    left: "Source",
    right: "Source",
    *,
    samples: Iterable[int] | None = None,
    linear: Iterable[type] = (),
    references: "References | None" = None,
) -> "Difference":
    """Find out whether two runs of a PyTorch model differ only by rounding, and if not, which module is to blame.

    Each run is a function of no arguments, which is called once, or a capture, or the file that one was saved to. If
    one run has a larger batch, the other's samples are its first ones, or those at the places that `samples` lists.
    `linear` and `references` are as for `capture`.
    """
    from gemmrepro.models.comparing.runs import compare_runs  # imports torch

    return compare_runs(left, right, samples, tuple(linear), references or {}, _save_draft)


def batch_invariance(
    kernel: Callable[..., Any], a: Any, b: Any, *, sizes: Iterable[int] | None = None, **operands: Any
) -> "Invariance":
    """Find the ranges of M in which `kernel(a[:M], b, **operands)` gives a row the same bits.

    It tries every M up to the rows of the torch tensor `a`, or those in `sizes`. If they do not all agree, it looks
    for a setting of PyTorch's under which they do.
    """
    from gemmrepro.models.invariance import find_invariance  # imports torch

    if unexpected := operands.keys() - {*OPERAND_NAMES, *DESCRIPTIONS}:
        raise TypeError(f"unexpected argument {min(unexpected)!r}")
    given = {name: x for name, x in operands.items() if x is not None} | {"a": a, "b": b}
    return find_invariance(lambda a, b, **others: _call(kernel, a, b, others), given, sizes)


def _case_writers() -> ModuleType:
    """Imported only when a case is written: the case model is slow to import, and a light install cannot import it."""
    try:
        from gemmrepro.pipeline.cases import failures
    except ModuleNotFoundError as error:
        raise missing_dependency("writing a case", error) from None
    return failures


def _saved(save: Callable[[ModuleType], Any]) -> str:
    """The last line of a failure's message. That failure matters more than any in writing its case."""
    try:
        return f"\nWrote {save(_case_writers())}"
    except (InputError, OSError) as error:
        return f"\nNo case was written: {error}"


def _save_draft(*arguments: Any) -> Path:
    return Path(_case_writers().write_case(*arguments))


def _examine(
    a: Any, b: Any, out: Any, operands: dict[str, Any], *, dtype: Any, out_dtype: Any, ignore: Any, **options: Any
) -> Examined:
    """`options` are those of `examine`."""
    options |= {"dtype": _format_name(dtype), "out_dtype": _format_name(out_dtype), "lazily": True}
    if callable(out):
        given = from_keywords(operands | {"a": a, "b": b}, "a", "b", ignore=read_ignore(ignore))
        # The function may write into `c`, or spoil its inputs.
        are_small = sum(x.nbytes for x in given.roles.values()) <= MOST_ON_DEVICE
        roles = {name: private_copy(x, stays_in_place=are_small) for name, x in given.roles.items()}
        given = replace(given, roles=roles | {"out": array_of("out", _call(out, a, b, operands))})
        options["as_given"] = True  # nothing was saved, so there can be no slip in saving
    else:
        given = from_keywords(operands | {"a": a, "b": b, "out": out}, "a", "b", "out", ignore=read_ignore(ignore))
    with unless_device_is_full():
        return examine(given, **options)
    return examine(given.on_host(), **options)


def _call(function: Callable[..., Any], a: Any, b: Any, operands: dict[str, Any]) -> Any:
    """A kernel often has its blocks and its activation built in, so it gets only the settings that it takes."""
    given = {name: value for name, value in operands.items() if value is not None}
    keywords = {name: value for name, value in given.items() if name not in DESCRIPTIONS or _takes(function, name)}
    return function(*(matrix for matrix in (a, b) if matrix is not None), **keywords)


def _takes(function: Callable[..., Any], name: str) -> bool:
    try:
        inspect.signature(function).bind_partial(**{name: None})
    except (TypeError, ValueError):  # the second for a built-in function, which has no signature
        return False
    return True


def _format_name(dtype: Any) -> str | None:
    return None if dtype is None else str(getattr(dtype, "__name__", dtype))
