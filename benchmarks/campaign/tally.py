"""Counts both kinds of mistake, and lists each one."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from corpus import Record
from faults import FAULTS
from judging import Answer

from gemmrepro.judge.steps import ONLY_IF_ALLOWED


class Result(NamedTuple):
    record: Record
    answer: Answer

    @property
    def is_faulty(self) -> bool:
        return bool(self.record.product.fault)

    @property
    def counts_by_default(self) -> bool:
        """Without `allow`, a needless loss of precision is no fault, and a cast of the inputs is not healthy."""
        product = self.record.product
        is_precision_fault = self.is_faulty and FAULTS[product.fault].precision
        return not is_precision_fault and not set(product.allow) & set(ONLY_IF_ALLOWED)

    def is_mistaken(self, passes: bool) -> bool:
        """A check that raises an exception has given no right answer, whatever the output."""
        return passes == self.is_faulty or self.answer.verdict == "error"


# Each column gives whether it holds of a result, or None if the result does not count in that column.
Column = Callable[[Result], bool | None]


def _wrong_by_default(result: Result) -> bool | None:
    passes = result.answer.verdict in ("rounding", "reduced-precision")
    return result.is_mistaken(passes) if result.counts_by_default else None


def _wrong_with_allow(result: Result) -> bool:
    return result.is_mistaken(result.answer.permitted)


def _wrong_by_assert_close(result: Result) -> bool:
    return result.answer.is_close == result.is_faulty


def _called_a_defect(result: Result) -> bool | None:
    return result.answer.verdict == "defect" if result.counts_by_default else None


def _replayed(result: Result) -> bool | None:
    return None if result.record.changed else result.answer.replayed


_HEALTHY_COLUMNS: dict[str, Column] = {
    "Called a defect": _called_a_defect,
    "Fail by default": _wrong_by_default,
    "Fail with their own `allow`": _wrong_with_allow,
    "Fail `assert_close`": _wrong_by_assert_close,
    "Replayed, of the repeatable": _replayed,
}
_FAULTY_COLUMNS: dict[str, Column] = {
    "Called a defect": _called_a_defect,
    "Pass by default": _wrong_by_default,
    "Pass with their own `allow`": _wrong_with_allow,
    "Pass `assert_close`": _wrong_by_assert_close,
}


def summary(records: list[Record], answers: dict[str, Answer]) -> str:
    """In Markdown."""
    results = _results(records, answers)
    healthy = [result for result in results if not result.is_faulty]
    families: dict[str, list[Result]] = {}
    for result in healthy:
        families.setdefault(result.record.product.family, []).append(result)
    faulty = [result for result in results if result.is_faulty]
    kinds = {
        "mistakes": [result for result in faulty if result.counts_by_default],
        "counted only with `allow`": [result for result in faulty if not result.counts_by_default],
    }

    failed = sum(bool(record.failed) for record in records)
    harmless = sum(record.is_harmless for record in records)
    counts = {
        "Products drawn": len(records),
        "Did not run": failed,
        "Faults that changed no element, and are not counted": harmless,
        "Not judged in the time given": len(records) - failed - harmless - len(results),
        "Judged": len(results),
        "Made `check` raise an exception": sum(result.answer.verdict == "error" for result in results),
        "Ran on": "; ".join(sorted({f"{record.device}, {record.software}" for record in records if record.device})),
    }
    parts = [
        table("Healthy outputs", families | {"all": healthy}, _HEALTHY_COLUMNS),
        table("Faulty outputs", kinds | {"all": faulty}, _FAULTY_COLUMNS),
        "".join(f"- {label}: {value}\n" for label, value in counts.items()),
    ]
    return "\n".join(parts)


def misses(records: list[Record], answers: dict[str, Answer]) -> str:
    """A line for each product that `check` got wrong, or that has no answer."""
    lines = []
    for result in _results(records, answers):
        record, answer = result
        columns = {"by default": _wrong_by_default, "with its `allow`": _wrong_with_allow}
        if ways := [way for way, column in columns.items() if column(result)]:
            line = f"- {record.product}: wrong {' and '.join(ways)}."
            if result.is_faulty:
                line += f" The fault changed {record.changed} elements, by {record.distance:.1e} of the output's norm."
            lines.append(f"{line}\n  `{answer.verdict}`: {answer.cause}\n")
    for record in records:
        if record.product.name not in answers and not record.is_harmless:
            lines.append(f"- {record.product}: {record.failed or 'not judged in the time given'}\n")
    return "".join(lines)


def _results(records: list[Record], answers: dict[str, Answer]) -> list[Result]:
    return [Result(record, answers[record.product.name]) for record in records if record.product.name in answers]


def table(title: str, rows: dict[str, list[Any]], columns: dict[str, Any]) -> str:
    lines = [[title, *columns], ["---"] * (len(columns) + 1)]
    for label, results in rows.items():
        lines.append([label, *(_share(map(column, results)) for column in columns.values())])
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def _share(marks: Iterable[bool | None]) -> str:
    counted = [mark for mark in marks if mark is not None]
    if not counted:
        return "not counted"
    return f"{sum(counted)} of {len(counted)} ({sum(counted) / len(counted):.1%})"
