"""Makes one fused call, and notes what the usual checks say of its outputs."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tensors import to_array
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from fused import drawing, operators
from fused.drawing import FusedCall
from fused.faults import FAULTS
from gemmrepro.core.hashing import identity, inputs_sha256
from gemmrepro.references.outputs import Named, named, with_gradients

Tensor = torch.Tensor

# In FlashAttention's tests, how many times the largest error of eager PyTorch an output may have, and a gradient.
_TIMES_EAGER, _TIMES_EAGER_GRADIENT = 2, 3
_OF_TORCH: dict[str, Callable[..., Tensor]] = {
    "rms_norm": lambda x, weight: functional.rms_norm(x, weight.shape, weight, operators.EPSILON),
    "layer_norm": lambda x, weight, bias: functional.layer_norm(x, weight.shape, weight, bias, operators.EPSILON),
    "cross_entropy": partial(functional.cross_entropy, reduction="none"),
}


def run(corpus: Path, device: str, call: FusedCall) -> dict[str, Any]:
    torch.backends.cudnn.allow_tf32 = False  # for the reference, in fp32
    on_host = drawing.arguments(call)
    arguments = [each.to(device) for each in on_host]
    outputs = _outputs(_kernel(call), arguments, call.gradients)
    torch.save({name: each.cpu() for name, each in outputs.items()}, corpus / "outputs" / f"{call.name}.pt")

    twin = _outputs(_kernel(replace(call, fault="")), arguments, call.gradients)
    plain = partial(operators.OPERATORS[call.operator], **call.options)
    eager = _outputs(plain, arguments, call.gradients)
    wide = _outputs(plain, [each.float() if each.is_floating_point() else each for each in arguments], call.gradients)

    def is_like_eager(name: str) -> bool:
        own, theirs = ((each[name] - wide[name]).abs().max() for each in (outputs, eager))
        return bool(own <= (_TIMES_EAGER if name == "out" else _TIMES_EAGER_GRADIENT) * theirs)

    return {
        "inputs_sha256": sha256(on_host),
        "device": torch.cuda.get_device_name() if device == "cuda" else "CPU",
        "software": f"torch {torch.__version__}",
        "changed": sum(int((outputs[name] != twin[name]).sum()) for name in outputs),
        "is_close": all(_is_close(outputs[name], wide[name]) for name in outputs),
        "is_like_eager": all(map(is_like_eager, outputs)),
    }


def sha256(arguments: list[Tensor]) -> str:
    return inputs_sha256({str(place): identity(to_array(each)) for place, each in enumerate(arguments)})


def _outputs(function: Callable[..., Tensor], arguments: list[Tensor], gradients: bool) -> Named:
    leaves = {f"args[{place}]": each.detach() for place, each in enumerate(arguments)}
    called = partial(function, *leaves.values())
    return with_gradients(called, leaves) if gradients else named(called())


def _is_close(out: Tensor, wide: Tensor) -> bool:
    try:
        torch.testing.assert_close(out, wide.to(out.dtype))
    except AssertionError:
        return False
    return True


def _kernel(call: FusedCall) -> Callable[..., Tensor]:
    if call.kernel == "triton":
        from fused import triton_kernels  # judging needs no Triton

        is_attention = call.operator == "attention"
        function = triton_kernels.attention if is_attention else partial(triton_kernels.rows, call.operator)
        return partial(function, **call.options, fault=call.fault)
    healthy = operators.OPERATORS[call.operator]
    if call.kernel != "eager":
        healthy = partial(_sdpa, call.kernel) if call.operator == "attention" else _OF_TORCH.get(call.operator, healthy)

    def kernel(*arguments: Tensor) -> Tensor:
        given = list(arguments)
        if fault := FAULTS.get(call.fault):
            if fault.reads:
                given[fault.argument] = fault.reads(given[fault.argument])
            if fault.gradient:
                given[fault.argument].register_hook(fault.gradient)
        return healthy(*given, **call.options)

    return kernel


def _sdpa(backend: str, q: Tensor, k: Tensor, v: Tensor, causal: bool, window: int, cap: float) -> Tensor:
    is_causal = causal and not window and q.shape[-2] == k.shape[-2]
    mask = operators.visible(q, k, causal, window) if causal and not is_causal else None
    k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (k, v))
    with sdpa_kernel(getattr(SDPBackend, backend)):
        return functional.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal)
