"""Field types that several backends share, and the text that workers get."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, ByteSize, Field

from gemmrepro.operation.formats import canonical
from gemmrepro.testing.capturing import kernel_names

Size = Annotated[ByteSize, Field(le=16 << 30)]
Slices = Annotated[int, Field(ge=1, le=1024)]
Accumulator = Annotated[Literal["fp32", "fp16"], BeforeValidator(lambda name: canonical(str(name)))]

WORKERS = Path(__file__).parent / "workers"
# `capture` uses this file too, so it lives in a layer that both can reach.
_ELSEWHERE = {"kernel_names.py": Path(kernel_names.__file__)}
PYTHON_HARNESS = ("serving.py", "job.py", "provenance.py", "kernel_names.py", "packages.py", "torch_arrays.py")


def sources(*names: str) -> dict[str, str]:
    """Files of `workers/`; the first is the entry point."""
    entry = "main" + Path(names[0]).suffix
    paths = {entry if name == names[0] else name: _ELSEWHERE.get(name, WORKERS / name) for name in names}
    return {name: path.read_text(encoding="utf-8") for name, path in paths.items()}


def fields(**options: object) -> dict[str, str]:
    """Options as a request spells them. One that is None is left out."""
    return {
        name: str(int(value) if isinstance(value, int) else value)
        for name, value in options.items()
        if value is not None
    }
