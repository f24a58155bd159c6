"""The user's own CUDA file as an implementation."""

import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from gemmrepro.pipeline.backends.cuda_source import CudaCall, OwnKernels
from gemmrepro.pipeline.backends.description import CallDescription, Change, Detail, plain_details, size_in_words
from gemmrepro.pipeline.backends.neighbours import with_headers_inside
from gemmrepro.pipeline.backends.options import Size, fields
from gemmrepro.pipeline.backends.user_code import Identifier, UserCode
from gemmrepro.products.call import Problem

_HERE = Path(__file__).parent
# What `-arch=native` does not offer, since it exists on one architecture alone.
_OWN_INSTRUCTIONS = re.compile(r"wgmma|setmaxnreg|tcgen05|__CUDA_ARCH_FEAT_|__CUDA_ARCH_SPECIFIC__")


class Cuda(UserCode, OwnKernels):
    """A CUDA file that defines `void launch(const gemmrepro::Call&)`, compiled under each toolkit."""

    backend: Literal["cuda"] = "cuda"
    workspace: Size = Field(0, validate_default=True, description="Scratch memory for the call, such as `32 MiB`.")
    libraries: tuple[Literal["cublas", "cublasLt", "cusparse"], ...] = Field((), description="Libraries to link.")
    cutlass: bool = Field(False, description="Whether the file includes CUTLASS's headers.")
    defines: dict[Identifier, Annotated[int, Field(ge=-(2**31), lt=2**31)]] = Field(
        {}, description="Integer macros to define before the file."
    )

    def call(self, problem: Problem) -> CudaCall:
        macros = "".join(f"#define {name} {value}\n" for name, value in self.defines.items())
        source = with_headers_inside(self.source(), self.neighbours())
        return CudaCall(
            _HERE / "user.cuh",
            "gemmrepro::user::prepare",
            list(self.libraries),
            user_code={"defines.cuh": macros, "user_code.cuh": source},
            cutlass=self.cutlass,
            target="own-instructions" if self.cutlass or _OWN_INSTRUCTIONS.search(source) else "native",
            ptx=self.ptx,
        )

    def names_used(self, problem: Problem) -> set[str]:
        return super().names_used(problem) | {"named"}  # the file may look up any operand

    def request(self) -> dict[str, str]:
        return fields(workspace=self.workspace)

    def describe_call(self, problem: Problem) -> CallDescription:
        details = [Detail("File", self.file.spelling), *plain_details(problem)]
        details.append(Detail("Workspace", size_in_words(self.workspace)))
        if flags := [*self._macro_flags(), *self._library_flags()]:
            details.append(Detail("Compiled with", " ".join(flags)))
        return CallDescription("launch", tuple(details))

    def describe_options(self, problem: Problem) -> list[Change]:
        macros, libraries = " ".join(self._macro_flags()), " ".join(self._library_flags())
        return [
            *super().describe_options(problem),
            Change("workspace", f"Give the kernel a workspace of {size_in_words(self.workspace)}"),
            Change("libraries", "Link with" if libraries else "Link with no library", libraries),
            Change(
                "cutlass", "Compile with CUTLASS's headers" if self.cutlass else "Compile without CUTLASS's headers"
            ),
            Change("defines", "Compile with" if macros else "Compile with no macro defined", macros),
            self.describe_compiling(),
        ]

    def _macro_flags(self) -> list[str]:
        return [f"-D{name}={value}" for name, value in self.defines.items()]

    def _library_flags(self) -> list[str]:
        return [f"-l{name}" for name in self.libraries]
