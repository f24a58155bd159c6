"""A suspect call as a case. Its tensors are copied at once, since the model goes on, and it can be written later."""

import copy
import hashlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from gemmrepro import atomic
from gemmrepro.core.formats import FORMATS, canonical
from gemmrepro.core.pytorch import to_array
from gemmrepro.errors import InputError
from gemmrepro.models.operators import kind_of, named_arguments
from gemmrepro.models.product.judging import case_name, draft_of
from gemmrepro.models.seen import SeenOperator, SeenProduct
from gemmrepro.products.case_draft import CaseDraft, WriteDraft
from gemmrepro.references.call import ReferenceCall, Slot
from gemmrepro.references.calling import mapped

CaseWriter = Callable[[Path], Path]  # writes into that folder, and returns the case's path


def product_case(call: SeenProduct, write_draft: WriteDraft) -> CaseWriter:
    draft = copy.deepcopy(draft_of(call))
    return lambda folder: write_draft(folder, draft)


def operator_case(call: SeenOperator, write_draft: WriteDraft) -> CaseWriter:
    """The case has a Python file beside it, in which the operator is both the kernel and its own reference."""
    if call.func is None:
        raise InputError("a case cannot hold a module or a compiled graph; test it with `assert_matches`")
    tensors: dict[str, torch.Tensor] = {}

    def parameter(tensor: torch.Tensor) -> _Name:
        tensors[f"x{len(tensors)}"] = tensor
        return _Name(f"x{len(tensors) - 1}")

    args, kwargs = mapped(mapped((call.args, call.kwargs), parameter), lambda _: _Name("x0.device"), torch.device)
    spelled = ", ".join([*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())])
    source = _source(call, list(tensors), spelled).encode()
    outputs = {f"out[{place}]": tensor for place, tensor in enumerate(call.outputs.values())}
    described = _described(tensors, outputs)
    name = case_name(call.place.module, call.name)
    file = f"{name.replace('-', '_')}_{hashlib.sha256(source).hexdigest()[:8]}.py"
    allowed = list(call.allowed)
    kernel = {"backend": "python", "file": file, "function": "kernel", "framework": "torch", "permitted": allowed}
    kernel |= {} if any(x.is_cuda for x in outputs.values()) else {"device": "cpu"}
    draft = CaseDraft(
        file_name=f"{name}.yaml",
        title=f"{call.name} in {call.place.module or 'a model'}, as captured",
        call=described,
        outputs={"captured": described.join([np.array(to_array(x)) for x in outputs.values()])},
        implementations={"torch": kernel},
        allow=allowed,
        fields={"reference": {"file": file, "function": "reference"}, "symptom": {"of": "torch"}},
    )

    def write(folder: Path) -> Path:
        atomic.write_bytes(folder / file, source)
        return write_draft(folder, draft)

    return write


class _Name(str):
    def __repr__(self) -> str:
        return str(self)


def _source(call: SeenOperator, parameters: list[str], arguments: str) -> str:
    kind, operator, signature = kind_of(call.func), f"torch.ops.{call.func}", ", ".join(parameters)
    if call.reference is not call.func and not (kind.is_fused_attention and len(call.outputs) == 1):
        raise InputError(f"{call.name} is not its own reference; write a case of it with `assert_matches`")
    picked = ", ".join(call.outputs)
    kernel = [f"out = {operator}({arguments})", f"return [{picked}]"]
    if kind.writes:
        kernel.insert(0, f"{signature}, = (x.clone() for x in ({signature},))")
    reference = [f"return kernel({signature})"]
    if kind.is_fused_attention:
        given = named_arguments(call.func, call.args, call.kwargs)
        options = f"is_causal={given['is_causal']}, scale={given['scale']}, enable_gqa=True"
        reference = [f"return [torch.nn.functional.scaled_dot_product_attention({signature}, {options})]"]
    functions = [
        "\n    ".join([f"def {name}({signature}):", *body])
        for name, body in (("kernel", kernel), ("reference", reference))
    ]
    return "\n\n\n".join(["from math import inf, nan\n\nimport torch", *functions]) + "\n"


def _described(tensors: dict[str, torch.Tensor], outputs: dict[str, torch.Tensor]) -> ReferenceCall:
    """The arguments keep their strides if they are dense, since libraries choose a kernel by those."""
    axes: dict[int, str] = {}  # by size

    def slot(name: str, tensor: torch.Tensor) -> Slot:
        own = tuple(axes.setdefault(size, f"n{len(axes)}") for size in tensor.shape)
        return Slot(name, own, canonical(str(tensor.dtype), FORMATS))

    arguments = [
        replace(slot(name, x), strides=torch.empty_like(x, device="meta").stride()) for name, x in tensors.items()
    ]
    results = [slot(name, x) for name, x in outputs.items()]
    call = ReferenceCall({axis: size for size, axis in axes.items()}, tuple(arguments), tuple(results), {}, False)
    return call.with_values({name: np.array(to_array(x)) for name, x in tensors.items()})
