"""A declared machine's runs are made on its nodes, and held to the CUDA that is seen where the workflow starts."""

from types import SimpleNamespace

from gemmrepro.cli.workflow import Targets
from gemmrepro.pipeline.results.validity import software
from gemmrepro.pipeline.runner import host
from gemmrepro.pipeline.toolkits.project import OVERRIDES

CONFIG = """
version: 1
toolkits: [host]
machines: [{gpu: Stand-in GPU, capability: 9.0, sm_count: 132, driver: 580.10}]
"""
CASE = """
version: 2
title: One product
problem: {m: 8, n: 8, k: 8, dtype: fp16}
implementations: {cublas: {backend: cublas}}
"""


def test_another_cuda_where_the_workflow_starts_outdates_a_run_but_the_nodes_own_view_does_not(tmp_path, monkeypatch):
    (tmp_path / "config/cases").mkdir(parents=True)
    (tmp_path / "config/config.yaml").write_text(CONFIG)
    (tmp_path / "config/cases/one.yaml").write_text(CASE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(OVERRIDES, "{}")
    run = SimpleNamespace(header=SimpleNamespace(toolkit="host"))

    def seen(cuda, starts_the_workflow):
        monkeypatch.setattr(host, "fingerprint", lambda: cuda)
        targets = Targets.load({}, starts_the_workflow)
        return software(targets.project, targets.cases["one"].jobs, run)

    reviewed = seen("old", starts_the_workflow=True)
    assert seen("as a node sees it", starts_the_workflow=False) == reviewed
    assert seen("old", starts_the_workflow=True) == reviewed
    assert seen("new", starts_the_workflow=True) != reviewed
