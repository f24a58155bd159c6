"""Open a stranger's bundle. Nothing in it is run, and its case can name no file outside it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from gemmrepro.errors import InputError
from gemmrepro.evidence import archive
from gemmrepro.evidence.archive import Damaged
from gemmrepro.evidence.bundle import limits
from gemmrepro.evidence.bundle.contents import BundleContents
from gemmrepro.evidence.bundle.manifest import INPUTS, JUDGEMENTS, REPLY, REPORT, TABLES, Manifest
from gemmrepro.evidence.bundle.portable import code_files, placeholders, sections
from gemmrepro.evidence.foreign import is_well_formed, read_runs, stored_outputs, tabulating
from gemmrepro.judge.judgement import Judgement
from gemmrepro.pipeline.cases.case import Case, case_from
from gemmrepro.pipeline.cases.document import read_document
from gemmrepro.pipeline.results.runs import StoredRun
from gemmrepro.pipeline.runner.records import with_explanations

T = TypeVar("T")


@dataclass(frozen=True)
class _Claim:
    inputs_sha256: str
    output_sha256: str
    judgement: Judgement
    allowed: tuple[str, ...] = ()


@contextmanager
def opened(path: Path) -> Iterator[tuple[BundleContents, Manifest]]:
    with archive.unsealed(path, archive.BUNDLE) as (folder, _):
        try:
            with loaded(folder) as bundle:
                yield bundle
        except InputError as error:
            raise type(error)(f"{path}: {str(error).replace(f'{folder}/', '')}") from None


@contextmanager
def loaded(folder: Path) -> Iterator[tuple[BundleContents, Manifest]]:
    """Of a bundle that `archive.unsealed` has unpacked."""
    manifest = read_json(folder / archive.MANIFEST, Manifest)
    present, case = set(archive.members(folder)) - {archive.MANIFEST}, f"case/{manifest.case}.yaml"
    required = {case, REPLY, REPORT, JUDGEMENTS, INPUTS, *TABLES}
    if missing := sorted({*required, *manifest.members} - present):
        raise Damaged(f"{missing[0]!r:.100} is missing")
    limits.require_small_tensors(manifest.withheld)
    runs = read_runs(folder, limits.RUN_BYTES)
    data = read_document(folder / case)
    files = _named_files(data, manifest, present)
    locks = {f"locks/{run.header.toolkit}{kind}.lock.yaml" for run in runs.values() for kind in ("", ".torch")}
    outputs = {path.relative_to(folder).as_posix() for path in stored_outputs(folder, list(runs.values()))}
    own_runs = {place.as_posix() for place, run in runs.items() if run.header.case == manifest.case}
    known = required | files | locks | outputs | own_runs | {"repro.cu", "repro.py"}
    # Which of these are the neighbours of a kernel is known only once the case is loaded.
    beside_code = {name for name in present if name.startswith(f"case/{manifest.case}/code-")}
    _require_none_extra(present - ((known | beside_code) & set(manifest.members)))
    claims = read_json(folder / JUDGEMENTS, list[_Claim])
    judgements = {
        (claim.inputs_sha256, claim.output_sha256, claim.allowed): with_explanations(claim.judgement)
        for claim in claims
    }
    if not all(map(is_well_formed, judgements.values())):
        raise Damaged(f"{JUDGEMENTS}: a judgement is malformed")
    with placeholders(folder / "case", manifest.withheld):
        limits.require_small_case(data, folder / case, len(runs))
        stored = [StoredRun(run) for run in runs.values()]
        contents = BundleContents(folder, _case(data, folder / case), stored, judgements, manifest.withheld)
        _require_none_extra(beside_code - known - {f"case/{name}" for name in code_files(contents.case)})
        with tabulating("a run or a judgement"):
            _ = contents.rows
        yield contents, manifest


def read_json(path: Path, kind: type[T]) -> T:
    try:
        return TypeAdapter(kind).validate_json(path.read_bytes(), strict=True)
    except ValidationError as invalid:
        mistake = invalid.errors()[0]
        raise Damaged(f"{path.name}: {'.'.join(map(str, mistake['loc'])):.100}: {mistake['msg']}") from None


def _require_none_extra(names: set[str]) -> None:
    if names:
        raise Damaged(f"{min(names)} is extra: it is no part of this evidence")


def _case(data: dict[str, Any], path: Path) -> Case:
    case = case_from(data, path)
    if case.name != path.stem:
        raise Damaged(f"{path.name} is not a name that a case can have")
    return case


def _named_files(data: dict[str, Any], manifest: Manifest, present: set[str]) -> set[str]:
    """Tensors come as safetensors alone, so that nothing of a bundle is ever unpickled or inflated."""
    named = [section["file"] for section in sections(data) if section.get("file") is not None]
    for name in named:
        plain = isinstance(name, str) and name.startswith(f"{manifest.case}/")
        if not (plain and name.endswith((".safetensors", ".py", ".cu"))):
            raise Damaged(f"the case names the file {name!r:.100}, which is not one of the bundle's")
        if (f"case/{name}" in present) == (name in manifest.withheld):
            raise Damaged(f"the case names the file {name!r:.100}, which must be either in the bundle or withheld")
    if unused := sorted(manifest.withheld.keys() - set(named)):
        raise Damaged(f"the manifest withholds {unused[0]}, which the case does not name")
    return {f"case/{name}" for name in named}
