"""Where one output's errors sit: the largest in each block of rows and columns."""

import hashlib
import json
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gemmrepro import atomic
from gemmrepro.core.formats import Array, differ, interleaved, is_integer, round_to, widen
from gemmrepro.pipeline.cases.case import Case
from gemmrepro.pipeline.results.runs import StoredRun, run_path, store_of
from gemmrepro.pipeline.runner.inputs import Inputs
from gemmrepro.pipeline.runner.records import Run
from gemmrepro.products.complex import as_real, is_complex
from gemmrepro.products.exact import quick_exact
from gemmrepro.products.groups import cut_axis, split_groups
from gemmrepro.products.operands import Operands
from gemmrepro.products.product import Product
from gemmrepro.report.analysis.result import ResultRow

VERSION = 1  # keys cached maps
_MOST_BLOCKS = (128, 16)  # along the output's longer side, and its shorter one


@dataclass(frozen=True)
class ErrorMap:
    output_sha256: str
    shape: list[int]  # rows, columns; batches, and groups that cut k, are laid over each other
    block: list[int]
    errors: list[list[float]]  # infinite where a NaN or an infinity is out of place


def error_map(case: Case, result: ResultRow, results: Path, recorded: Path | None = None) -> ErrorMap | None:
    """Of a result of the runs in those folders. None if its output was not kept."""
    store = store_of(results, recorded)
    if not result.output_sha256 or not store.has(result.output_sha256):
        return None
    root = recorded if recorded and result.recorded else results
    stored = StoredRun(Run.read(run_path(root, result.environment.machine, result.environment.toolkit, case.name)))
    series, point = next((series, point) for series, point in case.jobs.points() if point.name == result.point)
    job = next(job for job in series.implementations if job.name == result.implementation)
    output = next(out for _, out in stored.results(series, point, job) if out and out.sha256 == result.output_sha256)
    tensors = Inputs(Path(case.jobs.folder)).of(series, point, job)
    out = store.get(output, tensors)
    assert out is not None
    return map_of(tensors.operands(), out, output.sha256)


def map_of(operands: Operands, out: Array, output_sha256: str) -> ErrorMap:
    """Blocks are powers of two, as a kernel's tiles are, so that a periodic fault stays in sight."""
    shape = list(out.shape[-2:])
    most = _MOST_BLOCKS if shape[0] > shape[1] else _MOST_BLOCKS[::-1]
    block = [1 << (math.ceil(size / limit) - 1).bit_length() for size, limit in zip(shape, most, strict=True)]
    errors = np.zeros([math.ceil(size / step) for size, step in zip(shape, block, strict=True)])
    rows, columns = (np.arange(size) // step for size, step in zip(shape, block, strict=True))
    for product, its_rows, its_columns in _plain_products(operands, out, rows, columns):
        for region in product.tiles():
            blocks = np.ix_(its_rows[region.rows], its_columns[region.columns])
            np.maximum.at(errors, blocks, _errors(product.take(region)).max(axis=0))
    return ErrorMap(output_sha256, shape, block, errors.tolist())


def _plain_products(
    operands: Operands, out: Array, rows: Array, columns: Array
) -> Iterator[tuple[Product, Array, Array]]:
    """The real, ungrouped products that make up `out`, and which of `rows` and `columns` each of their lines is."""
    if operands.group_ends is not None:
        axis = cut_axis(operands)
        for group in split_groups(operands):
            its_rows = rows[group.start : group.end] if axis == "m" else rows
            its_columns = columns[group.start : group.end] if axis == "n" else columns
            yield from _plain_products(group.operands, out[group.place], its_rows, its_columns)
    elif is_complex(operands):
        yield Product.of(as_real(operands), interleaved(out)), rows, columns.repeat(2)
    else:
        yield Product.of(operands, out), rows, columns


def _errors(piece: Product) -> Array:
    out = piece.tensors["out"]
    with np.errstate(all="ignore"):
        exact, got = quick_exact(piece), widen(out)
        rounded = exact if is_integer(out.dtype) else widen(round_to(exact, out.dtype))
        finite = np.isfinite(got) & np.isfinite(rounded)
        return np.where(finite, np.abs(got - exact), np.where(differ(got, rounded), np.inf, 0))


def cached_error_map(case: Case, results: Path, recorded: Path | None, result: ResultRow) -> ErrorMap | None:
    """A map costs a whole exact product, so `results` keeps it by the hashes of the inputs and the output."""
    if not result.output_sha256:
        return None
    key = hashlib.sha256(f"{result.inputs_sha256} {result.output_sha256}".encode()).hexdigest()
    path = results / "maps" / f"{VERSION}-{key}.json"
    with suppress(FileNotFoundError, ValueError):  # one that is damaged is made again
        return ErrorMap(**json.loads(path.read_bytes()))
    if found := error_map(case, result, results, recorded):
        atomic.write_bytes(path, json.dumps(vars(found)).encode())
    return found
