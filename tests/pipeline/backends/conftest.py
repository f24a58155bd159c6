from contextlib import closing

import pytest
from pipeline.backends.bench import Bench

from gemmrepro.pipeline.runner.machine import probe


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(autouse=True)
def private_cache(cache, monkeypatch):
    monkeypatch.setenv("GEMMREPRO_CACHE", str(cache))


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    with closing(Bench(tmp_path_factory.mktemp("bench"))) as bench:
        yield bench


@pytest.fixture(scope="module")
def gpu_bench(tmp_path_factory):
    with closing(Bench(tmp_path_factory.mktemp("bench"), probe())) as bench:
        yield bench
