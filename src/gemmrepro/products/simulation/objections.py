"""Whether a plan can run on a product, and if not, why."""

from gemmrepro.core.formats import FORMATS, is_integer
from gemmrepro.products.operands import SIDES
from gemmrepro.products.product import Product
from gemmrepro.products.simulation.architectures import ARCHITECTURES, STEPS, Method
from gemmrepro.products.simulation.feeding import (
    fed_format,
    has_global_scale,
    has_whole_zero,
    holds_exactly,
    is_quantised,
    scale_block,
    scales_in_epilogue,
    step_of,
)
from gemmrepro.products.simulation.inputs import SPLIT_FORMS
from gemmrepro.products.simulation.plan import Plan

_NO_START = "fuse=start needs floating-point sums that no alpha or scale multiplies"


def objection(plan: Plan, product: Product) -> str:
    """Why the plan does not suit the product, if it does not."""
    given = product.tensors.keys()
    if plan.out.startswith("complex"):
        return "no plan gives a complex output"
    if plan.products and plan.step != "fma":
        return "only the fma step can round its products"
    if plan.scales == "step" and (reason := _scaled_step_objection(plan, product)):
        return reason
    if plan.step == "integer":
        return _integer_objection(plan, product)
    if given & {"shift_a", "shift_b"} and not plan.dequantise:
        return "an operand with a shift must be dequantised first, as with dequantise=bf16"
    if plan.dequantise and not any(is_quantised(product, side) for side in SIDES):
        return "neither a nor b is quantised, so there is nothing to dequantise"
    if plan.alpha == "scale" and not has_global_scale(product):
        return "alpha=scale needs a quantised b with scales, and an alpha that is the same in every row"
    if plan.inputs in SPLIT_FORMS and not product.has_fp32_inputs:
        return f"inputs={plan.inputs} splits fp32 inputs, not {product.format('a')} x {product.format('b')}"
    scaled_last = any(f"scale_{side}" in given and scales_in_epilogue(product, plan, side) for side in SIDES)
    if plan.fuse == "start" and ("alpha" in given or scaled_last):
        return _NO_START
    return _tensor_core_objection(plan, product) if plan.step in STEPS else ""


def _integer_objection(plan: Plan, product: Product) -> str:
    if plan.fuse == "start":
        return _NO_START
    if not all(is_integer(product.tensors[side].dtype) for side in SIDES):
        return "the integer step needs integer a and b"
    if plan.dequantise:
        return "the integer step cannot take dequantised operands"
    if is_all_integer(product, plan):
        return ""
    if product.scaled_along_k or product.tensors.keys() & {"shift_a", "shift_b"}:
        return "the integer step takes no shift, and no scale that varies along k; use the fma step"
    if not all(has_whole_zero(product, side) for side in SIDES):
        return "the integer step needs zero points that are whole numbers"
    return ""


def _tensor_core_objection(plan: Plan, product: Product) -> str:
    steps = STEPS[plan.step]
    fed = {side: fed_format(product, plan, side) for side in SIDES}
    if not all(name in steps for name in fed.values()) or product.accumulator != "fp32":
        takes = ", ".join(steps).replace("tf32", "fp32 with inputs=tf32")
        return f"{plan.step} tensor cores take {takes}, not {fed['a']} x {fed['b']}"
    if steps[fed["a"]] != steps[fed["b"]]:
        return f"no one step takes {fed['a']} with {fed['b']}"
    if plan.block and step_of(product, plan).method != Method.CUT:
        return f"the steps of {plan.step} have a fixed length, so leave out block"
    for side in SIDES:
        is_rounded = plan.inputs or plan.dequantise
        if f"zero_{side}" in product.tensors and not is_rounded and not holds_exactly(fed[side], product, side):
            return f"{fed[side]} cannot hold {side} less its zero point; give dequantise or inputs"
    return ""


def _scaled_step_objection(plan: Plan, product: Product) -> str:
    if plan.step not in ARCHITECTURES or ARCHITECTURES[plan.step].scaled_fp4 is None:
        able = [name for name, row in ARCHITECTURES.items() if row.scaled_fp4]
        return f"only {', '.join(able)} can apply block scales inside its step"
    if plan.inputs or plan.dequantise or plan.block:
        return "scales=step takes the codes as they are stored, so leave out inputs, dequantise and block"

    codes = {fed_format(product, plan, side) for side in SIDES}
    are_codes = all(product.tensors[side].itemsize == 1 for side in SIDES) and codes == {
        product.format(side) for side in SIDES
    }
    has_both = {"scale_a", "scale_b"} <= product.tensors.keys()
    if are_codes and has_both:
        scales = {product.format(f"scale_{side}") for side in SIDES}
        # A scale that does not vary along k has one block, which is all of K.
        block = scale_block(product, plan)
        is_mx = scales == {"e8m0"} and (block % 32 == 0 or block == product.k)
        is_nvfp4 = codes == {"e2m1"} and scales == {"e4m3"} and (block % 16 == 0 or block == product.k)
        if is_mx or is_nvfp4:
            return ""
    return "scales=step needs both operands in an MX format, with blocks of 32 k, or both in NVFP4, with blocks of 16"


def is_all_integer(product: Product, plan: Plan) -> bool:
    return product.is_integral and is_integer(FORMATS[plan.out])
