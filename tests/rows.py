"""Invented rows for a case, to test what the findings make of them. No GPU is behind them."""

import json
from itertools import combinations
from pathlib import Path

from gemmrepro.evidence.page import section_of
from gemmrepro.pipeline.cases.case import case_from
from gemmrepro.pipeline.results.schema import COMPARISONS, RESULTS
from gemmrepro.pipeline.runner.machine import Machine
from gemmrepro.report.analysis.case_results import CaseResults
from gemmrepro.report.findings import findings
from gemmrepro.report.reproduction import WholeCase
from gemmrepro.report.terminal import account
from gemmrepro.report.wording import say

CUBLAS = {"12.0": "12.0.1", "12.4": "12.4.5", "12.6": "12.6.4", "host": "13.1.0"}
DEFECT = {"verdict": "defect", "permitted": None, "cause": "The terms for k = 8 to 15 are missing.", "max_error": 8.0,
          "mean_error": 8.0, "where": '{"k": [[8, 15]]}', "output_sha256": "f" * 64}  # fmt: skip


def case_of(name="ticket", **fields):
    document = {
        "version": 1,
        "title": "Two products differ",
        "problem": {"m": [1, 8, 16, 128], "n": 8, "k": 16, "dtype": "bf16"},
        "implementations": {"ours": {"backend": "cublaslt"}, "theirs": {"backend": "cublas"}},
    }
    return case_from(document | fields, Path(f"{name}.yaml"))


def environment(toolkit, gpu="NVIDIA H100 80GB HBM3", driver="580.95.05", cublas=None, mig="", **fields):
    """`driver` is the kernel's module, which is also the libcuda unless the toolkit's name has another."""
    software, _, libcuda = toolkit.partition("+driver-")
    version = cublas or CUBLAS[software]
    libraries = [{"name": "cublasLt", "version": version, "sha256": version}]
    libraries.append({"name": "cudart", "version": "13.0" if toolkit == "host" else software, "sha256": None})
    machine = Machine(gpu, "9.0", 132, mig, driver).name if gpu else "cpu"
    drivers = {"driver": libcuda or driver, "kernel_driver": driver}
    return {"machine": machine, "toolkit": toolkit, "gpu": gpu, "libraries": libraries} | drivers | fields


def rows(case, change=lambda row: None, environments=None):
    """Healthy and equal outputs, but for what `change` returns. Two outputs differ by as much as their errors do."""
    results, comparisons = [], []
    for where in environments or map(environment, CUBLAS):
        for series, point in case.jobs.points():
            place = {"case": case.name, "point": point.name, "variant": series.variant, **point.axes, **where}
            repeats, out_dtype = range(case.document.repeats), series.problem.out_dtype
            here = [_result(place, job, i, out_dtype) for job in series.implementations for i in repeats]
            here = [_settled(row | (change(row) or {})) for row in here]
            results += here
            ran = [row for row in here if row["repeat"] == 0 and row["status"] == "ok"]
            comparisons += [_comparison(place, left, right) for left, right in combinations(ran, 2)]
    return results, comparisons


def data_of(case, change=lambda row: None, environments=None):
    return CaseResults.of_rows(case, *rows(case, change, environments))


def found(case, change=lambda row: None, environments=None):
    return findings(data_of(case, change, environments))


def section(data):
    return section_of(data, findings(data), WholeCase.of(data.case.path), lambda result: None)


def words(findings):
    """All that a terminal is told, on one line."""
    return " ".join(account(findings).split())


def headline(findings):
    return say("verdict.headline", findings)


def workarounds(findings):
    return [each.workaround for each in findings.advice if each.workaround]


def _result(place, job, repeat, out_dtype):
    healthy = {"status": "ok", "verdict": "rounding", "cause": "It is within rounding.", "permitted": True}
    figures = {"max_error": 0.25, "mean_error": 0.03, "non_finite": 0, "time_ms": 0.01, "output_sha256": place["point"]}
    ran = {"kernels": ["plain_kernel"], "split_k": 1, "reduction": "none", "judged": "full", "date": "2026-01-02T03:04"}
    origin = (
        {"origin": "modelled", "device": "model"} if job.backend == "model" else {"origin": "measured", "device": "gpu"}
    )
    named = {"implementation": job.name, "base": job.base, "control": job.control, "backend": job.backend}
    return (
        dict.fromkeys(RESULTS.names)
        | healthy
        | figures
        | ran
        | origin
        | named
        | place
        | {"repeat": repeat, "settings": json.dumps(job.resize), "out_dtype": out_dtype}
    )


def _settled(row):
    if row["status"] == "ok":
        return row
    unknown = ["verdict", "cause", "permitted", "max_error", "mean_error", "output_sha256", "time_ms", "judged"]
    return row | dict.fromkeys(unknown + ["origin"] * (row["status"] != "failed"))


def _comparison(place, left, right):
    differing = int(left["output_sha256"] != right["output_sha256"])
    gaps = {f"{kind}_diff": abs(left[f"{kind}_error"] - right[f"{kind}_error"]) for kind in ("max", "mean")}
    pair = {
        "left": left["implementation"],
        "right": right["implementation"],
        "status": "ok",
        "identical": not differing,
    }
    counts = {"differing": differing, "not_close": differing, "sum_diff": 100 * gaps["mean_diff"]}
    return {name: place.get(name) for name in COMPARISONS.names} | pair | counts | gaps
