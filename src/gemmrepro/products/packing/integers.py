"""Integer weights that are packed into 32-bit words. Leading dimensions, such as experts, are kept."""

from collections.abc import Iterable
from typing import Literal

import numpy as np

from gemmrepro.core.bits import fields, high_nibble_first
from gemmrepro.core.formats import FORMATS, Array, is_integer
from gemmrepro.errors import InputError
from gemmrepro.products.blocks import count_blocks, even_size
from gemmrepro.products.operands import spell_shape
from gemmrepro.products.packing.fp4 import as_weight, read_fp4
from gemmrepro.products.packing.names import Named, refuse, take, take_needed

# Column j of eight lies in this nibble of an AWQ word.
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]

# What version 1 of GPTQ means by a zero point that is stored with every bit set.
Wrapping = Literal["borrow", "no-borrow", "no-wrap"]


def read_gptq(named: Named, wrapping: Wrapping | None) -> Named:
    """`qweight` is packed along k and `qzeros` along n. With no `wrapping`, zero points are stored as they are."""
    words, scales, zero_words = _weight_scales_and_zeros(named, "qweight", "scales")
    k, n = named["a"].shape[-1], words.shape[-1]
    bits = _width("qweight", words, -2, k, (4, 8, 2, 3))
    _require_size("scales", scales, -1, n)
    named |= {"b": _as_codes(fields(words, bits, -2)[..., :k, :], bits), "scale_b": scales, "zero_b": _middle(bits)}
    if zero_words is not None:
        _require_words("qzeros", zero_words)
        _require_size("qzeros", zero_words, -1, count_blocks(n * bits, 32))
        named["zero_b"] = _gptq_zero_points(zero_words, bits, wrapping)[..., :n]
    return _in_given_groups(named)


