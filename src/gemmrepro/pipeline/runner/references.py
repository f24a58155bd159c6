"""The operation of a case's reference, whose call holds the function as text.

It is computed in this process and on the CPU, whichever toolkit ran the kernel. So one judge answers for every
toolkit, and it takes no time on the GPU. Only the methods that compute import torch, or run any of that text.
"""

import importlib
import inspect
import sys
import threading
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from gemmrepro import atomic
from gemmrepro.core.formats import FORMATS, Array, name_of
from gemmrepro.core.pytorch import to_array, to_tensor, torch_dtype
from gemmrepro.errors import InputError, UnimportableCode
from gemmrepro.judge.judgement import Element, Judgement
from gemmrepro.judge.operation import ErrorPiece, Language, Operation
from gemmrepro.pipeline.runner.cache import cache_folder
from gemmrepro.references.call import ReferenceCall, ReferenceCode
from gemmrepro.references.request import request_fields
from gemmrepro.references.source import source

NO_TORCH = "a reference is computed by PyTorch, which the Python that runs gemmrepro lacks; run `pip install torch`"

_ONE_AT_A_TIME = threading.RLock()  # Python's imports and PyTorch's flags belong to the whole process
_LOADED: dict[str, dict[str, ModuleType]] = {}  # by the code's digest: its modules, by name
_MODULE = "gemmrepro_reference"  # the name of the reference's own module, whatever its file is called


class FailingReference(UnimportableCode):
    public = "the case's reference cannot be run"


class CodedReference(Operation[ReferenceCall]):
    axes = ()

    def obstacle(self) -> str | None:
        return None if find_spec("torch") else NO_TORCH

    def exact(self, call: ReferenceCall) -> Array:
        with self._operation(call) as operation:
            return operation.exact(call)

    def judge(
        self,
        call: ReferenceCall,
        out: Array,
        *,
        allow: Collection[str] | None = None,
        search: bool = True,
        hints: Sequence[str] = (),
        made_by: str = "",
    ) -> Judgement:
        """Always with its cause, since a Python that has no torch can only repeat what a run says."""
        with self._operation(call) as operation:
            return operation.judge(call, out, allow=allow, hints=hints)

    def screen(self, call: ReferenceCall, out: Array, allow: Collection[str] | None = None) -> Judgement | None:
        with self._operation(call) as operation:
            return operation.screen(call, out, allow)

    def errors(self, call: ReferenceCall, out: Array) -> Iterator[ErrorPiece]:
        with self._operation(call) as operation:
            return iter(list(operation.errors(call, out)))

    def has_element(self, call: ReferenceCall, out: Array, element: Element) -> bool:
        with self._operation(call) as operation:
            return operation.has_element(call, out, element)

    def require_fit(self, call: ReferenceCall) -> None:
        code = _code_of(call)
        with self.functions(code) as function_named:
            from gemmrepro.references.outputs import named

            args, kwargs = call.bound({name: to_tensor(array.copy()) for name, array in call.values.items()})
            returned = named(_called(code, function_named(code.function), *args, **kwargs))
        found = {name: (name_of(to_array(x).dtype), tuple(x.shape)) for name, x in returned.items()}
        stated = {name: form for name, form in call.output_forms().items() if not name.endswith(".grad")}
        if list(found.items()) != list(stated.items()):
            raise InputError(
                f"{code.file}: {code.function}() returns {_spelled(found)}, but the case expects {_spelled(stated)}; "
                "give each one's shape and dtype in the case's `outputs`, "
                "as in `outputs: {out: {shape: b l, dtype: fp32}}`, with `shape: []` for one number"
            )

    def make_input(self, call: ReferenceCall, function: str, name: str) -> Array | None:
        code = _code_of(call)
        with self.functions(code) as function_named:
            import torch

            with torch.random.fork_rng(devices=[]):  # it may draw without the generator that it is given
                generator = torch.default_generator.manual_seed(0)
                maker, dtype = function_named(function), torch_dtype(FORMATS[call.dtype])
                made = _called(code, maker, call.sizes, dtype, generator, **options_for(maker, call.options))
        if not isinstance(made, dict) or not made.keys() <= set(call.tensor_names):
            names = ", ".join(call.tensor_names)
            raise InputError(f"{code.file}: {function}() must return a dictionary of tensors, with keys among {names}")
        if name not in made:
            return None
        array = to_array(made[name])
        found, stated = (name_of(array.dtype), array.shape), (call.format_of(name), call.shape_of(name))
        if found != stated:
            raise InputError(
                f"{code.file}: {function}() makes {_spelled({name: found})}, but the case expects "
                f"{_spelled({name: stated})}; see `shapes`, and `dtype` in `data.{name}`"
            )
        return array

    def request_fields(self, call: ReferenceCall) -> dict[str, object]:
        return request_fields(call)

    def source(self, call: ReferenceCall, language: Language) -> list[str]:
        return source(call, language)

    @contextmanager
    def _operation(self, call: ReferenceCall) -> Iterator[Operation[ReferenceCall]]:
        code = _code_of(call)
        with self.functions(code) as function_named:
            from gemmrepro.references.operation import ReferenceOperation

            yield ReferenceOperation(function_named(code.function))

    @contextmanager
    def functions(self, code: ReferenceCode) -> Iterator[Callable[[str], Callable[..., Any]]]:
        """Gives the file's functions by name. What that code raises is a mistake in the case."""
        if reason := self.obstacle():
            raise InputError(reason)
        folder = cache_folder() / "references" / code.digest

        def function_named(name: str) -> Callable[..., Any]:
            if _MODULE not in sys.modules:
                _import(folder, code)
            if not callable(function := getattr(sys.modules[_MODULE], name, None)):
                raise InputError(f"{code.file}: defines no function `{name}`")
            found: Callable[..., Any] = function
            return found

        # What it prints must not get into a command's JSON.
        with _ONE_AT_A_TIME, _own_modules(folder, code), redirect_stdout(sys.stderr):
            try:
                yield function_named
            except InputError:
                raise
            except (Exception, SystemExit) as error:
                if (line := _line_in(folder, error)) is None:
                    raise
                raise FailingReference(f"{line}: {type(error).__name__}: {error}") from None


