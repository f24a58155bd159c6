"""A case's `checkpoint`: one file that gives several operands, under the names and in the packing that it has."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from gemmrepro.checking.given import from_file
from gemmrepro.checking.omissions import unused_tensors
from gemmrepro.core.formats import name_of
from gemmrepro.core.generators import Unpacking
from gemmrepro.pipeline.backends.base import CaseFile
from gemmrepro.pipeline.cases.fields import Section
from gemmrepro.pipeline.cases.product.operands import ExtraSource
from gemmrepro.pipeline.cases.product.problem import Sweeps
from gemmrepro.pipeline.cases.source import Source
from gemmrepro.products.call import GROUP_ENDS
from gemmrepro.products.checkpoints import unpacked
from gemmrepro.products.operands import SIDES
from gemmrepro.products.packing import STORAGE
from gemmrepro.products.packing.table import canonical_packing


class Checkpoint(Section):
    """It gives each operand that it has, unless the case gives other values for it."""

    file: CaseFile = Field(description="A tensor file, relative to the case file.")
    packing: Annotated[str, AfterValidator(canonical_packing)] | None = Field(None, description=STORAGE["packing"])
    swizzled: bool = Field(False, description=STORAGE["swizzled"])
    ignore: list[str] = Field([], description="Tensors of the file that are no part of the call, or patterns for them.")

    def left_out(self, sweeps: Sweeps) -> list[str]:
        """The file's tensors that are no operands, although the call behind an attached output may have used them."""
        path, how = Path(self.file), self._unpacking(sweeps)
        given = from_file(path, {}, {"packing": self.packing} if self.packing else {}, {}, ignore=self.ignore)
        return unused_tensors(given, (), unpacked(path, how)[1]).parts

    def _unpacking(self, sweeps: Sweeps) -> Unpacking:
        blocks = [sweeps.settings()[f"block_{side}"] for side in SIDES]
        return Unpacking(self.packing, self.swizzled, sweeps.dtype, sweeps.k[0], *blocks)

    def fields(self, sweeps: Sweeps, sources: dict[str, Source | None]) -> dict[str, Any]:
        """The case's `problem` and data, as they are with this file's operands."""
        how = self._unpacking(sweeps)
        tensors, operands = unpacked(Path(self.file), how)
        problem = operands.settings()
        if GROUP_ENDS in tensors:
            problem[GROUP_ENDS] = tensors.pop(GROUP_ENDS).tolist()
        fields: dict[str, Any] = {}
        for name in tensors:
            source = sources[name] or ExtraSource()
            if not source.has_values and getattr(sweeps, name, None) is None:
                fields[name] = source.unpacked_from(self.file, name, how)
        if "b" in fields:
            problem["b_dtype"] = name_of(tensors["b"].dtype)
        stated = sweeps.model_dump(exclude_unset=True)
        return fields | {"problem": Sweeps.model_validate(problem | stated)}
