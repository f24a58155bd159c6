"""A torch tensor that NumPy code can work on where it lies, so that the judge is written once for every device.

NumPy hands its functions to `DeviceArray` (NEP 13 and NEP 18). Those in the tables below run in torch. Values reach
the CPU through `np.asarray`, or as a result of no dimensions, which is a NumPy scalar. Any other function runs on a
copy, with a warning that the tests treat as an error.

NumPy's rules choose the format of every result, and only fp64 matrices are multiplied here. So none of torch's
settings has any say: not TF32, autocast, the default dtype or the default device.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any, cast

import numpy as np
import torch
from numpy.lib.mixins import NDArrayOperatorsMixin

from gemmrepro.core.formats import FORMATS, Array, DType, is_integer, round_to

Axes = int | tuple[int, ...] | None

# The formats in which both libraries calculate alike.
_NATIVE: dict[DType, torch.dtype] = {
    np.dtype(name): getattr(torch, name)
    for name in ("bool", "uint8", "int8", "int16", "int32", "int64", "float32", "float64")
}
# torch can do little with wide unsigned numbers, so their bits are held as signed ones.
_UNSIGNED: dict[DType, torch.dtype] = {np.dtype(f"uint{bits}"): getattr(torch, f"int{bits}") for bits in (16, 32, 64)}
_HALVES: dict[DType, torch.dtype] = {FORMATS["fp16"]: torch.float16, FORMATS["bf16"]: torch.bfloat16}
# The other formats of one byte are held as their bits, and are widened by table.
_CODES: dict[DType, torch.dtype] = {x: torch.uint8 for x in FORMATS.values() if x.itemsize == 1 and x not in _NATIVE}
_FP8 = {FORMATS["e4m3"]: torch.float8_e4m3fn, FORMATS["e5m2"]: torch.float8_e5m2}  # torch widens these in one step
_WIDE_FLOATS = {*_HALVES, FORMATS["fp32"], FORMATS["fp64"]}
HELD_AS = _NATIVE | _UNSIGNED | _HALVES | _CODES

_OF_TORCH = {getattr(torch, x.name): x for x in FORMATS.values() if x.kind != "c" and hasattr(torch, x.name)}
_PLAIN_INDICES = {slice, int, type(None), type(...)}
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_DTYPES = {held: dtype for dtype, held in _NATIVE.items()}


class DeviceArray(NDArrayOperatorsMixin):
    def __init__(self, tensor: torch.Tensor, dtype: DType) -> None:
        """`tensor` has the format that `HELD_AS` gives for `dtype`."""
        self.tensor, self.dtype, self.itemsize = tensor, dtype, dtype.itemsize
        self.shape: tuple[int, ...] = tuple(tensor.shape)
        self.ndim, self.size = len(self.shape), math.prod(self.shape)
        self.nbytes = self.size * self.itemsize

    # ---- How NumPy reaches it

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        readable = self.tensor.view(torch.int16) if self.dtype in _HALVES else self.tensor
        return np.asarray(readable.to("cpu", copy=True).numpy().view(self.dtype), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if (ufunc, method) in _OTHER_METHODS:
            return _OTHER_METHODS[ufunc, method](*inputs, **options)
        (out,), where = options.pop("out", (None,)), options.pop("where", True)
        if out is self and ufunc in (np.maximum, np.minimum) and where is True:
            _ON_NATIVE[ufunc](*(tensor_on(self.tensor.device, each, self.dtype) for each in inputs), out=self.tensor)
            return self
        result = _elementwise(ufunc, inputs, self.tensor.device, **options) if method == "__call__" else None
        if result is None:
            result = _in_numpy(ufunc if method == "__call__" else getattr(ufunc, method), *inputs, **options)
        elif isinstance(out, np.ndarray):
            _warn_of_copy(ufunc.__name__)
        if out is None:
            return result
        out[...] = result if where is True else np.where(where, result, out)
        return out

    def __iadd__(self, other: Any) -> "DeviceArray":
        """NumPy's own would add, and then copy."""
        self.tensor += tensor_on(self.tensor.device, other, self.dtype)
        return self

    def __array_function__(self, function: Callable[..., Any], _: Any, arguments: Any, options: Any) -> Any:
        return _FUNCTIONS.get(function, partial(_in_numpy, function))(*arguments, **options)

    def __getattr__(self, name: str) -> Any:
        """Any method that is not written out here is that of a copy."""
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        _warn_of_copy(name)
        return getattr(np.asarray(self), name)

    # ---- Shapes and places

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(stride * self.itemsize for stride in self.tensor.stride())

    def with_strides(self, strides: tuple[int, ...]) -> "DeviceArray":
        """The same memory, as `as_strided` reads it."""
        return self.moved(lambda tensor: tensor.as_strided(self.shape, [each // self.itemsize for each in strides]))

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        return bool(np.asarray(self))

    def __getitem__(self, index: Any) -> Any:
        return _result(self.tensor[self._index(index)], self.dtype)

    def __setitem__(self, index: Any, values: Any) -> None:
        self.tensor[self._index(index)] = tensor_on(self.tensor.device, values, self.dtype)

    def _index(self, index: Any) -> tuple[Any, ...]:
        def converted(part: Any) -> Any:
            if isinstance(part, DeviceArray | np.ndarray | list):
                dtype = np.dtype(bool if getattr(part, "dtype", None) == np.bool_ else np.int64)
                return tensor_on(self.tensor.device, part, dtype)
            return int(part) if isinstance(part, np.integer) else part

        parts = index if isinstance(index, tuple) else (index,)
        return parts if _PLAIN_INDICES.issuperset(map(type, parts)) else tuple(map(converted, parts))

    def moved(self, move: Callable[[torch.Tensor], torch.Tensor]) -> "DeviceArray":
        """After a change that leaves each element's bits as they are."""
        return DeviceArray(move(self.tensor), self.dtype)

    @property
    def mT(self) -> "DeviceArray":
        return DeviceArray(self.tensor.mT, self.dtype)

    @property
    def T(self) -> "DeviceArray":
        return DeviceArray(self.tensor.permute(*reversed(range(self.ndim))), self.dtype)

    def reshape(self, *shape: Any) -> "DeviceArray":
        return DeviceArray(self.tensor.reshape(*shape), self.dtype)

    def swapaxes(self, one: int, other: int) -> "DeviceArray":
        return DeviceArray(self.tensor.swapaxes(one, other), self.dtype)

    def ravel(self) -> "DeviceArray":
        return DeviceArray(self.tensor.contiguous().view(-1), self.dtype)

    def copy(self, order: str = "C") -> "DeviceArray":
        tensor = self.tensor.clone() if order == "K" else self.tensor.clone(memory_format=torch.contiguous_format)
        return DeviceArray(tensor, self.dtype)

    def wait(self) -> None:
        """Until its values have been written, by whichever stream."""
        if self.tensor.is_cuda:
            torch.cuda.synchronize(self.tensor.device)

    # ---- Formats and values

    def view(self, dtype: Any) -> "DeviceArray":
        dtype = np.dtype(dtype)
        return DeviceArray(self.tensor.view(HELD_AS[dtype]), dtype)

    def astype(self, dtype: Any, copy: bool = True) -> Any:
        dtype = np.dtype(dtype)
        if dtype == self.dtype:
            return self.copy("K") if copy else self
        if self.dtype in _FP8 and dtype in _WIDE_FLOATS:
            return DeviceArray(self.tensor.view(_FP8[self.dtype]).to(HELD_AS[dtype]), dtype)
        if self.dtype in _CODES:
            if dtype not in _NATIVE:
                return self.astype(np.float32).astype(dtype)
            return DeviceArray(_table(self.dtype, dtype, self.tensor.device)[self.tensor.int()], dtype)
        if self.dtype in _UNSIGNED:
            own_bits = np.uint64(np.iinfo(self.dtype).max).astype(np.int64)
            return DeviceArray(self.tensor.long() & int(own_bits), np.dtype(np.int64)).astype(dtype)
        if dtype in _CODES:
            return self._as_codes(dtype)
        if self.dtype == np.float64 and dtype == np.float16:  # torch would round twice, as NumPy does only for bf16
            return round_to(cast(Array, self), dtype)
        return DeviceArray(self.tensor.to(HELD_AS[dtype]), dtype)

    def _as_codes(self, dtype: DType) -> Any:
        """By a table of NumPy's results, since torch's releases differ in what an overflow of fp8 gives."""
        if self.dtype == np.float64:
            return round_to(cast(Array, self), dtype) if not is_integer(dtype) else self.astype(np.int64).astype(dtype)
        if is_integer(dtype):  # they wrap
            places = self.astype(np.uint8).tensor.int()
            return DeviceArray(_table(np.dtype(np.uint8), dtype, self.tensor.device)[places], dtype)
        # The upper half of fp32, rounded to odd, has all that rounding it to so few bits depends on.
        bits = self.astype(np.float32, copy=False).tensor.view(torch.int32)
        places = ((bits >> 16) & 0xFFFF) | ((bits & 0xFFFF) != 0)
        return DeviceArray(_table(FORMATS["bf16"], dtype, self.tensor.device)[places], dtype)

    def erfc(self) -> "DeviceArray":
        return DeviceArray(self.tensor.erfc(), self.dtype)

    # ---- Reductions

    def any(self, axis: Axes = None, keepdims: bool = False) -> Any:
        return _reduced(torch.any, self.astype(bool, copy=False), axis, keepdims)

    def all(self, axis: Axes = None, keepdims: bool = False) -> Any:
        return _reduced(torch.all, self.astype(bool, copy=False), axis, keepdims)

    def sum(self, axis: Axes = None, keepdims: bool = False) -> Any:
        return _reduced(torch.sum, self, axis, keepdims)

    def max(self, axis: Axes = None, keepdims: bool = False, initial: float | None = None) -> Any:
        return _extreme(torch.amax, np.maximum, self, axis, keepdims, initial)

    def min(self, axis: Axes = None, keepdims: bool = False, initial: float | None = None) -> Any:
        return _extreme(torch.amin, np.minimum, self, axis, keepdims, initial)


def held_in_place(tensor: torch.Tensor) -> DeviceArray | None:
    """None for a tensor that is no plain array of real numbers, and for a single number."""
    if tensor.requires_grad or type(tensor) is not torch.Tensor:
        tensor = tensor.detach()
    dtype = _OF_TORCH.get(tensor.dtype)
    is_plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided and not tensor.is_nested
    if not is_plain or dtype is None or tensor.numel() <= 1:
        return None
    if tensor.is_neg() or tensor.dtype is not HELD_AS[dtype]:
        tensor = tensor.resolve_neg().view(HELD_AS[dtype])
    return DeviceArray(tensor, dtype)


def broadcast_strides(tensor: torch.Tensor) -> tuple[int, int, int]:
    """Of batches, rows and columns. They are zero where the tensor is broadcast."""
    batches, rows, columns = (1, 1, 1, *tensor.shape)[-3:]
    batch, row, column = (0, 0, 0, *tensor.stride())[-3:]
    return batch if batches > 1 else 0, row if rows > 1 else 0, column if columns > 1 else 0


def selected(device: torch.device) -> AbstractContextManager[Any]:
    """Makes a GPU the current one, which it nearly always is already."""
    is_current = device.type != "cuda" or device.index == torch._C._cuda_getDevice()
    return nullcontext() if is_current else torch.cuda.device(device)


def _extreme(
    reduce: Callable[..., torch.Tensor], combine: np.ufunc, array: DeviceArray, axis: Axes, keepdims: bool, initial: Any
) -> Any:
    if initial is None:
        return _reduced(reduce, array, axis, keepdims)
    return combine(_reduced(reduce if array.size else torch.sum, array, axis, keepdims), initial)


def _result(tensor: torch.Tensor, dtype: DType) -> Any:
    array = DeviceArray(tensor, dtype)
    return array if array.ndim else np.asarray(array)[()]


def tensor_on(device: torch.device, value: Any, dtype: DType) -> torch.Tensor:
    """Any array or number in this format and on this device."""
    if isinstance(value, DeviceArray):
        tensor: torch.Tensor = value.tensor if value.dtype == dtype else value.astype(dtype).tensor
        return tensor if tensor.device == device else tensor.to(device)
    array = np.asarray(value)
    if 0 in array.strides and array.size > 1:  # what is broadcast is sent once
        once = array[tuple(slice(None if stride else 1) for stride in array.strides)]
        if once.size < array.size:
            return tensor_on(device, once, dtype).expand(array.shape)
    array = array.astype(dtype)
    held = HELD_AS[dtype]
    if array.size == 1 and held in _DTYPES:  # unlike a copy from the CPU, this does not wait for the device
        return torch.full(array.shape, array.view(_DTYPES[held]).item(), dtype=held, device=device)
    return torch.from_numpy(array.view(_DTYPES[_BITS[dtype.itemsize]])).to(device).view(held)


@cache
def _table(source: DType, target: DType, device: torch.device) -> torch.Tensor:
    """Each pattern of bits of a format of one or two bytes, converted."""
    values = np.arange(256**source.itemsize, dtype=f"u{source.itemsize}").view(source)
    with np.errstate(all="ignore"):
        return tensor_on(device, values.astype(np.float32) if source.itemsize > 1 else values, target)


def _in_numpy(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    def copied(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(copied, value))
        return np.asarray(value) if isinstance(value, DeviceArray) else value

    _warn_of_copy(function.__name__)
    return function(*copied(arguments), **{name: copied(value) for name, value in options.items()})


def _warn_of_copy(name: str) -> None:
    warnings.warn(f"gemmrepro copies a tensor to the CPU for `{name}`, which is slower", RuntimeWarning, stacklevel=4)


def _reduced(reduce: Callable[..., torch.Tensor], array: DeviceArray, axis: Axes, keepdims: bool) -> Any:
    if array.dtype not in _NATIVE:
        array = array.astype(np.int64 if is_integer(array.dtype) else np.float32)
    result = reduce(array.tensor, dim=tuple(range(array.ndim)) if axis is None else axis, keepdim=keepdims)
    return _result(result, _DTYPES[result.dtype])


# ---- Functions of each element


def _sign(values: torch.Tensor) -> torch.Tensor:
    """torch's own gives 0 for a NaN."""
    return torch.where(values.isnan(), values, values.sign())


def _unsigned_right_shift(values: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """A signed shift brings in copies of the top bit, which are cleared again."""
    copies = (torch.full_like(places, torch.iinfo(values.dtype).min) >> places) << 1
    return (values >> places) & ~copies


Elementwise = dict[np.ufunc, Callable[..., torch.Tensor]]
# These give the same bits whether numbers are signed or not.
_ON_BITS: Elementwise = {
    np.add: torch.add,
    np.subtract: torch.subtract,
    np.multiply: torch.multiply,
    np.equal: torch.eq,
    np.not_equal: torch.ne,
    np.bitwise_and: torch.bitwise_and,
    np.bitwise_or: torch.bitwise_or,
    np.invert: torch.bitwise_not,
    np.left_shift: torch.bitwise_left_shift,
}
_ON_UNSIGNED: Elementwise = _ON_BITS | {np.right_shift: _unsigned_right_shift}
_ON_NATIVE: Elementwise = _ON_BITS | {
    np.right_shift: torch.bitwise_right_shift,
    np.divide: torch.divide,
    np.negative: torch.negative,
    np.absolute: torch.abs,
    np.square: lambda values: values * values,
    np.sqrt: torch.sqrt,
    np.exp: torch.exp,
    np.rint: torch.round,
    np.trunc: torch.trunc,
    np.copysign: torch.copysign,
    np.remainder: torch.remainder,
    np.logical_or: torch.logical_or,
    np.sign: _sign,
    np.maximum: torch.maximum,
    np.minimum: torch.minimum,
    np.fmax: torch.fmax,
    np.fmin: torch.fmin,
    np.less: torch.lt,
    np.less_equal: torch.le,
    np.greater: torch.gt,
    np.greater_equal: torch.ge,
    np.isnan: torch.isnan,
    np.isinf: torch.isinf,
    np.isfinite: torch.isfinite,
}
_ON_FP64: Elementwise = _ON_NATIVE | {np.matmul: torch.matmul}

# These take a plain number as their second operand, which spares the device a step. Small products are timed in steps.
_COMMUTATIVE = (np.add, np.multiply, np.maximum, np.minimum, np.equal, np.not_equal, np.bitwise_and, np.bitwise_or)
_WITH_A_LAST_NUMBER = (np.subtract, np.less, np.less_equal, np.greater, np.greater_equal, np.right_shift)
_WITH_A_NUMBER: Elementwise = {
    **{ufunc: _ON_NATIVE[ufunc] for ufunc in (*_COMMUTATIVE, *_WITH_A_LAST_NUMBER)},
    np.maximum: torch.clamp_min,
    np.minimum: torch.clamp_max,
}


def _elementwise(ufunc: np.ufunc, inputs: Sequence[Any], device: torch.device, dtype: Any = None) -> Any:
    """None if torch would not do just what NumPy does."""
    kinds = tuple(map(_kind, inputs)) if dtype is None else (np.dtype(dtype),) * len(inputs)
    function, common, result = _loop(ufunc, kinds)
    if function is None:
        return None
    first, last = inputs[0], inputs[-1]
    if ufunc in _COMMUTATIVE and not isinstance(first, DeviceArray):
        first, last = last, first
    if ufunc in _WITH_A_NUMBER and common in _NATIVE and isinstance(first, DeviceArray) and _is_number(last, first):
        number = np.asarray(last, common).item()
        return DeviceArray(_WITH_A_NUMBER[ufunc](tensor_on(device, first, common), number), result)
    return _result(function(*[tensor_on(device, each, common) for each in inputs]), result)


def _is_number(value: Any, beside: DeviceArray) -> bool:
    if isinstance(value, np.ndarray):
        return value.size == 1 and value.ndim <= beside.ndim
    return isinstance(value, int | float | np.number)


def _kind(value: Any) -> Any:
    """What NumPy chooses a result's format by. Python's own numbers take on the format of the other operand."""
    if type(value) in (int, float):
        return type(value)
    return value.dtype if hasattr(value, "dtype") else np.asarray(value).dtype


@cache
def _loop(ufunc: np.ufunc, kinds: tuple[Any, ...]) -> tuple[Callable[..., torch.Tensor] | None, DType, DType]:
    """torch's function, the format that NumPy would bring the inputs to, and that of the result."""
    if ufunc in (np.isfinite, np.isnan, np.isinf) and kinds[0] not in _NATIVE:
        kinds = (np.dtype(np.float32),)
    dtypes = ufunc.resolve_dtypes((*kinds, *[None] * ufunc.nout))
    common = dtypes[0]
    table: Elementwise = {}
    if common == np.float64:
        table = _ON_FP64
    elif common in _NATIVE:
        table = _ON_NATIVE
    elif common in _UNSIGNED:
        table = _ON_UNSIGNED
    have_one_format = len(set(dtypes[: ufunc.nin])) == 1
    return table.get(ufunc) if have_one_format else None, common, dtypes[-1]


# ---- Other functions


def _device_of(*values: Any) -> torch.device:
    return next(value.tensor.device for value in values if isinstance(value, DeviceArray))


def _common_dtype(*values: Any) -> DType:
    return np.result_type(*(value.dtype if isinstance(value, DeviceArray) else value for value in values))


def _where(condition: Any, chosen: Any, otherwise: Any) -> Any:
    device, dtype = _device_of(condition, chosen, otherwise), _common_dtype(chosen, otherwise)
    mask = tensor_on(device, condition, np.dtype(bool))
    return _result(torch.where(mask, tensor_on(device, chosen, dtype), tensor_on(device, otherwise, dtype)), dtype)


def _joined(join: Callable[..., torch.Tensor], arrays: Sequence[Any], axis: int = 0) -> DeviceArray:
    device, dtype = _device_of(*arrays), _common_dtype(*arrays)
    return DeviceArray(join([tensor_on(device, each, dtype) for each in arrays], axis), dtype)


def _take(array: DeviceArray, indices: Any, axis: int) -> Any:
    return array[(slice(None),) * (axis % array.ndim) + (np.asarray(indices),)]


def _full_like(array: DeviceArray, value: float) -> DeviceArray:
    return array.moved(lambda tensor: tensor_on(tensor.device, value, array.dtype).expand(array.shape).clone())


def _clip(array: DeviceArray, least: Any, most: Any) -> Any:
    if array.dtype == np.float64 and type(least) is type(most) is float:
        return array.moved(lambda tensor: tensor.clamp(least, most))
    return np.minimum(np.maximum(array, least), most)


def _cumsum(array: DeviceArray, axis: int = 0) -> Any:
    sums = array.tensor.cumsum(axis)
    return DeviceArray(sums, _DTYPES[sums.dtype])


def _nan_to_num(array: DeviceArray, **replacements: float) -> DeviceArray:
    return array.moved(lambda tensor: tensor.nan_to_num(**replacements))


def _split(array: DeviceArray, count: int, axis: int) -> list[DeviceArray]:
    return [DeviceArray(part, array.dtype) for part in array.tensor.tensor_split(count, axis)]


def _add_runs(array: DeviceArray, starts: Array, axis: int, dtype: Any = None) -> Any:
    """`np.add.reduceat`, for starts that rise from zero."""
    array = array.astype(dtype or array.dtype, copy=False)
    runs = np.searchsorted(starts, np.arange(array.shape[axis]), "right") - 1
    shape = list(array.shape)
    shape[axis] = len(starts)
    index = tensor_on(array.tensor.device, runs, np.dtype(np.int64))
    return array.moved(lambda tensor: tensor.new_zeros(shape).index_add_(axis, index, tensor))


def _frexp(array: DeviceArray) -> tuple[DeviceArray, DeviceArray]:
    significands, exponents = torch.frexp(array.tensor)
    return DeviceArray(significands, array.dtype), DeviceArray(exponents, np.dtype(np.int32))


def _ldexp(values: Any, exponents: DeviceArray) -> Any:
    """In fp64. The power of two is built from its bits, in two halves since it may be out of range by itself."""
    half = exponents.astype(np.int64) >> 1
    for part in (half, exponents - half):
        values = values * ((part + 1023) << 52).view(np.float64)
    return values


def _pad(array: DeviceArray, widths: Sequence[tuple[int, int]]) -> DeviceArray:
    return array.moved(lambda tensor: torch.constant_pad_nd(tensor, [x for pair in widths[::-1] for x in pair]))


def _take_along_axis(array: Any, indices: Any, axis: int) -> DeviceArray:
    device = _device_of(array, indices)
    index = tensor_on(device, indices, np.dtype(np.int64))
    return DeviceArray(torch.take_along_dim(tensor_on(device, array, array.dtype), index, axis), array.dtype)


def _or_along(array: DeviceArray, axis: int, keepdims: bool) -> DeviceArray:
    """`np.bitwise_or.reduce`. torch has none, so the halves are joined until one line is left."""
    lines = array.tensor.movedim(axis, 0)
    result = lines.new_zeros((1, *lines.shape[1:]))
    while len(lines):
        half = len(lines) // 2
        if len(lines) % 2:
            result |= lines[-1]
        lines = lines[:half] | lines[half : 2 * half]
    return DeviceArray(result.movedim(0, axis) if keepdims else result[0], array.dtype)


_OTHER_METHODS: dict[tuple[np.ufunc, str], Callable[..., Any]] = {
    (np.add, "reduceat"): _add_runs,
    (np.bitwise_or, "reduce"): _or_along,
    (np.frexp, "__call__"): _frexp,
    (np.ldexp, "__call__"): _ldexp,
}

_FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    np.where: _where,
    np.take: _take,
    np.repeat: lambda array, count, axis: array.moved(lambda tensor: tensor.repeat_interleave(count, axis)),
    np.take_along_axis: _take_along_axis,
    np.pad: _pad,
    np.split: _split,
    np.stack: partial(_joined, torch.stack),
    np.concatenate: partial(_joined, torch.cat),
    np.full_like: _full_like,
    np.zeros_like: lambda array: array.moved(torch.zeros_like),
    np.nan_to_num: _nan_to_num,
    np.cumsum: _cumsum,
    np.any: DeviceArray.any,
    np.all: DeviceArray.all,
    np.ravel: DeviceArray.ravel,
    np.clip: _clip,
    np.diff: lambda array, axis=-1: array.moved(lambda tensor: tensor.diff(dim=axis)),
    np.nonzero: lambda array: tuple(array.tensor.nonzero().T.cpu().numpy()),
    np.argmax: lambda array: int(array.tensor.argmax()),
    np.count_nonzero: lambda array: int(array.astype(bool, copy=False).tensor.sum()),
    np.array_equal: lambda one, other: one.shape == other.shape and bool((one == other).all()),
    np.atleast_2d: lambda array: array if array.ndim > 1 else array[None],
    np.broadcast_to: lambda array, shape: array.moved(lambda tensor: tensor.expand(shape)),
    np.moveaxis: lambda array, source, target: array.moved(lambda tensor: tensor.movedim(source, target)),
    np.transpose: lambda array, axes: array.moved(lambda tensor: tensor.permute(axes)),
}
