"""config/config.yaml."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints, TypeAdapter, field_validator

from gemmrepro.pipeline.cases.document import read_document, validate_document
from gemmrepro.pipeline.runner.machine import Machine

HOST = "host"
Runtime = Literal["apptainer", "docker", "podman", "none"]
Choice = Literal["auto", Runtime]


def _listed(value: Any) -> Any:
    """`--config toolkits=12.4,host` gives one text, and `toolkits=12.4` a number."""
    return re.split(r"\s*,\s*", str(value).strip()) if isinstance(value, str | int | float) else value


Name = Annotated[str, StringConstraints(pattern=r"^\w[\w.+-]*$")]
Names = Annotated[list[Name], BeforeValidator(_listed)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


class DeclaredMachine(_Strict):
    """A GPU that is not here to be probed."""

    gpu: str
    capability: str = Field(pattern=r"^\d+\.\d$")
    sm_count: int = Field(gt=0)
    mig: str = ""
    driver: str = Field(pattern=r"^\d+(\.\d+)*$")
    libcuda: str = Field("", pattern=r"^(\d+(\.\d+)*)?$")
    resources: dict[str, str | int] = {}

    @property
    def machine(self) -> Machine:
        return Machine(self.gpu, self.capability, self.sm_count, self.mig, self.driver, libcuda=self.libcuda)


class Config(_Strict):
    version: Literal[1] = 1
    toolkits: Names = Field(["12.0", "12.4", "12.6", HOST], min_length=1)
    runtime: dict[str, Choice] = {}  # by toolkit, with `default` for the others
    gpu: str | None = None
    torch: bool = True
    cases: Names | None = None
    recorded: Literal["auto", True, False] = "auto"
    timeout: float = Field(120, gt=0, allow_inf_nan=False)
    hunt_seconds: float = Field(300, ge=1, allow_inf_nan=False)
    machines: list[DeclaredMachine] = []

    @field_validator("toolkits", "cases")
    @classmethod
    def _each_once(cls, names: list[str] | None) -> list[str] | None:
        return names and list(dict.fromkeys(names))

    @field_validator("runtime", mode="before")
    @classmethod
    def _one_for_all(cls, value: Any) -> Any:
        return value if isinstance(value, dict) else {"default": value}

    @field_validator("recorded", mode="before")
    @classmethod
    def _any_boolean(cls, value: Any) -> Any:
        try:
            return value if value == "auto" else TypeAdapter(bool).validate_python(value)
        except ValueError:
            raise ValueError(f"should be auto, true or false, not {value!r}") from None


def load_config(path: Path, overrides: dict[str, Any] | None = None) -> Config:
    """With no file at `path`, the defaults."""
    data = read_document(path) if path.exists() else {}
    config = validate_document(data, Config, path)
    return validate_document(data | overrides, Config, Path("--config")) if overrides else config
