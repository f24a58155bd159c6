import pytest
from evidence_cases import gemmrepro, project
from standin import NO_GPU


@pytest.fixture(scope="session")
def _cache_of_our_own(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


# A wider scope would last for the whole run, and hide the GPU from the tests that need it.
@pytest.fixture(scope="module", autouse=True)
def _no_gpu_and_a_cache_of_our_own(_cache_of_our_own):
    with pytest.MonkeyPatch.context() as patch:
        set_apart(patch, _cache_of_our_own)
        yield


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def bundle(tmp_path_factory, _cache_of_our_own):
    """Of the case `tail`, whose project lies round it."""
    with pytest.MonkeyPatch.context() as patch:
        set_apart(patch, _cache_of_our_own)
        patch.chdir(folder := tmp_path_factory.mktemp("bundle"))
        assert gemmrepro("evidence", project(folder), "-o", ".")[0] == 0
    return folder / "tail.zip"


def set_apart(patch, cache):
    for name, value in (NO_GPU | {"GEMMREPRO_CACHE": str(cache)}).items():
        patch.setenv(name, value)