def _gptq_zero_points(words: Array, bits: int, wrapping: Wrapping | None) -> Array:
    """Version 1 stores each zero point less one, so a zero point of 0 wraps round.

    GPTQModel subtracts all the ones of a word at once, so such a zero point also borrows from the next. Older kernels
    add one to each field, and then either wrap the sum or leave it one above the largest code.
    """
    zero_format = np.int16 if bits == 8 else np.uint8
    if wrapping is None:
        return fields(words, bits).astype(zero_format)
    if wrapping == "borrow" and 32 % bits == 0:
        one_in_each_field = np.uint32((2**32 - 1) // (2**bits - 1))
        return fields(words.view(np.uint32) + one_in_each_field, bits).astype(zero_format)
    zeros = fields(words, bits).astype(zero_format) + 1
    return zeros if wrapping == "no-wrap" else zeros % 2**bits


def read_awq(named: Named) -> Named:
    """`qweight` and `qzeros` are both packed along n, with the even columns of each eight first."""

    def columns(name: str, words: Array) -> Array:
        _require_words(name, words)
        nibbles = fields(words, 4)
        return nibbles.reshape(*words.shape, 8)[..., _AWQ_NIBBLES].reshape(nibbles.shape)

    words, scales, zero_words = _weight_scales_and_zeros(named, "qweight", "scales")
    _require_size("qweight", words, -2, named["a"].shape[-1])
    _require_size("scales", scales, -1, 8 * words.shape[-1])
    zeros = _middle(4) if zero_words is None else columns("qzeros", zero_words)
    return _in_even_groups(named | {"b": _as_codes(columns("qweight", words), 4), "scale_b": scales, "zero_b": zeros})


def read_compressed_tensors(named: Named) -> Named:
    """`weight_packed` is n x k and packed along k. Zero points are packed along n. Both are stored unsigned."""
    if named["weight" if "weight" in named else "b"].dtype == np.uint8:  # its NVFP4 and MXFP4 formats
        take(named, "weight_shape")
        return read_fp4(as_weight(named))
    words, scales, zeros = _weight_scales_and_zeros(named, "weight_packed", "weight_scale")
    k, n = named["a"].shape[-1], words.shape[-2]
    shape = take(named, "weight_shape")
    if shape is not None and np.ravel(shape).tolist()[-2:] != [n, k]:
        raise InputError(f"`weight_shape` is {shape.tolist()}, but the other tensors give {[n, k]}")
    bits = _width("weight_packed", words, -1, k, range(1, 9))
    named |= {"b": _as_codes(fields(words, bits)[..., :k], bits).mT, "scale_b": np.atleast_2d(scales).mT}
    if zeros is None:
        named["zero_b"] = _middle(bits)
    elif zeros.dtype == np.int32:
        _require_words("weight_zero_point", zeros)
        named["zero_b"] = fields(zeros, bits, -2)[..., :n, :].mT
    else:  # one for the whole tensor, and any from an early release, is neither packed nor unsigned
        named["zero_b"] = np.atleast_2d(zeros).mT.astype(np.int16) + _middle(bits)
    return _in_given_groups(_in_even_groups(named))


def read_torch_int4(named: Named) -> Named:
    """What `torch._convert_weight_to_int4pack` returns, or what it takes. A weight is (code - 8) * scale + zero."""
    packed = take_needed(named, "weight", "weight", "b")
    pairs = take_needed(named, "scales_and_zeros", "scale_b", "weight_scale")
    refuse(named, "zero_b", "shift_b")
    if packed.dtype == np.uint8 and packed.ndim == 2:
        codes = high_nibble_first(packed)
    elif packed.dtype == np.int32 and packed.ndim == 2:  # as Intel's GPUs hold it
        codes = fields(packed, 4)
    elif packed.dtype == np.int32 and packed.ndim == 4 and packed.shape[2] == 32:
        codes = _from_tensor_core_tiles(packed)
    else:
        raise InputError(
            f"torch-int4 weights are int32 with four dimensions, int32 of n x k/8 or uint8 of n x k/2, "
            f"but these are {packed.dtype} of {spell_shape(packed.shape)}"
        )
    n, padded_k = codes.shape
    if pairs.ndim != 3 or pairs.shape[1:] != (n, 2) or not len(pairs) or padded_k % len(pairs):
        raise InputError(f"`scales_and_zeros` is {spell_shape(pairs.shape)}, and must be groups x {n} x 2")
    k, group = named["a"].shape[-1], padded_k // len(pairs)
    pairs = pairs[: count_blocks(k, group)]  # torchao pads k
    named |= {"b": _as_codes(codes[:, :k], 4).T, "zero_b": _middle(4), "block_b": (group, 1)}
    return named | {"scale_b": pairs[..., 0], "shift_b": pairs[..., 1]}


def _from_tensor_core_tiles(packed: Array) -> Array:
    """A word holds what one lane of a warp feeds to two steps of 16 k.

    Lane 4 r + q has row r of a tile of 8. Nibble 4 p + j of its word w has k = 32 w + 8 j + 2 q + p within the tile.
    """
    row_tiles, k_tiles, _, words = packed.shape
    nibbles = fields(packed, 4).reshape(row_tiles, k_tiles, 8, 4, words, 2, 4)
    ordered = np.transpose(nibbles, (0, 2, 1, 4, 6, 3, 5))  # from (N, K, r, q, w, p, j) to (N, r, K, w, j, q, p)
    return ordered.reshape(8 * row_tiles, 32 * words * k_tiles)


def _weight_scales_and_zeros(named: Named, weight_name: str, scale_name: str) -> tuple[Array, Array, Array | None]:
    words = take_needed(named, weight_name, "weight", "b")
    _require_words(weight_name, words)
    scales = take_needed(named, scale_name, "scale_b", "weight_scale")
    return words, scales, take(named, "zero_b", "weight_zero_point")


def _middle(bits: int) -> Array:
    """The zero point of symmetric weights."""
    return np.array(2 ** (bits - 1), np.uint8)


def _width(name: str, words: Array, axis: int, k: int, widths: Iterable[int]) -> int:
    """The bits of one weight, from the number of words that k of them fill."""
    fitting = [bits for bits in widths if count_blocks(k * bits, 32) == words.shape[axis]]
    if not fitting:
        raise InputError(
            f"`{name}` is {spell_shape(words.shape)}, which does not hold k = {k} weights for each column "
            "in this packing; is it another one?"
        )
    return 4 if 4 in fitting else fitting[-1]  # several fit only where k is below 32


def _require_size(name: str, tensor: Array, axis: int, size: int) -> None:
    if tensor.ndim < -axis or tensor.shape[axis] != size:
        lines = "columns" if axis == -1 else "rows"
        raise InputError(f"`{name}` is {spell_shape(tensor.shape)}, but in this packing it must have {size} {lines}")


def _in_even_groups(named: Named) -> Named:
    """For the packings whose groups always divide k, so that 3 scales for 288 k mean groups of 96 and not of 128."""
    count = np.atleast_2d(named["scale_b"]).shape[-2]
    size = even_size(named["a"].shape[-1], count)
    has_one_per_column = named["scale_b"].shape[-1:] == named["b"].shape[-1:]
    return named | {"block_b": (size, 1)} if size and count > 1 and has_one_per_column else named


def _in_given_groups(named: Named) -> Named:
    """`g_idx` gives each k its group. Unless the groups lie in order, each k gets a scale and zero point of its own.

    Sorting k by group would take less memory, but the ranges of k in a verdict would not be the user's.
    """
    groups, k = take(named, "g_idx"), named["a"].shape[-1]
    if groups is None or not groups.size:  # vLLM leaves it empty where there is no activation order
        return named
    count = np.atleast_2d(named["scale_b"]).shape[-2]
    if groups.shape[-1:] != (k,) or not is_integer(groups.dtype) or groups.min() < 0 or groups.max() >= count:
        raise InputError(f"`g_idx` must give each of the {k} values of k a group from 0 to {count - 1}")
    size = max(1, int(np.count_nonzero(groups.reshape(-1, k)[0] == 0)))
    if (groups == np.arange(k) // size).all():
        return named | {"block_b": (size, 1)}
    for name in ("scale_b", "zero_b"):
        if named[name].ndim >= 2 and named[name].shape[-2] == count:
            index = np.broadcast_to(groups[..., None], (*named[name].shape[:-2], k, 1))
            named[name] = np.take_along_axis(named[name], index, axis=-2)
    return named


def _as_codes(values: Array, bits: int) -> Array:
    """In the format of that width where there is one, which tells the judge how the kernel found them stored."""
    return values.view(FORMATS.get(f"uint{bits}", FORMATS["uint8"]))


def _require_words(name: str, tensor: Array) -> None:
    if tensor.dtype not in (np.int32, np.uint32) or tensor.ndim < 2:
        raise InputError(f"this packing holds `{name}` as a matrix of int32, but it is {tensor.ndim}-D {tensor.dtype}")