def options_for(inputs: Callable[..., Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Those that a case's `inputs` names, after the sizes, the format and the generator."""
    return {name: options[name] for name in list(inspect.signature(inputs).parameters)[3:] if name in options}


def _code_of(call: ReferenceCall) -> ReferenceCode:
    assert call.code
    return call.code


def _called(code: ReferenceCode, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError as error:
        raise InputError(f"{code.file}: {function.__name__}() does not take the case's arguments: {error}") from None
    except ValueError:
        pass  # one of torch's own functions, which has no signature
    return function(*args, **kwargs)


def _import(folder: Path, code: ReferenceCode) -> None:
    for name, text in code.files.items():
        atomic.write_if_changed(folder / name, text)
    importlib.invalidate_caches()
    spec = spec_from_file_location(_MODULE, folder / code.file)
    assert spec and spec.loader
    module = sys.modules[_MODULE] = module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        del sys.modules[_MODULE]
        raise FailingReference(f"{code.file} cannot be imported: {type(error).__name__}: {error}") from None


@contextmanager
def _own_modules(folder: Path, code: ReferenceCode) -> Iterator[None]:
    """Two cases may each have a neighbour of one name, so a case's modules can be imported only in this block."""
    names = {_MODULE} | {name.removesuffix(".py").removesuffix("/__init__").replace("/", ".") for name in code.files}
    names -= {Path(code.file).stem} & sys.modules.keys()  # the file may be named after a module that it imports
    hidden = {name: sys.modules.pop(name) for name in names & sys.modules.keys()}
    sys.modules.update(_LOADED.get(code.digest, {}))
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        _LOADED[code.digest] = {name: sys.modules.pop(name) for name in names & sys.modules.keys()}
        sys.modules.update(hidden)


def _line_in(folder: Path, error: BaseException) -> str | None:
    """The last line of the user's code that the error passed through."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.startswith(str(folder))]
    return f"{Path(frames[-1].filename).name}, line {frames[-1].lineno}" if frames else None


def _spelled(forms: dict[str, tuple[str, tuple[int, ...]]]) -> str:
    return ", ".join(f"`{name}` as {dtype} {list(shape)}" for name, (dtype, shape) in forms.items()) or "no tensor"
