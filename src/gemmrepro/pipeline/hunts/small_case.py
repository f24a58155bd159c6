"""A shrunk product as a case."""

from collections.abc import Mapping
from pathlib import Path

from gemmrepro.core.formats import Array
from gemmrepro.pipeline.cases.case import Case
from gemmrepro.pipeline.cases.saving import describe_backend, write_case
from gemmrepro.pipeline.hunts.case_shrinking import CaseFailure, Shrinker
from gemmrepro.pipeline.hunts.reduced import Reduced
from gemmrepro.pipeline.hunts.subjects import Subject
from gemmrepro.products.case_draft import CaseDraft, Document

_MOST_LITERALS = 64  # elements of a tensor that are written into the case itself
_KEPT_FIELDS = {"ticket", "assumptions", "repeats"}


def write_small_case(path: Path, case: Case, shrinker: Shrinker, reduced: Reduced, failure: CaseFailure) -> Path:
    subject, call = shrinker.subject, shrinker.call(reduced)
    fields = case.document.model_dump(mode="json", include=_KEPT_FIELDS, exclude_defaults=True)
    if reduced.sparsity and reduced.data["a"] is not None:  # a corner of the first `a` has its zeros already
        fields["problem"] = {"sparsity": reduced.sparsity}
    implementations, controls = _implementations(path.parent, case, subject)
    if controls:
        fields["controls"] = controls
    fields["symptom"] = {"of": subject.job.base} | ({"crash": True} if failure.gives_no_output else {})
    title, sources = f"{case.document.title[:290]}, shrunk", _sources(subject, reduced, call.values)
    draft = CaseDraft(path.name, title, call, implementations=implementations, sources=sources, fields=fields)
    return write_case(path.parent, draft)


def _sources(subject: Subject, reduced: Reduced, values: Mapping[str, Array]) -> dict[str, Document]:
    """Values that came from a file stay in one, since a bundle publishes all that a case spells out."""
    sources = {}
    for name, source in reduced.data.items():
        if source is not None:
            sources[name] = source
        elif subject.series.recipes[name].kind != "file" and _can_be_spelled_out(values[name]):
            sources[name] = {"values": values[name].astype(float).tolist()}
    return sources


def _can_be_spelled_out(array: Array) -> bool:
    is_small = array.ndim > 0 and 0 < array.size <= _MOST_LITERALS
    return bool(is_small and array.dtype.kind != "c" and abs(array.astype(float)).max() < 2**53)


def _implementations(folder: Path, case: Case, subject: Subject) -> tuple[Document, Document]:
    """The failing one first, then the others that can be run, and the failing one's controls."""
    failing = subject.job.base
    implementations, controls = {failing: describe_backend(subject.backend, folder)}, {}
    for (name, control), backend in case.backends[subject.series.variant].items():
        if not control and name != failing and backend.backend not in ("attached", "model"):
            implementations[name] = describe_backend(backend, folder)
        elif control and name == failing and not subject.job.control:
            controls[control] = {name: describe_backend(backend, folder)}
    return implementations, controls
