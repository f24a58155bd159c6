"""Toolkits whose Python has packages of the user's choice."""

import os
from pathlib import Path

import pytest

from gemmrepro.cli.lock import lock
from gemmrepro.errors import InputError
from gemmrepro.pipeline.runner.program import Program
from gemmrepro.pipeline.toolkits import pypi, releases
from gemmrepro.pipeline.toolkits.launcher import prepare
from gemmrepro.pipeline.toolkits.lock import Lock
from gemmrepro.pipeline.toolkits.solve import COMPANIONS


@pytest.fixture
def index(project, channels):
    """`tiny` gets a Python, whose torch asks for one release of `kernels`."""
    python = channels.python({"sitecustomize.py": "import platform; platform.release = lambda: 'locked'"})
    torch = channels.wheel("torch", "1.0", {"torch.py": ""}, needs=["kernels==2.0"])
    Lock(packages=[python, torch]).save(project.root / "containers/tiny.torch.lock.yaml")
    for name in [*COMPANIONS, "tiles"]:
        channels.wheel(name, "1.0", {})
    for release in ("1.0", "2.0"):
        files = {"kernels/assembler": "#!/bin/sh", f"kernels-{release}.data/purelib/extra.py": release}
        channels.wheel("kernels", release, files, needs=["tiles"])
    channels.wheel("kernels", "3.0", {}, "manylinux_2_39_x86_64")
    channels.wheel("torch", "2.0", {})
    channels.wheel("engine", "1.0", {}, needs=["torch==2.0"])


def test_a_package_comes_with_what_it_needs_and_changes_nothing_else(project, index):
    lock("tiny", pip=["Kernels==1.0"])
    versions = {name: wheel.version for name, wheel in project.torch_lock("tiny+kernels-1.0").wheels().items()}
    assert versions == dict.fromkeys(["kernels", "tiles", "torch", *COMPANIONS], "1.0")
    assert project.lock("tiny+kernels-1.0") == project.lock("tiny")


def test_what_a_package_needs_is_decided_by_the_locked_python_and_not_by_this_one(project, channels, index):
    needs = ["tiles; platform_release == 'locked'", "kernels; platform_release != 'locked'"]
    channels.wheel("choosy", "1.0", {}, needs=needs)
    lock("tiny", pip=["choosy"])
    assert project.torch_lock("tiny+choosy-1.0").wheels().keys() == {"choosy", "tiles", "torch", *COMPANIONS}


def test_the_newest_release_is_the_newest_that_the_locked_python_takes(channels):
    channels.wheel("arrays", "0.1", {}, python=">=3.5.*")
    channels.wheel("arrays", "0.2", {}, python="<3.11")
    channels.wheel("arrays", "0.3", {}, tag="cp38-abi3")
    channels.wheel("arrays", "0.4", {}, "any", tag="py2.py3-none", python=">=3.11.4, <4")
    channels.wheel("arrays", "0.5", {}, python=">=3.12")
    channels.wheel("arrays", "0.6", {}, tag="cp312-abi3")
    channels.wheel("arrays", "0.7rc1", {})
    assert [package.version for package in pypi.wheels("arrays")] == ["0.1", "0.3", "0.4"]
    assert releases.newest("arrays") == "0.4"


def test_pythons_that_differ_in_one_package_share_the_others(project, index):
    lock("tiny", pip=["kernels<2"])
    lock("tiny", pip=["kernels"])
    program, sites = Program("python", "python", {"main.py": ""}, ["torch"], needs_gpu=False), []
    for release in ("1.0", "2.0"):
        launch = prepare(project, f"tiny+kernels-{release}", None, [program])[program.key]
        sites.append(Path(launch.command[0]).parents[1] / "lib/python3.11/site-packages")
        assert (sites[-1] / "extra.py").read_text() == release
        assert os.access(sites[-1] / "kernels/assembler", os.X_OK)
    assert (sites[0] / "torch.py").samefile(sites[1] / "torch.py")


@pytest.mark.parametrize(
    ("requirement", "message"),
    [
        ("kernels==3.0", "kernels has 1.0, 2.0"),
        ("absent", "cannot list the releases of absent"),
        ("--index-url=x", "by its name on PyPI"),
        ("kernels @ file:///kernels.whl", "by its name on PyPI"),
        ("engine", "beside the toolkit's other packages"),
    ],
)
def test_a_package_that_cannot_be_locked_is_refused(project, index, requirement, message):
    with pytest.raises(InputError, match=message):
        lock("tiny", pip=[requirement])
    assert not list(project.root.glob("containers/tiny+*"))
