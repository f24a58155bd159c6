"""PyTorch's own products. The worker imports this file, and a reproducer quotes the parts of it that it needs.

Each `call_` function takes the operands under their names in the operation, lays them out as PyTorch wants them, and
returns the call itself, which is all that gets timed.
"""

from collections.abc import Callable
from typing import Any

import torch

Call = Callable[[], Any]

# As the process found them, which environment variables such as TORCH_ALLOW_TF32_CUBLAS_OVERRIDE decide.
USUAL_PRECISION = torch.get_float32_matmul_precision()
USUAL_BLAS = torch.backends.cuda.preferred_blas_library()


def set_flags(
    device: str,
    tf32: bool = False,
    float32_matmul_precision: str = USUAL_PRECISION,
    reduced_precision_reduction: bool = True,
    split_k: bool = True,
    fp16_accumulation: bool = False,
    blas: Any = USUAL_BLAS,
) -> None:
    """Sets every flag, so that none is left over from an earlier call."""
    flags = torch.backends.cuda.matmul
    torch.set_float32_matmul_precision(float32_matmul_precision)
    if tf32 and not flags.allow_tf32:
        flags.allow_tf32 = True
    reduction: Any = reduced_precision_reduction if split_k else (False, False)
    try:
        flags.allow_fp16_reduced_precision_reduction = flags.allow_bf16_reduced_precision_reduction = reduction
    except (RuntimeError, TypeError) as error:
        raise NotImplementedError("it cannot forbid split-K") from error
    if hasattr(flags, "allow_fp16_accumulation"):
        flags.allow_fp16_accumulation = fp16_accumulation
    elif fp16_accumulation:
        raise NotImplementedError("it has no fp16 accumulation")
    if device == "cuda":
        torch.backends.cuda.preferred_blas_library(blas if split_k else "cublaslt")


def call_matmul(a: Any, b: Any, out_dtype: Any) -> Call:
    if out_dtype == a.dtype:
        return lambda: torch.matmul(a, b)
    if a.dim() == 3:
        return lambda: torch.bmm(a, b.expand(len(a), -1, -1), out_dtype=out_dtype)
    return lambda: torch.mm(a, b, out_dtype=out_dtype)


def call_linear(a: Any, b: Any, out_dtype: Any, bias: Any = None) -> Call:
    return lambda: torch.nn.functional.linear(a, b.T, bias)


def addend_of(a: Any, b: Any, out_dtype: Any, c: Any = None, bias: Any = None, beta: float = 1) -> tuple[Any, float]:
    """The `input` and `beta` of addmm, which needs an input even where nothing is added."""
    if c is None and bias is None:
        return torch.zeros((*a.shape[:-1], b.shape[-1]), dtype=out_dtype, device=a.device), 0
    return bias if c is None else c, beta


def call_addmm(a: Any, b: Any, out_dtype: Any, alpha: Any = 1, **added: Any) -> Call:
    addend, beta = addend_of(a, b, out_dtype, **added)
    keywords = {"alpha": alpha, "beta": beta}
    if out_dtype != a.dtype:
        keywords["out_dtype"] = out_dtype
    keywords = {name: x.item() if isinstance(x, torch.Tensor) else x for name, x in keywords.items()}
    if a.dim() == 3:
        return lambda: torch.baddbmm(addend, a, b.expand(len(a), -1, -1), **keywords)
    return lambda: torch.addmm(addend, a, b, **keywords)


def call_addmm_activation(a: Any, b: Any, out_dtype: Any, activation: str, alpha: float = 1, **added: Any) -> Call:
    addend, beta = addend_of(a, b, out_dtype, **added)
    return lambda: torch._addmm_activation(addend, a, b, beta=beta, alpha=alpha, use_gelu=activation != "relu")


def call_sparse_addmm(a: Any, b: Any, out_dtype: Any, sparse_layout: str, **others: Any) -> Call:
    return call_addmm(a.to_sparse_csr() if sparse_layout == "csr" else a.to_sparse(), b, out_dtype, **others)


def call_semi_structured(a: Any, b: Any, out_dtype: Any) -> Call:
    sparse = torch.sparse.to_sparse_semi_structured(a.contiguous())
    return lambda: torch.mm(sparse, b)


def call_int_mm(a: Any, b: Any, out_dtype: Any) -> Call:
    return lambda: torch._int_mm(a, b)


