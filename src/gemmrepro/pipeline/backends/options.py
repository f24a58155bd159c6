"""Field types that several backends share, and the text that workers get."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, ByteSize, Field

from gemmrepro.core.formats import canonical

Size = Annotated[ByteSize, Field(le=16 << 30)]
Slices = Annotated[int, Field(ge=1, le=1024)]
Accumulator = Annotated[Literal["fp32", "fp16"], BeforeValidator(lambda name: canonical(str(name)))]


def fields(**options: object) -> dict[str, str]:
    """Options as a request spells them. One that is None is left out."""
    return {
        name: str(int(value) if isinstance(value, int) else value)
        for name, value in options.items()
        if value is not None
    }
