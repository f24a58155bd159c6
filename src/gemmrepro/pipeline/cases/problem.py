"""A case's `problem`: the operation, and the axes that it sweeps."""

import math
from itertools import pairwise, product
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, create_model, model_validator

from gemmrepro.pipeline.cases.fields import MAX_POINTS, Format, Section, Sparsities, Sweep
from gemmrepro.pipeline.runner.jobs import Axes
from gemmrepro.products.activations import ACTIVATIONS, activation_named
from gemmrepro.products.groups import Axis
from gemmrepro.products.operands import OPERANDS, SETTINGS

AXES = ("batch", "m", "n", "k", "sparsity")
NUMBERS = [name for name, row in OPERANDS.items() if row.is_number]
MAX_GROUPS = 4096

_Size = Annotated[int, Field(ge=1, lt=2**31)]


def _known_activation(name: str) -> str:
    activation_named(name)
    return name


_Activation = Annotated[str, AfterValidator(_known_activation), Field(json_schema_extra={"enum": [*ACTIVATIONS]})]

# What `problem` takes from the tables of the operation.
_FIELDS: dict[str, Any] = {name: (float | None, Field(None, description=OPERANDS[name].help)) for name in NUMBERS}
for _name, _help in SETTINGS.items():
    _FIELDS[_name] = (
        (_Activation if _name == "activation" else tuple[_Size, _Size]) | None,
        Field(None, description=_help),
    )
_Operation = create_model("Operation", __base__=Section, **_FIELDS)


class Sweeps(_Operation):
    """Every combination of the values given is a point."""

    m: Sweep = Field(description="Rows of `a` and of the output.")
    n: Sweep = Field(description="Columns of `b` and of the output.")
    k: Sweep = Field(description="The length of each dot product.")
    batch: Sweep | None = None
    sparsity: Sparsities | None = Field(None, description="Percent of `a` set to zero, or `2:4`.")
    dtype: Format = Field(description="The format of `a`, and by default of `b`.")
    b_dtype: Format | None = Field(None, description="The format of `b`, such as uint4 for a quantised weight.")
    out_dtype: Format | None = Field(
        None, description="By default `dtype`; bf16 for fp8; int32 for int8, or fp32 if scaled."
    )
    shared_b: bool = Field(False, description="One `b` for every batch, as with a 3-D input to a linear layer.")
    group_ends: list[Annotated[int, Field(ge=0)]] | None = Field(
        None, min_length=1, max_length=MAX_GROUPS, description=OPERANDS["group_ends"].help
    )
    groups_cut: Axis = Field("m", description="The size that `group_ends` cuts.")

    @model_validator(mode="after")
    def _can_be_run(self) -> Self:
        if 0 in (*self.m, *self.n, *(self.batch or ())):
            raise ValueError("m, n and batch must be at least 1")
        if math.prod(map(len, self.axes().values())) > MAX_POINTS:
            raise ValueError(f"the sweeps make more than the limit of {MAX_POINTS:,} points")
        if self.sparsity == ["2:4"] and any(k % 4 for k in self.k):
            raise ValueError("`2:4` sparsity needs k to be a multiple of 4")
        if self.shared_b and self.batch is None:
            raise ValueError("`shared_b` needs `batch`")
        activation = self.settings()["activation"]
        if activation and ACTIVATIONS[activation].gated and any(n % 2 for n in self.n):
            raise ValueError(f"{activation} pairs columns, so n must be even")
        return self

    @model_validator(mode="after")
    def _groups_fit(self) -> Self:
        if self.group_ends is None:
            if "groups_cut" in self.model_fields_set:
                raise ValueError("`groups_cut` needs `group_ends`")
            return self
        if self.batch is not None:
            raise ValueError("give `batch` or `group_ends`, not both")
        extent = min(getattr(self, self.groups_cut))
        if any(end > later for end, later in pairwise([*self.group_ends, extent])):
            raise ValueError(
                f"`group_ends` must rise to at most {self.groups_cut} = {extent}; if these are the groups' sizes, "
                "give their running sum"
            )
        return self

    def settings(self) -> dict[str, Any]:
        return self.model_dump(include=set(SETTINGS))

    def axes(self) -> dict[str, list[int | str]]:
        return {axis: values for axis in AXES if (values := getattr(self, axis)) is not None}

    def points(self) -> list[Axes]:
        axes = self.axes()
        return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]


def point_name(variant: str, axes: Axes) -> str:
    """Such as `m=128 n=4096 k=4096`, after the variant's name if there is one."""
    return " ".join([variant, *(f"{axis}={value}" for axis, value in axes.items())]).strip()
