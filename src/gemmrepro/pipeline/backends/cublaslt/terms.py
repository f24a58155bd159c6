"""A call of cuBLASLt, and each of its options, in cuBLASLt's own terms."""

from typing import TYPE_CHECKING

from gemmrepro.pipeline.backends.cublaslt.names import ALL_SCHEMES, SCHEME_NAMES, STAGES, TILES
from gemmrepro.pipeline.backends.cublaslt.scales import has_scale_tensors, scale_mode
from gemmrepro.pipeline.backends.description import (
    CallDescription,
    Change,
    Detail,
    assignments,
    by,
    placement,
    plain_operand,
    size_in_words,
)
from gemmrepro.pipeline.backends.nvidia_terms import (
    arithmetic,
    compute_type_change,
    data_type,
    scalars,
    sizes,
    transposition,
)
from gemmrepro.products.call import Problem
from gemmrepro.products.operands import Side
from gemmrepro.products.simulation.architectures import FP8

if TYPE_CHECKING:
    from gemmrepro.pipeline.backends.cublaslt import CublasLt

_HEURISTIC = "cublasLtMatmulAlgoGetHeuristic"
_MASK = "CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK"
_MOST_WORKSPACE = "CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES"
# An option that forces part of the algorithm: the attribute that it sets.
_ATTRIBUTES = {
    "tile": "CUBLASLT_ALGO_CONFIG_TILE_ID",
    "stages": "CUBLASLT_ALGO_CONFIG_STAGES_ID",
    "split_k": "CUBLASLT_ALGO_CONFIG_SPLITK_NUM",
    "reduction": "CUBLASLT_ALGO_CONFIG_REDUCTION_SCHEME",
}


def describe_call(options: "CublasLt", problem: Problem) -> CallDescription:
    types, swapped = arithmetic(problem, options.math, options.accumulator), options.order == "column"
    factors: dict[str, Side] = {"A": "b", "B": "a"} if swapped else {"A": "a", "B": "b"}
    details = [sizes(problem, swapped)]
    details += [_factor(options, problem, letter, factor) for letter, factor in factors.items()]
    details += _outputs(options, problem)
    details += [Detail("Compute type", types.compute_type), Detail("Scale type", types.scale_type), scalars(problem)]
    if problem.dtype in (*FP8, "e2m1"):
        details += _scales(options, problem, factors)
    details += [Detail("Epilogue", _epilogue(problem)), Detail("Workspace", size_in_words(options.workspace))]
    return CallDescription("cublasLtMatmul", (*details, *_algorithm(options)))


def describe_options(options: "CublasLt", problem: Problem) -> list[Change]:
    types, forced = arithmetic(problem, options.math, options.accumulator), _forced_values(options)
    changes = [
        _workspace_change(options),
        _order_change(options),
        compute_type_change("math", types),
        compute_type_change("accumulator", types),
        Change("fast_accumulation", "Set", _fast_accumulation(options), "on the matmul's descriptor"),
        _choice_change("heuristic", options),
        _choice_change("suggestion", options),
        _reductions_change(options),
    ]
    if options.algorithm is None:
        changes.append(Change("algorithm", "Let cuBLASLt choose the algorithm's ID"))
    else:
        changes.append(Change("algorithm", "Pass", f"algoId = {options.algorithm}", "to cublasLtMatmulAlgoInit"))
    for option, attribute in _ATTRIBUTES.items():
        if option in forced:
            changes.append(Change(option, "Set", f"{attribute} = {forced[option]}", "on the algorithm"))
        else:
            changes.append(Change(option, "Leave", attribute, "as cuBLASLt suggests it"))
    return changes


def _factor(options: "CublasLt", problem: Problem, letter: str, factor: Side) -> Detail:
    rows, columns = problem.shape_of(factor)[-2:]
    # The descriptor has the shape of the matrix as it lies in memory, read in the descriptor's own order.
    stored = (rows, columns) if problem.storage_of(factor).layout == options.order else (columns, rows)
    parts = [data_type(problem.format_of(factor)), by(stored), _order(options), placement(problem, factor)]
    name = f"{letter} (the {'left' if factor == 'a' else 'right'} factor)"
    return Detail(name, ", ".join([*parts, transposition(problem, factor)]))


def _outputs(options: "CublasLt", problem: Problem) -> list[Detail]:
    stored = (problem.m, problem.n) if options.order == "row" else (problem.n, problem.m)
    layout = f"{by(stored)}, {_order(options)}, ld = {problem.n}"
    output = f"{data_type(problem.out_dtype)}, {layout}"
    if problem.out_dtype in FP8:  # there is no 8-bit C
        return [Detail("C", f"{data_type('bf16')}, {layout}"), Detail("D (the output)", output)]
    return [Detail("C and D (the output)", output)]


