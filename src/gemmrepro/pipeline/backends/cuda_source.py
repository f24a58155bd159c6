"""The source of a CUDA backend's call, from which both its worker and its reproducers are made.

The worker compiles the backend's files and the harness as they are. A reproducer holds the same files as one text.
To keep that text short, a file can mark a part with `//: if NAME or NAME` and `//: end`. The reproducer leaves the part
out unless its calls use one of those names, which `names_used` lists.
"""

import re
from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pydantic import Field

from gemmrepro.pipeline.backends.base import Backend
from gemmrepro.pipeline.backends.description import CallDescription, Change, Detail
from gemmrepro.pipeline.runner.program import Program
from gemmrepro.products.call import Problem

CUDA_HARNESS = Path(__file__).parent / "harness" / "cuda"

_OWN_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)
# One file closes a namespace, and the next, after its first comment, opens it again.
_REOPENED_NAMESPACE = re.compile(r"\}  // namespace (\S+)\n\n(?P<comment>(?://.*\n)+)\nnamespace \1 \{\n")
_PART_STARTS, _PART_ENDS = "//: if ", "//: end"

# What a reproducer must be compiled for: any GPU, if it has no kernels of its own; the one that runs it; that one, with
# the instructions that later GPUs lack; or Hopper. A worker is always compiled in the third way.
Target = Literal["any", "native", "own-instructions", "hopper"]


@dataclass(frozen=True)
class CudaCall:
    file: Path  # in the backend's folder
    prepare: str  # the function in it that takes a job and returns the call to make
    libraries: list[str] = field(default_factory=list)  # to link, as in -l
    parameters: list[str] = field(default_factory=list)  # if `prepare` is a template: the members of its argument
    user_code: dict[str, str] = field(default_factory=dict)  # file name: text. These come last, in this order
    cutlass: bool = False  # needs CUTLASS's headers
    target: Target = "any"
    logs_algorithm: bool = False  # in cuBLASLt's log
    ptx: bool = False  # nvcc stops at PTX, and the driver compiles that


class CudaBackend(Backend):
    """A backend that nvcc compiles."""

    @abstractmethod
    def call(self, problem: Problem) -> CudaCall:
        """As with `program`, it must not depend on sizes."""

    def program(self, problem: Problem) -> Program:
        call = self.call(problem)
        headers = [call.file, CUDA_HARNESS / "harness.cuh"]
        if call.logs_algorithm:
            headers.insert(1, CUDA_HARNESS / "blas_log.cuh")
        files = {"main.cu": _worker(call, headers)} | _with_includes(headers) | call.user_code
        return Program(self.backend, "cuda", files, [*call.libraries, "cupti"], cutlass=call.cutlass, ptx=call.ptx)

    def names_used(self, problem: Problem) -> set[str]:
        """The backend, its options, the formats, operands and settings, and `batch` and `named` where they apply."""
        names = {self.backend, *self.request(), *problem.numbers, *problem.tensor_names, *problem.settings()}
        names |= {problem.dtype, problem.format_of("b"), problem.out_dtype}
        if problem.batch is not None:
            names.add("batch")
        if problem.is_complex or any(not has_own_field(problem, name) for name in problem.tensor_names):
            names.add("named")  # operands are looked up by name
        return names


class OwnKernels(CudaBackend):
    """A backend whose kernels are compiled with its worker. A library's come ready made."""

    ptx: bool = Field(False, description="Let the driver compile the kernels from PTX, in place of the toolkit.")

    def describe(self, problem: Problem) -> CallDescription:
        function, details = super().describe(problem)
        if self.ptx:
            details += (Detail("Compiled by", "the driver, from PTX"),)
        return CallDescription(function, details)

    def describe_compiling(self) -> Change:
        how = "to PTX alone, so that the driver compiles that" if self.ptx else "to machine code with nvcc"
        return Change("ptx", f"Compile the kernel {how}")


def has_own_field(problem: Problem, tensor: str) -> bool:
    """Whether `gemmrepro::Call` has a pointer for this tensor, in the form that the problem gives it."""
    if tensor in ("c", "bias"):
        return problem.extras[tensor] == problem.usual_extra(tensor)
    return tensor in ("a", "b")


def in_one_text(files: Iterable[Path], used: Collection[str]) -> str:
    """These files and those that they include, without the parts that are not used."""
    includes: dict[str, None] = {}  # in order, since not all of CUTLASS's headers stand alone
    seen: set[Path] = set()
    texts: list[str] = []

    def add(file: Path) -> None:
        seen.add(file)
        lines = []
        for line in _used_lines(file.read_text(encoding="utf-8"), used):
            if own := _OWN_INCLUDE.fullmatch(line):
                if (included := _included(file, own[1])) not in seen:
                    add(included)
            elif line.startswith("#include <"):
                includes[line] = None
            elif line != "#pragma once":
                lines.append(line)
        texts.append("\n".join(lines))

    for file in files:
        if file not in seen:
            add(file)
    text = re.sub(r"\n{3,}", "\n\n", "\n\n".join(["\n".join(includes), *texts]))
    return _REOPENED_NAMESPACE.sub(r"\g<comment>", text).strip()


def _used_lines(text: str, used: Collection[str]) -> Iterator[str]:
    parts_kept: list[bool] = []  # for each part that the line lies in
    for line in text.splitlines():
        if line.strip().startswith(_PART_STARTS):
            names = line.strip().removeprefix(_PART_STARTS).split(" or ")
            parts_kept.append(any(name in used for name in names))
        elif line.strip() == _PART_ENDS:
            parts_kept.pop()
        elif all(parts_kept):
            yield line


def _worker(call: CudaCall, headers: list[Path]) -> str:
    lines = [f'#include "{header.name}"' for header in headers]
    arguments = [call.prepare]
    if call.parameters:
        lines += ["struct Parameters {", *call.parameters, "};"]
        arguments = [f"{call.prepare}<Parameters>"]
    if call.logs_algorithm:
        arguments.append("gemmrepro::launch_and_note_algorithm")
    lines.append(f"int main() {{ return gemmrepro::serve({', '.join(arguments)}); }}")
    if call.user_code:
        lines.append("#define main gemmrepro_unused_main")  # a reporter's file often is a whole program
        lines += [f'#include "{name}"' for name in call.user_code]
    return "\n".join(lines) + "\n"


def _with_includes(files: Iterable[Path]) -> dict[str, str]:
    """The text of each by its bare name, since a worker is compiled in one folder."""
    texts: dict[str, str] = {}
    for file in files:
        texts[file.name] = file.read_text(encoding="utf-8")
        texts |= _with_includes(_included(file, name) for name in _OWN_INCLUDE.findall(texts[file.name]))
    return texts


def _included(includer: Path, name: str) -> Path:
    """A header is looked for beside the file that includes it, and then in the harness."""
    beside = includer.with_name(name)
    return beside if beside.exists() else CUDA_HARNESS / name
