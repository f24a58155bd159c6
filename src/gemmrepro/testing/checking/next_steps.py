"""What the user can do about a verdict, in sentences."""

from gemmrepro.judge.judgement import Reason
from gemmrepro.judge.wording import sentence
from gemmrepro.operation.formats import name_of
from gemmrepro.simulation.plan import HALF_FORMATS
from gemmrepro.testing.checking.advice import is_note, note, option
from gemmrepro.testing.checking.examine import Examined

_MATMUL_FLAGS = "torch.backends.cuda.matmul"


def next_steps(examined: Examined, strict: bool, is_saved: bool) -> list[str]:
    """Doubts about the tensors come first, since the verdict changes if one of them is right."""
    judgement = examined.judgement
    notes = [note(reason, examined.spelling) for reason in judgement.reasons if is_note(reason)]
    steps = [each.to_do for each in notes if each.to_do]
    if judgement.verdict == "defect":
        steps += _where_to_look(examined)
        if not is_saved:
            save_case = option("save_case", "DIR", examined.spelling)
            steps.append(f"To report it, give {save_case}, which saves the product as a case that others can run.")
    if judgement.verdict == "reduced-precision":
        steps += _about_narrow_steps(examined, strict)
    if judgement.verdict == "inconclusive":
        steps += _about_a_doubt(examined)
    return steps


def _where_to_look(examined: Examined) -> list[str]:
    where, operands = examined.judgement.where, examined.operands
    rows, columns = examined.out.shape[-2:]
    k_ranges = where.get("k", [])
    # Each group has an end of its own along K.
    is_tail = len(k_ranges) == 1 and k_ranges[0][1] == operands.a.shape[-1] - 1 and operands.group_ends is None
    whole = {"rows": [[0, rows - 1]], "columns": [[0, columns - 1]]}
    is_confined = any(where.get(axis, everything) != everything for axis, everything in whole.items())

    if is_tail:
        return ["Look at how the kernel handles the end of K."]
    if k_ranges:
        return ["Look at how the kernel handles those k."]
    return ["Look at how the kernel handles that part of the output."] if is_confined else []


def _about_narrow_steps(examined: Examined, strict: bool) -> list[str]:
    judgement = examined.judgement
    if judgement.permitted and examined.passes(strict):
        return []
    steps = []
    if judgement.permitted is None and judgement.explanations:
        allow = option("allow", ",".join(judgement.explanations[0]), examined.spelling)
        instead = f" in place of {option('strict', 'True', examined.spelling)}" if strict else ""
        steps.append(f"If that step is meant, give {allow}{instead}, so that any other step fails.")
    out_format = name_of(examined.out.dtype)
    if "tf32" in judgement.narrow:
        steps.append(f'To turn TF32 off, set {_MATMUL_FLAGS}.allow_tf32 = False, or input_precision="ieee" in Triton.')
    if "partials" in judgement.narrow and out_format in HALF_FORMATS:
        flag = f"{_MATMUL_FLAGS}.allow_{out_format}_reduced_precision_reduction"
        steps.append(f"To forbid narrow partial sums in PyTorch's own kernels, set {flag} = False.")
    return steps


def _about_a_doubt(examined: Examined) -> list[str]:
    judgement = examined.judgement
    if Reason("probe") in judgement.reasons:
        return [sentence(Reason("probe"))]
    if judgement.explanations:  # only a rare kernel errs so much
        return [f"To allow it, give {option('allow', ','.join(judgement.explanations[0]), examined.spelling)}."]
    return []
