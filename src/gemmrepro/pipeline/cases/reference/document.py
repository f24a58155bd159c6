"""The case of any function that has a reference. Loading it runs none of that code, and needs no torch."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, JsonValue, StringConstraints, field_validator, model_validator

from gemmrepro.core.formats import FORMATS, is_integer
from gemmrepro.pipeline.backends.base import CaseFile
from gemmrepro.pipeline.backends.neighbours import neighbours, read_source
from gemmrepro.pipeline.backends.python import with_numbers
from gemmrepro.pipeline.backends.user_code import Identifier
from gemmrepro.pipeline.cases.document import at_field
from gemmrepro.pipeline.cases.fields import Format, Name, Section, Sweep, require_few_points
from gemmrepro.pipeline.cases.model import CaseDocument, Swept, Variant, variant_prefix
from gemmrepro.pipeline.cases.reference.tensors import ArgumentSource, Returned, Shape, require_apart
from gemmrepro.pipeline.cases.source import require_size
from gemmrepro.references.call import ReferenceCall, ReferenceCode, Slot

MAX_TENSORS = 32  # that a function takes, and that it returns
_NO_AXES = ("variant", "sparsity")  # a symptom's `at` has other uses for these names

Options = Annotated[dict[Identifier, JsonValue], AfterValidator(with_numbers)]
OutputName = Annotated[str, StringConstraints(pattern=r"^out(\[[^\n]{1,60}\])*$", max_length=200)]


class ReferenceFile(Section):
    """It may be given as `FILE.py:FUNCTION`."""

    file: CaseFile = Field(description="The source, relative to the case file.")
    function: Identifier

    @model_validator(mode="before")
    @classmethod
    def _or_in_one_word(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        file, colon, function = value.rpartition(":")
        if not colon:
            raise ValueError("give the file and the function, as in `attention.py:reference`")
        return {"file": file.strip(" :"), "function": function.strip()}

    @model_validator(mode="after")
    def _is_source(self) -> Self:
        if self.file.suffix != ".py":
            raise ValueError(f"{self.file.name} is no .py file")
        self.code()
        return self

    def code(self) -> ReferenceCode:
        files = neighbours(self.file, is_python=True) | {self.file.name: read_source(self.file)}
        return ReferenceCode(files, self.file.name, self.function)


class ReferenceVariant(Variant):
    """Each of `shapes`, `sizes`, `options` and `data` replaces only the entries that it has."""

    shapes: dict[Identifier, Shape] = Field({}, max_length=MAX_TENSORS)
    outputs: dict[OutputName, Returned] | None = Field(None, min_length=1, max_length=MAX_TENSORS)
    sizes: dict[Identifier, Sweep] = Field({})
    dtype: Format | None = None
    options: Options = Field({})
    gradients: bool | None = None
    inputs: Identifier | None = None
    data: dict[Identifier, ArgumentSource] = Field({})


class ReferenceDocument(CaseDocument):
    version: Literal[3]
    reference: ReferenceFile = Field(description="The PyTorch function that says what is right.")
    shapes: dict[Identifier, Shape] = Field(
        min_length=1, max_length=MAX_TENSORS, description="The axes of each tensor that it takes, in their order."
    )
    outputs: dict[OutputName, Returned] | None = Field(
        None, min_length=1, max_length=MAX_TENSORS, description="What it returns; by default one like its first tensor."
    )
    sizes: dict[Identifier, Sweep] = Field(min_length=1, description="Of each axis. Every combination is a point.")
    dtype: Format | None = Field(None, description="The format of each tensor that names none.")
    options: Options = Field({}, description="Keywords for the reference and for every implementation.")
    gradients: bool = Field(False, description="Also judge the gradient of each floating-point argument.")
    inputs: Identifier | None = Field(None, description="A function of the reference's file that makes tensors.")
    data: dict[Identifier, ArgumentSource] = Field({}, description="Each tensor's values, format and layout.")
    variants: dict[Name, ReferenceVariant] = Field({}, max_length=16)
    models: dict[Name, dict[Name, str]] = Field({}, max_length=0, description="Only a product has plans to replay.")

    @field_validator("inputs", mode="before")
    @classmethod
    def _is_only_a_name(cls, value: Any) -> Any:
        if isinstance(value, str) and ":" in value:
            raise ValueError("give only the name of a function, which must be in the reference's file")
        return value

    def axes_of(self, variant: str, path: Path) -> dict[str, list[int]]:
        sizes = self._as_in(variant).sizes
        with at_field(path, f"{variant_prefix(variant)}sizes"):
            require_few_points(sizes)
            for axis, values in sizes.items():
                if axis in _NO_AXES:
                    raise ValueError(f"no axis may be called `{axis}`")
                if 0 in values:
                    raise ValueError(f"`{axis}` must be at least 1")
        return sizes

    def swept(self, variant: str, path: Path) -> Swept:
        case, prefix, axes = self._as_in(variant), variant_prefix(variant), self.axes_of(variant, path)
        with at_field(path, f"{prefix}data"):
            if unknown := sorted(case.data.keys() - case.shapes.keys()):
                raise ValueError(f"{unknown[0]!r} is no tensor in `shapes`; allowed: {', '.join(case.shapes)}")
        with at_field(path, f"{prefix}options"):
            if twice := sorted(case.options.keys() & case.shapes.keys()):
                raise ValueError(f"`{twice[0]}` is also a tensor in `shapes`")
        sources = {name: case.data.get(name, ArgumentSource()).asking(case.inputs or "") for name in case.shapes}
        arguments = []
        for name, shape in case.shapes.items():
            with at_field(path, f"{prefix}data.{name}"):
                arguments.append(sources[name].argument(name, shape, case.dtype))
        with at_field(path, f"{prefix}outputs"):
            outputs = case._outputs(arguments)
        with at_field(path, f"{prefix}sizes"):
            _require_each_axis([*arguments, *outputs], axes)
        first = {axis: values[0] for axis, values in axes.items()}
        call = ReferenceCall(first, tuple(arguments), tuple(outputs), case.options, case.gradients)
        call = replace(call, dtype=case.dtype or arguments[0].format, code=self.reference.code())
        with at_field(path, f"{prefix}outputs"):
            largest = call.at({axis: values[-1] for axis, values in axes.items()})
            for slot in outputs:
                shape_there, storage = largest.shape_of(slot.name), largest.storage_of(slot.name)
                require_apart(shape_there, storage.steps)
                require_size(shape_there, storage.length_for(shape_there))
        return Swept(call, axes, sources, _unsized(call), "sizes", "data.")

    def _as_in(self, variant: str) -> Self:
        changes = self.variants.get(variant, ReferenceVariant())
        fields = {name: getattr(self, name) | getattr(changes, name) for name in ("shapes", "sizes", "options", "data")}
        for name in ("outputs", "dtype", "gradients", "inputs"):
            if getattr(changes, name) is not None:
                fields[name] = getattr(changes, name)
        return self.model_copy(update=fields)

    def _outputs(self, arguments: list[Slot]) -> list[Slot]:
        first = arguments[0]
        returned = self.outputs or {"out": Returned(shape=first.axes)}
        slots = [each.upstream.slot(name, each.shape, each.dtype or first.format) for name, each in returned.items()]
        if self.gradients:
            leaves = [slot for slot in arguments if not is_integer(FORMATS[slot.format])]
            slots += [Slot(f"{slot.name}.grad", slot.axes, slot.format) for slot in leaves]
        if taken := [slot.name for slot in arguments if slot.name in returned]:
            raise ValueError(f"`{taken[0]}` is the name of an output, so give the tensor in `shapes` another")
        return slots


def _unsized(call: ReferenceCall) -> dict[str, Any]:
    """Stored runs have the digest of this. It leaves out what is unset, so that a new field leaves them valid."""
    fields = asdict(replace(call, axes={}))
    for group in ("arguments", "outputs"):
        fields[group] = [{name: x for name, x in slot.items() if x or x == ()} for slot in fields[group]]
    return fields


def _require_each_axis(slots: list[Slot], sizes: dict[str, list[int]]) -> None:
    for slot in slots:
        for axis in slot.named_axes:
            if axis not in sizes:
                raise ValueError(f"`{slot.name}` has the axis `{axis}`, which has no size here")
