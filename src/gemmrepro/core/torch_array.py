"""A torch tensor that NumPy code can work on where it lies, so that the judge is written once for every device.

NumPy hands its functions to `DeviceArray` (NEP 13 and NEP 18). Those in the tables below run in torch. Any other runs
in NumPy on a copy, which is slower and gives the same answer. A result of no dimensions comes back as a NumPy scalar.

NumPy's rules choose the format of every result, and only fp64 matrices are multiplied here. So none of torch's
settings has any say: not TF32, autocast, the default dtype or the default device.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from numpy.lib.mixins import NDArrayOperatorsMixin

from gemmrepro.core.formats import FORMATS, Array, DType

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
HELD_AS = _NATIVE | _UNSIGNED | _HALVES | _CODES

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_DTYPES = {held: dtype for dtype, held in _NATIVE.items()}


class DeviceArray(NDArrayOperatorsMixin):
    def __init__(self, tensor: torch.Tensor, dtype: DType) -> None:
        """`tensor` has the format that `HELD_AS` gives for `dtype`."""
        self.tensor, self.dtype = tensor, dtype
        self.ndim = tensor.ndim

    # ---- How NumPy reaches it

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        bits = self.tensor.view(_BITS[self.itemsize]).to("cpu", copy=True).numpy()
        return np.asarray(bits.view(self.dtype), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        (out,), where = options.pop("out", (None,)), options.pop("where", True)
        if out is self and ufunc in (np.maximum, np.minimum) and where is True:
            _ON_NATIVE[ufunc](*(_tensor(each, self.dtype, self.tensor.device) for each in inputs), out=self.tensor)
            return self
        result = _elementwise(ufunc, inputs, self.tensor.device, **options) if method == "__call__" else None
        if result is None:
            result = _in_numpy(getattr(ufunc, method), *inputs, **options)
        if out is None:
            return result
        out[...] = result if where is True else np.where(where, result, out)
        return out

    def __iadd__(self, other: Any) -> "DeviceArray":
        """NumPy's own would add, and then copy."""
        self.tensor += _tensor(other, self.dtype, self.tensor.device)
        return self

    def __array_function__(self, function: Callable[..., Any], _: Any, arguments: Any, options: Any) -> Any:
        return _FUNCTIONS.get(function, partial(_in_numpy, function))(*arguments, **options)

    def __getattr__(self, name: str) -> Any:
        """Any method that is not written out here is that of a copy."""
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(np.asarray(self), name)

    # ---- Shapes and places

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    @property
    def size(self) -> int:
        return self.tensor.numel()

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        return bool(np.asarray(self))

    def __getitem__(self, index: Any) -> Any:
        return _result(self.tensor[self._index(index)], self.dtype)

    def __setitem__(self, index: Any, values: Any) -> None:
        self.tensor[self._index(index)] = _tensor(values, self.dtype, self.tensor.device)

    def _index(self, index: Any) -> tuple[Any, ...]:
        def converted(part: Any) -> Any:
            if isinstance(part, DeviceArray | np.ndarray | list):
                dtype = np.dtype(bool if getattr(part, "dtype", None) == np.bool_ else np.int64)
                return _tensor(part, dtype, self.tensor.device)
            return int(part) if isinstance(part, np.integer) else part

        return tuple(map(converted, index if isinstance(index, tuple) else (index,)))

    def moved(self, move: Callable[[torch.Tensor], torch.Tensor]) -> "DeviceArray":
        """After a change that leaves each element's bits as they are."""
        return DeviceArray(move(self.tensor), self.dtype)

    @property
    def mT(self) -> "DeviceArray":
        return DeviceArray(self.tensor.mT, self.dtype)

    @property
    def T(self) -> "DeviceArray":
        return DeviceArray(self.tensor.permute(*reversed(range(self.ndim))), self.dtype)

    @property
    def nbytes(self) -> int:
        return self.tensor.numel() * self.dtype.itemsize

    def reshape(self, *shape: Any) -> "DeviceArray":
        return DeviceArray(self.tensor.reshape(*shape), self.dtype)

    def swapaxes(self, one: int, other: int) -> "DeviceArray":
        return DeviceArray(self.tensor.swapaxes(one, other), self.dtype)

    def ravel(self) -> "DeviceArray":
        return DeviceArray(self.tensor.contiguous().view(-1), self.dtype)

    def copy(self, order: str = "C") -> "DeviceArray":
        layout = torch.preserve_format if order == "K" else torch.contiguous_format
        return DeviceArray(self.tensor.clone(memory_format=layout), self.dtype)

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
        if self.dtype in _CODES and dtype in _NATIVE:
            return DeviceArray(_table(self.dtype, dtype, self.tensor.device)[self.tensor.int()], dtype)
        is_widened = (self.dtype in _NATIVE or self.dtype in _HALVES) and dtype in _NATIVE
        is_rounded_once = self.dtype == np.float32 and dtype in _HALVES
        if is_widened or is_rounded_once or (self.dtype == np.bool_ and dtype in _UNSIGNED):
            return DeviceArray(self.tensor.to(HELD_AS[dtype]), dtype)
        # torch's releases differ in what an overflow of fp8 gives, so NumPy makes such casts.
        return DeviceArray(_tensor(np.asarray(self), dtype, self.tensor.device), dtype)

    def beside(self, value: Any) -> torch.Tensor:
        """Any array as a tensor in fp64, on this one's device."""
        if isinstance(value, DeviceArray) and value.dtype in _HALVES:
            return value.tensor.to(self.tensor.device, torch.float64)
        return _tensor(value, FORMATS["fp64"], self.tensor.device)

    def erfc(self) -> "DeviceArray":
        return DeviceArray(self.tensor.erfc(), self.dtype)

    # ---- Reductions

    def any(self, axis: Axes = None, keepdims: bool = False) -> Any:
        return _reduced(torch.any, self.astype(bool, copy=False), axis, keepdims)

    def all(self, axis: Axes = None, keepdims: bool = False) -> Any:
        return _reduced(torch.all, self.astype(bool, copy=False), axis, keepdims)

    def sum(self, axis: Axes = None, keepdims: bool = False) -> Any:
        if self.dtype not in _NATIVE:
            return np.asarray(self).sum(axis, keepdims=keepdims)
        return _reduced(torch.sum, self, axis, keepdims)

    def max(self, axis: Axes = None, keepdims: bool = False, **options: Any) -> Any:
        if options or self.dtype not in _NATIVE:
            return np.asarray(self).max(axis, keepdims=keepdims, **options)
        return _reduced(torch.amax, self, axis, keepdims)

    def min(self, axis: Axes = None, keepdims: bool = False, **options: Any) -> Any:
        if options or self.dtype not in _NATIVE:
            return np.asarray(self).min(axis, keepdims=keepdims, **options)
        return _reduced(torch.amin, self, axis, keepdims)