def call_grouped_mm(a: Any, b: Any, out_dtype: Any, group_ends: Any) -> Call:
    return lambda: torch._grouped_mm(a, b, group_ends)  # which is all that F.grouped_mm does


def with_strides(matrix: Any, strides: tuple[int, int]) -> Any:
    return torch.empty_strided(matrix.shape, strides, dtype=matrix.dtype, device=matrix.device).copy_(matrix)


def block_scales(scales: Any, lines: int) -> Any:
    """From one row of scales for every `lines` rows of a, or columns of b. Each row runs along K."""
    return with_strides(scales, (1, len(scales)) if lines == 1 else (scales.shape[1], 1))


def call_private_scaled_mm(
    a: Any,
    b: Any,
    out_dtype: Any,
    fast_accumulation: bool,
    scale_a: Any = 1.0,
    scale_b: Any = 1.0,
    bias: Any = None,
    block_a: Any = None,
    block_b: Any = None,
) -> Call:
    scale_a, scale_b = (torch.as_tensor(scale, dtype=torch.float32, device=a.device) for scale in (scale_a, scale_b))
    if block_a:  # in the shapes and strides that torch._scaled_mm insists on, which have no padding
        scale_a, scale_b = block_scales(scale_a, block_a[0]), block_scales(scale_b.T, block_b[1]).T
    return lambda: torch._scaled_mm(a, b, scale_a, scale_b, bias, None, out_dtype, fast_accumulation)


def padded_block_scales(scales: Any, lines: int) -> tuple[Any, Any]:
    """As F.scaled_mm takes them, and their kind. Those of 128 x 128 blocks are padded to a multiple of 4 along K."""
    kinds = torch.nn.functional.ScalingType
    if lines == 1:
        return block_scales(scales, lines), kinds.BlockWise1x128
    padded = torch.nn.functional.pad(scales, (0, -scales.shape[1] % 4))
    return block_scales(padded, lines).T, kinds.BlockWise128x128


def call_scaled_mm(
    a: Any,
    b: Any,
    out_dtype: Any,
    fast_accumulation: bool,
    scale_a: Any = 1.0,
    scale_b: Any = 1.0,
    bias: Any = None,
    block_a: Any = None,
    block_b: Any = None,
) -> Call:
    scale_a, scale_b = (torch.as_tensor(scale, dtype=torch.float32, device=a.device) for scale in (scale_a, scale_b))
    if block_a:
        scales = (*padded_block_scales(scale_a, block_a[0]), *padded_block_scales(scale_b.T, block_b[1]))
    else:
        kind = torch.nn.functional.ScalingType.RowWise if scale_a.dim() else torch.nn.functional.ScalingType.TensorWise
        scales = (scale_a, kind, scale_b, kind)
    options = {"bias": bias, "output_dtype": out_dtype, "use_fast_accum": fast_accumulation}
    return lambda: torch.nn.functional.scaled_mm(a, b, *scales, **options)


def call_weight_int8pack_mm(a: Any, b: Any, out_dtype: Any, scale_b: Any) -> Call:
    return lambda: torch._weight_int8pack_mm(a, b.T, scale_b.reshape(-1))


def call_weight_int4pack_mm(
    a: Any, b: Any, out_dtype: Any, scale_b: Any, block_b: Any, zero_b: float = 0, shift_b: Any = None
) -> Call:
    """The kernel's weight is (code - 8) * scale + shift, so a signed `b` is moved up by 8."""
    codes = (b.T.to(torch.int32) + (8 - int(zero_b))).contiguous()
    scales_and_shifts = torch.stack([scale_b, torch.zeros_like(scale_b) if shift_b is None else shift_b], dim=-1)
    if a.device.type == "cpu":
        packed = torch._convert_weight_to_int4pack_for_cpu(codes, 1)
        return lambda: torch._weight_int4pack_mm_for_cpu(a, packed, block_b[0], scales_and_shifts)
    pairs = (codes[:, ::2] << 4 | codes[:, 1::2]).to(torch.uint8)  # an even k has the high nibble
    inner_tiles = next((tiles for tiles in (8, 4) if len(b) % (16 * tiles) == 0), 2)  # of 16 k each
    packed = torch._convert_weight_to_int4pack(pairs, inner_tiles)
    return lambda: torch._weight_int4pack_mm(a, packed, block_b[0], scales_and_shifts)
