"""These use the real 12.4 image, once it is built. TEST_RUNTIME=podman or docker tries another runtime."""

import os
import subprocess
import time
import uuid
from pathlib import Path

import pytest

from gemmrepro.pipeline.runner.launch import Launch
from gemmrepro.pipeline.runner.worker import Worker
from gemmrepro.pipeline.toolkits import runtimes
from gemmrepro.pipeline.toolkits.config import Config
from gemmrepro.pipeline.toolkits.images import Image
from gemmrepro.pipeline.toolkits.project import Project, shipped


@pytest.fixture
def image():
    image = Image(os.environ.get("TEST_RUNTIME", "apptainer"), Project(shipped(), Config()).lock("12.4"))
    if runtimes.missing(image.runtime) or not image.exists():
        pytest.skip(f"needs `snakemake --cores 1 images --config toolkits=12.4 runtime={image.runtime}`")
    return image


def running(word):
    return word in subprocess.check_output(
        ["sh", "-c", "cat /proc/[0-9]*/cmdline 2>&1; true"], text=True, errors="replace"
    )


def test_a_command_sees_the_image_our_folders_and_none_of_our_variables(image, tmp_path, monkeypatch):
    (folder := tmp_path / 'a "b", $c:d').mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("PRIVATE", "private")
    script = 'cat > written; echo "$PRIVATE"; type -p nvcc'
    said = subprocess.check_output([*image.wrapper(gpu=False), "bash", "-c", script], input="input", text=True)
    assert said.split() == ["/opt/toolkit/bin/nvcc"]
    assert Path("written").read_text() == "input"


def test_a_hung_worker_that_ignores_sigterm_is_ended(image, monkeypatch):
    monkeypatch.setattr("gemmrepro.pipeline.runner.worker._GRACE_SECONDS", 2)
    word = uuid.uuid4().hex
    script = f"""trap '' TERM; read; echo '{{"status": "ok"}}'; while :; do sleep 1; done # {word}"""
    worker = Worker(Launch(["bash", "-c", script], image.wrapper(gpu=False)), {}, timeout=0.2)
    assert worker.ask({})["status"] == "ok"
    assert running(word)
    assert worker.ask({})["reason"].startswith("hung")
    worker.close()
    deadline = time.monotonic() + 20
    while running(word) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not running(word)
