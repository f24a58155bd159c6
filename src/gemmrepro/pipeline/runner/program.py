"""What has to be built or found before a worker can start."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Program:
    """A worker's source.

    `cuda` is compiled by the toolkit, `torch` and `python` run under the toolkit's Python, and `builtin` is answered
    by the runner itself, with no GPU.
    """

    name: str
    kind: Literal["cuda", "torch", "python", "builtin"]
    files: dict[str, str] = field(default_factory=dict)  # name: text; the entry point is main.cu or main.py
    libraries: list[str] = field(default_factory=list)  # to link, as in -l; for `python`, the packages that it needs
    cutlass: bool = False  # needs CUTLASS's headers
    needs_gpu: bool = True
    ptx: bool = False  # it is compiled only as far as PTX, which leaves the rest to the driver

    @property
    def key(self) -> str:
        """Changes whenever the source does, so it can name a cached executable."""
        fields = asdict(self)
        if not self.ptx:  # stored job lists name their programs by keys from before that field
            del fields["ptx"]
        return f"{self.name}-{hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()[:12]}"