def _order(options: "CublasLt") -> str:
    return "CUBLASLT_ORDER_ROW" if options.order == "row" else "CUBLASLT_ORDER_COL"


def _scales(options: "CublasLt", problem: Problem, factors: dict[str, Side]) -> list[Detail]:
    details = []
    for letter, factor in factors.items():
        name = f"scale_{factor}"
        value = plain_operand(problem, name) if problem.has(name) else "1.0"
        if has_scale_tensors(problem):
            value = f"{scale_mode(problem, factor)}, from {value}"
        details.append(Detail(f"Scale of {letter}", value))
    if problem.out_dtype in FP8:
        details.append(Detail("Scale of D", str(problem.number("scale_out"))))
    return [*details, Detail("Accumulation", _fast_accumulation(options))]


def _fast_accumulation(options: "CublasLt") -> str:
    return f"CUBLASLT_MATMUL_DESC_FAST_ACCUM = {int(options.fast_accumulation)}"


def _epilogue(problem: Problem) -> str:
    parts = []
    if problem.activation:
        parts.append(problem.activation.removesuffix("-tanh").upper())
    if problem.has_bias:
        parts.append("BIAS")
    return f"CUBLASLT_EPILOGUE_{'_'.join(parts) or 'DEFAULT'}"


def _algorithm(options: "CublasLt") -> list[Detail]:
    if options.is_forced:
        chosen = "any ID that takes these settings" if options.algorithm is None else f"algoId = {options.algorithm}"
        details = [Detail("Algorithm", chosen)]
        if forced := {_ATTRIBUTES[option]: value for option, value in _forced_values(options).items()}:
            details.append(Detail("Forced settings", assignments(forced)))
        if options.split_k is None and options.allowed_reductions is not None:
            details.append(Detail("Allowed reduction schemes", _schemes(options.reduction_mask())))
        return details
    if options.asks_heuristic:
        preferences = {_MOST_WORKSPACE: int(options.workspace), _MASK: _schemes(options.reduction_mask())}
        chosen = f"{_suggestion(options)} from {_HEURISTIC}"
        return [Detail("Algorithm", chosen), Detail("Preferences", assignments(preferences))]
    return [Detail("Algorithm", "NULL")]


def _suggestion(options: "CublasLt") -> str:
    return f"heuristicResultsArray[{(options.suggestion or 1) - 1}].algo"


def _forced_values(options: "CublasLt") -> dict[str, str]:
    """By option. A tile or stages that the case gives as a number stay a number."""
    values = {}
    if options.tile is not None:
        values["tile"] = f"CUBLASLT_MATMUL_TILE_{options.tile}" if options.tile in TILES else str(options.tile)
    if options.stages is not None:
        is_named = options.stages in STAGES
        values["stages"] = f"CUBLASLT_MATMUL_STAGES_{options.stages}" if is_named else str(options.stages)
    if options.split_k is not None:
        values |= {"split_k": str(options.split_k), "reduction": _schemes(options.reduction_mask())}
    return values


def _schemes(mask: int) -> str:
    if mask == ALL_SCHEMES:
        return "CUBLASLT_REDUCTION_SCHEME_MASK"
    names = [name for bit, name in SCHEME_NAMES.items() if mask & bit]
    return " | ".join(names) or "CUBLASLT_REDUCTION_SCHEME_NONE"


def _workspace_change(options: "CublasLt") -> Change:
    size = int(options.workspace)
    if options.asks_heuristic:
        rest = "for the heuristic, and pass the same workspace size to cublasLtMatmul"
        return Change("workspace", "Set", f"{_MOST_WORKSPACE} = {size}", rest)
    rest = f"to cublasLtMatmul, and the same size as {_MOST_WORKSPACE} if you use the heuristic"
    return Change("workspace", "Pass", f"workspaceSizeInBytes = {size}", rest)


def _order_change(options: "CublasLt") -> Change:
    passing = "pass the factors in their own order" if options.order == "row" else "pass the right factor as A"
    return Change("order", "Describe every matrix with", _order(options), f"and {passing}")


def _choice_change(option: str, options: "CublasLt") -> Change:
    if options.is_forced:
        return Change(option, "Pass an algorithm that you configure to", "cublasLtMatmul")
    if options.asks_heuristic:
        return Change(option, "Pass", _suggestion(options), f"from {_HEURISTIC} to cublasLtMatmul")
    return Change(option, "Pass", "algo = NULL", "to cublasLtMatmul")


def _reductions_change(options: "CublasLt") -> Change:
    if options.allowed_reductions is None:
        return Change("allowed_reductions", "Leave", _MASK, "at its default, which allows every scheme")
    setting = f"{_MASK} = {_schemes(options.reduction_mask())}"
    return Change("allowed_reductions", "Set", setting, f"for {_HEURISTIC}, and use the algorithm that it suggests")
