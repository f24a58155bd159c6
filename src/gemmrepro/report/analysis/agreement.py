"""Which outputs at one point agree bit for bit, across implementations and environments."""

from gemmrepro.report.analysis.case_results import CaseResults
from gemmrepro.report.analysis.environments import Environment, grouped
from gemmrepro.report.analysis.result import ResultRow

Member = tuple[Environment, ResultRow]


def agreement(data: CaseResults, point: str) -> list[dict[str, list[Environment]]]:
    """Groups of equal first repeats. Each gives, by implementation, the environments whose output is in the group.

    Outputs of different sizes agree if they do where they overlap. That is not transitive, so an output joins a group
    only if it is known to equal one member and to differ from none.
    """
    compared = data.comparisons[data.comparisons["point"] == point].dropna(subset="identical")
    identical = {
        (data.environment(row["environment"]), frozenset([row["left"], row["right"]])): row["identical"]
        for row in compared.to_dict("records")
    }

    def equal(one: Member, other: Member) -> bool | None:
        """None if that is not known."""
        if one[1].output_sha256 == other[1].output_sha256:
            return True
        names = frozenset([one[1].implementation, other[1].implementation])
        if len(names) == 1:
            return False
        return identical.get((one[0], names)) if one[0] == other[0] else None

    groups: list[list[Member]] = []
    for member in _outputs(data, point):
        for group in groups:
            answers = {equal(member, other) for other in group}
            if True in answers and False not in answers:
                group.append(member)
                break
        else:
            groups.append([member])
    return [_by_implementation(group) for group in groups]


def _outputs(data: CaseResults, point: str) -> list[Member]:
    rows = data.first_repeats_at(point)
    rows = rows[rows["status"] == "ok"]
    return [(data.environment(index), data.result(position)) for position, index in rows["environment"].items()]


def _by_implementation(group: list[Member]) -> dict[str, list[Environment]]:
    members = grouped(group, lambda member: member[1].implementation)
    return {name: [environment for environment, _ in alike] for name, alike in members.items()}