def _result(tensor: torch.Tensor, dtype: DType) -> Any:
    array = DeviceArray(tensor, dtype)
    return array if array.ndim else np.asarray(array)[()]


def _tensor(value: Any, dtype: DType, device: torch.device) -> torch.Tensor:
    """Any array or number in this format and on this device."""
    if isinstance(value, DeviceArray):
        tensor: torch.Tensor = value.tensor if value.dtype == dtype else value.astype(dtype).tensor
        return tensor if tensor.device == device else tensor.to(device)
    array = np.asarray(value).astype(dtype)
    held = HELD_AS[dtype]
    if array.size == 1 and held in _DTYPES:  # unlike a copy from the CPU, this does not wait for the device
        return torch.full(array.shape, array.view(_DTYPES[held]).item(), dtype=held, device=device)
    return torch.from_numpy(array.view(_DTYPES[_BITS[dtype.itemsize]])).to(device).view(held)


@cache
def _table(code: DType, wide: DType, device: torch.device) -> torch.Tensor:
    """The value of each of the 256 bytes."""
    with np.errstate(invalid="ignore"):
        return _tensor(np.arange(256, dtype=np.uint8).view(code), wide, device)


def _in_numpy(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    def copied(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(copied, value))
        return np.asarray(value) if isinstance(value, DeviceArray) else value

    return function(*copied(arguments), **{name: copied(value) for name, value in options.items()})


def _reduced(reduce: Callable[..., torch.Tensor], array: DeviceArray, axis: Axes, keepdims: bool) -> Any:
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
_COMMUTATIVE = (np.add, np.multiply, np.maximum, np.minimum, np.equal, np.not_equal, np.bitwise_and)
_WITH_A_NUMBER: Elementwise = {
    **{ufunc: _ON_NATIVE[ufunc] for ufunc in (*_COMMUTATIVE, np.less, np.greater)},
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
        return DeviceArray(_WITH_A_NUMBER[ufunc](_tensor(first, common, device), number), result)
    return _result(function(*[_tensor(each, common, device) for each in inputs]), result)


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
    mask = _tensor(condition, np.dtype(bool), device)
    return _result(torch.where(mask, _tensor(chosen, dtype, device), _tensor(otherwise, dtype, device)), dtype)


def _joined(join: Callable[..., torch.Tensor], arrays: Sequence[Any], axis: int = 0) -> DeviceArray:
    device, dtype = _device_of(*arrays), _common_dtype(*arrays)
    return DeviceArray(join([_tensor(each, dtype, device) for each in arrays], axis), dtype)


def _take(array: DeviceArray, indices: Any, axis: int) -> Any:
    return array[(slice(None),) * (axis % array.ndim) + (np.asarray(indices),)]


def _full_like(array: DeviceArray, value: float) -> DeviceArray:
    return array.moved(lambda tensor: _tensor(value, array.dtype, tensor.device).expand(array.shape).clone())


def _cumsum(array: DeviceArray, axis: int = 0) -> Any:
    if array.dtype != np.float64:
        return np.cumsum(np.asarray(array), axis)
    return DeviceArray(array.tensor.cumsum(axis), array.dtype)


def _nan_to_num(array: DeviceArray, **replacements: float) -> DeviceArray:
    return array.moved(lambda tensor: tensor.nan_to_num(**replacements))


def _split(array: DeviceArray, count: int, axis: int) -> list[DeviceArray]:
    return [DeviceArray(part, array.dtype) for part in array.tensor.tensor_split(count, axis)]


_FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    np.where: _where,
    np.take: _take,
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
    np.clip: lambda array, least, most: np.minimum(np.maximum(array, least), most),
    np.diff: lambda array, axis=-1: array.moved(lambda tensor: tensor.diff(dim=axis)),
    np.argmax: lambda array: int(array.tensor.argmax()),
    np.count_nonzero: lambda array: int(array.astype(bool, copy=False).sum()),
    np.array_equal: lambda one, other: one.shape == other.shape and bool((one == other).all()),
    np.atleast_2d: lambda array: array.moved(torch.atleast_2d),
    np.broadcast_to: lambda array, shape: array.moved(lambda tensor: tensor.expand(shape)),
    np.moveaxis: lambda array, source, target: array.moved(lambda tensor: tensor.movedim(source, target)),
    np.transpose: lambda array, axes: array.moved(lambda tensor: tensor.permute(axes)),
}
