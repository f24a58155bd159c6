"""An operator that a capture suspects goes as a case through `bisect`, and into the evidence."""

import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
from commandline import gemmrepro

from gemmrepro.pipeline.toolkits.lock import Lock
from gemmrepro.pipeline.toolkits.solve import COMPANIONS

# It stands for a release of PyTorch in which one operator is wrong in bf16.
FAULT = """
import torch
library = torch.library.Library("aten", "IMPL")
library.impl("silu", lambda x: x * (x * (1.702 if x.dtype == torch.bfloat16 else 1)).sigmoid(), "CPU")
"""
MODEL = """
import torch, gemmrepro
model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.SiLU()).bfloat16()
with gemmrepro.capture("config/cases") as recording:
    model(torch.randn(8, 32).bfloat16())
print(recording.suspects[0].case)
"""


@pytest.mark.slow
def test_the_release_that_broke_an_operator_reaches_the_reply(project, channels, gpu):
    gpu()
    packages = [channels.python(), *(channels.wheel(name, np.__version__, {}) for name in COMPANIONS)]
    packages.append(channels.wheel("torch", version("torch"), {}))
    Lock(packages=packages).save(Path("containers/tiny.torch.lock.yaml"))
    for release, source in ("1.0", ""), ("2.0", FAULT):
        channels.wheel("kernels", release, {"kernels.py": source, "sitecustomize.py": "import kernels"})
    Path("config").mkdir()
    Path("config/config.yaml").write_text("toolkits: [tiny]\nruntime: none")
    case = subprocess.check_output([sys.executable, "-W", "ignore", "-c", FAULT + MODEL], text=True).strip()

    found = gemmrepro("bisect", case, "--library", "kernels", "--good", "1.0", "--bad", "2.0")
    assert found.status == 0 and "Last good: kernels 1.0 First bad: kernels 2.0" in found.text, found.text
    assert gemmrepro("make-evidence", case, "results/evidence/silu.zip").status == 0
    assert "the first bad one is kernels 2.0" in Path("results/evidence/silu.md").read_text()
    assert "own tensors are left out" in gemmrepro("verify", "results/evidence/silu.zip").text
