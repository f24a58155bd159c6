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
from gemmrepro.references.outputs import Named

CaseWriter = Callable[[Path], Path]  # writes into that folder, and returns the case's path
_Source = tuple[Named, list[str], list[str]]  # the parameters, and the lines of the kernel and of the reference
_IMPORTS = "from math import inf, nan\n\nimport torch\nfrom torch.nn.attention import SDPBackend, sdpa_kernel"


def product_case(call: SeenProduct, write_draft: WriteDraft) -> CaseWriter:
    draft = copy.deepcopy(draft_of(call))
    return lambda folder: write_draft(folder, draft)


def operator_case(call: SeenOperator, write_draft: WriteDraft) -> CaseWriter:
    """The case has a Python file beside it, with the operator as the kernel, and with its reference."""
    if call.func is None:
        raise InputError("a case cannot hold a module or a compiled graph; test it with `assert_matches`")
    tensors, *bodies = _attention_source(call) if kind_of(call.func).is_fused_attention else _operator_source(call)
    functions = [
        "\n    ".join([f"def {name}({', '.join(tensors)}):", *body])
        for name, body in zip(("kernel", "reference"), bodies, strict=True)
    ]
    source = ("\n\n\n".join([_IMPORTS, *functions]) + "\n").encode()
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


def _operator_source(call: SeenOperator) -> _Source:
    if not call.func._schema.returns:
        raise InputError(f"{call.name} returns nothing, so a case cannot hold it; test it with `assert_matches`")
    tensors: Named = {}

    def parameter(tensor: torch.Tensor) -> _Name:
        tensors[f"x{len(tensors)}"] = tensor
        return _Name(f"x{len(tensors) - 1}")

    args, kwargs = mapped(mapped((call.args, call.kwargs), parameter), lambda _: _Name("x0.device"), torch.device)
    spelled = ", ".join([*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())])
    signature, kernel = ", ".join(tensors), []
    if kind_of(call.func).writes:
        kernel.append(f"{signature}, = (x.clone() for x in ({signature},))")
    if "convolution" in call.name:
        kernel.append(f"torch.backends.cudnn.allow_tf32 = {'tf32' in call.allowed}")
    kernel += [f"out = torch.ops.{call.func}({spelled})", f"return [{', '.join(call.outputs)}]"]
    return tensors, kernel, [f"return kernel({signature})"]


def _attention_source(call: SeenOperator) -> _Source:
    """By way of the public function, since each backend's own operator changes between releases."""
    given = named_arguments(call.func, call.args, call.kwargs)
    tensors = {name: given[name] for name in ("query", "key", "value")}
    options = f"is_causal={given['is_causal']}, scale={given['scale']}"
    if given["query"].shape[-3] != given["key"].shape[-3]:
        options += ", enable_gqa=True"
    if (mask := given.get("attn_mask", given.get("attn_bias"))) is not None:
        tensors["mask"] = mask
    reference = [f"out = torch.nn.functional.scaled_dot_product_attention({', '.join(tensors)}, {options})"]
    if call.name.endswith("_backward"):
        tensors["upstream"] = next(iter(given.values()))
        reference = [
            "query, key, value = (x.detach().requires_grad_() for x in (query, key, value))",
            "with torch.enable_grad():",
            f"    {reference[0]}",
            "out = torch.autograd.grad(out, (query, key, value), upstream)",
            f"return [{', '.join(call.outputs)}]",
        ]
    else:
        reference.append("return [out]")
    backend = call.name.removeprefix("_scaled_dot_product_").partition("_")[0].upper()
    kernel = [f"with sdpa_kernel(SDPBackend.{backend}_ATTENTION):", f"    return reference({', '.join(tensors)})"]
    return tensors, kernel, reference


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
