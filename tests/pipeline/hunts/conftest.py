import pytest
import standin


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in (standin.NO_GPU | {"GEMMREPRO_CACHE": str(tmp_path / "cache")}).items():
        monkeypatch.setenv(name, value)
