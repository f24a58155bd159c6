"""The cases that `check`, a failed `assert_correct`, a capture, a comparison and a hunt write."""

import inspect
import os
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gemmrepro.backends.torch import Torch
from gemmrepro.cases.saving import Document, case_path, failure_path, promise, save_product
from gemmrepro.errors import InputError
from gemmrepro.hunting.found import FoundFault
from gemmrepro.hunting.product.operation import HuntedProduct
from gemmrepro.hunting.product.problems import as_laid_out
from gemmrepro.operation.formats import name_of
from gemmrepro.operation.operands import spell_shape
from gemmrepro.operation.tensor_problem import problem_of, storage_of
from gemmrepro.testing.checking.examine import Examined

if TYPE_CHECKING:
    from gemmrepro.testing.capturing.drafts import CaseDraft  # imports torch

_FRAMEWORKS = {"numpy": "numpy", "torch": "torch", "cupy": "cupy", "jax": "jax", "jaxlib": "jax"}
_INTERMITTENT_REPEATS = 100


def save_checked(folder: Path, sides: list[Examined], allow: Collection[str] | None = None) -> Path:
    """With PyTorch's own product beside the outputs, to show what a stock library does with the same inputs."""
    operands = sides[0].operands
    if len({x.out.dtype for x in sides}) > 1:
        raise InputError("these outputs have different formats, and one case can hold only outputs of the same format")
    problem = problem_of(operands, name_of(sides[0].out.dtype), storage_of(operands.a), storage_of(operands.b))
    outputs = dict(zip(["saved"] if len(sides) == 1 else ["first", "second"], (x.out for x in sides), strict=True))
    title = f"{'A saved output' if len(sides) == 1 else 'Two outputs'} of one {problem.dtype} product"
    subject = "saved" if len(sides) == 1 else None
    stock = {"torch": {"backend": "torch"}}
    return save_product(case_path(folder), title, problem, operands, outputs, stock, subject, allow)


def save_failure(
    folder: Path,
    examined: Examined,
    a: Any,
    b: Any,
    function: Callable[..., Any] | None,
    allow: Collection[str] | None = None,
) -> Path:
    """The case runs the function from its own file, so that it follows the user's corrections."""
    framework = _FRAMEWORKS.get(type(a).__module__.partition(".")[0])
    code = function and framework and _implementation(function, framework, str(getattr(a, "device", "")), folder)
    name = function.__name__ if function and code else ""
    problem = problem_of(examined.operands, name_of(examined.out.dtype), storage_of(a), storage_of(b))
    title = f"{name or 'A product'} fails its test on {problem.dtype} inputs"
    implementations = {name.strip("_")[:64]: code | promise(allow)} if code else {}
    outputs = {"saved": examined.out}
    subject = next(iter(implementations), "saved")
    path = failure_path(folder)
    return save_product(path, title, problem, examined.operands, outputs, implementations, subject, allow)


def save_fault(
    folder: Path, fault: FoundFault, product: HuntedProduct, function: Callable[..., Any], device: str
) -> Path:
    """The smallest call of a fault that `gemmrepro.hunt` found."""
    point = fault.smallest
    call, allow = product.call(point), product.allowed(point)
    problem, operands = as_laid_out(point, call), call.operands()
    arguments = {name: point[name] for name in product.space.options}
    outputs = {}
    if fault.output is not None:
        outputs["saved"] = fault.output
        problem = replace(problem, out_dtype=name_of(fault.output.dtype))
    name, implementations = "saved", {}
    code = _implementation(function, "torch", device, folder)
    # A worker tells a function of any activation, and never of the output's format. A hunt does both where they vary.
    lacks_activation = code and problem.activation and "activation" not in inspect.signature(function).parameters
    if lacks_activation or ("out_dtype" in product.space.varied and not point.get("out")):
        code = None
    if code:
        name = function.__name__.strip("_")[:64]
        code |= {"guard_allocations": True} | ({"arguments": arguments} if arguments else {})
        implementations[name] = code | promise(allow)
    elif not outputs:
        raise InputError("that call gave no output to save, and the kernel is no function that a case can call")
    title = f"{name if code else 'A product'} fails at {spell_shape(fault.shape)}"
    fields = fault_fields(name, fault.kind, needs_repeats=fault.needs_repeats)
    path = failure_path(folder)
    return save_product(path, title, problem, operands, outputs, implementations, None, allow, fields)


def save_draft(folder: Path, draft: "CaseDraft") -> Path:
    """A product that `capture` suspects, or the first that differs in `compare`."""
    implementations = {
        name: {"backend": "torch"} | Torch(**options).model_dump(mode="json", exclude_defaults=True)
        for name, options in draft.torch_calls.items()
    }
    path = folder / f"{draft.name}.yaml"
    return save_product(
        path, draft.title, draft.call, draft.call.operands(), draft.outputs, implementations, draft.subject
    )


def fault_fields(implementation: str, kind: str, *, needs_repeats: bool) -> Document:
    """What a case says of a fault of that kind."""
    gives_no_output = kind in ("raises", "crash", "hang", "misshapen")  # each gives a `failed` row
    symptom = {"of": implementation} | ({"crash": True} if gives_no_output else {})
    return {"symptom": symptom} | ({"repeats": _INTERMITTENT_REPEATS} if needs_repeats else {})


def _implementation(function: Callable[..., Any], framework: str, device: str, folder: Path) -> Document | None:
    """None unless a worker can get the function by importing its file."""
    module = inspect.getmodule(function)
    file = Path(getattr(module, "__file__", None) or "")
    if file.suffix != ".py" or getattr(module, getattr(function, "__name__", ""), None) is not function:
        return None
    if module and module.__name__ == "__main__" and "__main__" not in file.read_text(encoding="utf-8"):
        return None  # importing it would run the whole script again
    code = {"backend": "python", "file": os.path.relpath(file, folder.resolve()), "function": function.__name__}
    on_cpu = "cpu" in device.lower() and framework != "numpy"
    return code | {"framework": framework} | ({"device": "cpu"} if on_cpu else {})
