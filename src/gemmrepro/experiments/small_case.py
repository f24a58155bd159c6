"""A shrunk product as a case."""

from pathlib import Path

from gemmrepro.cases.case import Case
from gemmrepro.cases.saving import describe_backend, describe_problem, store, write_case
from gemmrepro.experiments.case_shrinking import Failure, Shrinker
from gemmrepro.experiments.reduced import Reduced

MOST_LITERALS = 64  # elements of a tensor that are written into the case itself


def write_small_case(path: Path, case: Case, shrinker: Shrinker, reduced: Reduced, failure: Failure) -> Path:
    """It keeps the other implementations that can be run, and the failing one's controls."""
    subject, tensors = shrinker.subject, shrinker.tensors(reduced)
    arrays = {name: tensors[name].array for name, source in reduced.data.items() if source is None}
    literal = {
        name: {"values": x.astype(float).tolist()}
        for name, x in arrays.items()
        if 0 < x.size <= MOST_LITERALS and x.ndim and x.dtype.kind != "c" and abs(x.astype(float)).max() < 2**53
    }
    filed = {name: x for name, x in arrays.items() if name not in literal}
    sources = (
        {name: x or {} for name, x in reduced.data.items()}
        | literal
        | (store(path.parent, "inputs", filed) if filed else {})
    )
    document = {"title": f"{case.document.title[:290]}, shrunk"}
    document |= case.document.model_dump(
        mode="json", include={"ticket", "assumptions", "repeats"}, exclude_defaults=True
    )
    small = describe_problem(reduced.problem, sources)
    if reduced.sparsity and "a" not in arrays:
        small["problem"]["sparsity"] = reduced.sparsity
    backends = case.backends[subject.series.variant]
    runnable = {
        name: x for (name, control), x in backends.items() if not control and x.backend not in ("attached", "model")
    }
    runnable = {subject.job.base: subject.backend} | {
        name: x for name, x in runnable.items() if name != subject.job.base
    }
    small["implementations"] = {name: describe_backend(backend, path.parent) for name, backend in runnable.items()}
    small["symptom"] = {"of": subject.job.base} | ({"crash": True} if failure.kind.startswith("crash") else {})
    controls = {
        control: {name: describe_backend(x, path.parent)}
        for (name, control), x in backends.items()
        if control and name == subject.job.base
    }
    return write_case(path, document | small | ({"controls": controls} if controls and not subject.job.control else {}))
