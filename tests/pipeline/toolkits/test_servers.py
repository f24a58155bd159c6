import base64
import json
import os
import threading
import traceback

import pytest

from gemmrepro.errors import InputError
from gemmrepro.pipeline.toolkits import conda, pypi, runtimes, solve
from gemmrepro.pipeline.toolkits.download import download
from gemmrepro.pipeline.toolkits.lock import Lock


def log_in(monkeypatch, login):
    for name in ("PIP_INDEX_URL", "CONDA_CHANNEL_ALIAS"):
        monkeypatch.setenv(name, os.environ[name].replace("://", f"://{login}@"))


def test_a_password_opens_the_index_and_the_channel(channels, monkeypatch):
    channels.login = "Basic " + base64.b64encode(b"me:p@ss/word").decode()
    log_in(monkeypatch, "me:p%40ss%2Fword")
    channels.wheel("kernels", "1.0", {})
    assert download(pypi.wheel("kernels", "1.0")).exists()
    assert download(channels.conda("library", {})).exists()


def test_a_password_does_not_follow_a_link_to_another_server(channels, monkeypatch):
    log_in(monkeypatch, "me:hunter2")
    package = channels.wheel("kernels", "1.0", {})
    with type(channels)() as other:
        threading.Thread(target=other.serve_forever, args=(0.01,), daemon=True).start()
        other.files = channels.files
        link = {"url": f"http://127.0.0.1:{other.server_port}/pypi/{package.file}"}
        channels.files["/simple/kernels/"] = json.dumps({"files": [channels.listings["kernels"][0] | link]}).encode()
        download(package)
        other.shutdown()
    assert other.logins == [None]


@pytest.mark.parametrize("login", ["me:hunter2", "hunter2", "me:hunter2/more", "me:hunter2#more"])
def test_no_error_repeats_a_password(channels, monkeypatch, login):
    wheel, package = channels.wheel("kernels", "1.0", {}), channels.conda("library", {})
    channels.login = "another"
    log_in(monkeypatch, login)
    attempts = [lambda: download(wheel), lambda: download(package), lambda: conda.solve(["library"])]
    for attempt in [*attempts, lambda: solve.with_package(Lock(packages=[]), wheel, [])]:
        with pytest.raises(InputError) as raised:
            attempt()
        assert "hunter2" not in "".join(traceback.format_exception(raised.value))


def test_a_mirror_need_not_give_sizes_and_times(channels):
    channels.has_pep_700 = False
    served = channels.wheel("kernels", "1.0", {"kernels.py": "pass"})
    assert download(pypi.wheel("kernels", "1.0")).stat().st_size == served.size


def test_apptainer_under_wsl_is_shown_the_driver_of_windows(tmp_path, monkeypatch):
    monkeypatch.setattr(runtimes, "WSL", tmp_path)
    assert runtimes.driver_folders("apptainer")[0] == f"{tmp_path}/lib"
    for gpu in (True, False):
        assert any(str(tmp_path) in word for word in runtimes.wrapper("apptainer", [], "image", [], gpu)) == gpu
