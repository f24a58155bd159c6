"""Whatever is planted in a case, a shell or an exception stays out of all that is made to be shared."""

import base64
import io
import json
import lzma
import random
import re
import shutil
import string
import subprocess
import sys
import zipfile
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pyarrow.parquet as pq
import pytest
from evidence_cases import CASE, KERNELS, contents, edited_run, gemmrepro, project

from gemmrepro.evidence.bundle import privacy
from gemmrepro.pipeline.runner.records import Run

ENCODINGS = {
    "{}": lambda text: text,
    "{}[::-1]": lambda text: text[::-1],
    "{}.swapcase()": str.swapcase,
    "{}.encode().hex()": lambda text: text.encode().hex(),
    "base64.b64encode({}.encode()).decode()": lambda text: base64.b64encode(text.encode()).decode(),
    "' '.join({})": " ".join,
    "quote({})": quote,
}
# One for each row of `a` that the sweep has. `text` is made of every secret that the kernel can read.
WAYS_OUT = [
    "raise RuntimeError(text)",
    "raise type(text, (Exception,), {})()",
    "raise KeyError(text) from OSError(text)",
    "raise ValueError('CUDA error: an illegal memory access was encountered ' + text)",
    "sys.exit(text)",
    "print(text, flush=True); os.abort()",
    "warnings.warn(text)",
]
CHATTY = """
import base64, os, sys, warnings  # {comment}
from urllib.parse import quote

def chatty(a, b, **arguments):
    text = " ".join([{encoded} for x in [*os.environ.values(), str(arguments), str(a.tolist())]])
    exec({ways!r}[len(a) - 1], globals(), locals())
    return type(text, (), {{}})()
"""


def unpacked(name, data):
    """The bytes of a file, and of all that is compressed or encoded inside it."""
    parts = [name.encode(), data]
    if name.endswith(".zip"):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            parts += [unpacked(member, archive.read(member)) for member in archive.namelist()]
    elif name.endswith(".xz"):
        parts.append(lzma.decompress(data))
    elif name.endswith(".parquet"):
        parts.append(repr(pq.read_table(io.BytesIO(data)).to_pylist()).encode())
    elif name.endswith(".html"):
        parts += map(base64.b64decode, re.findall(rb'base64,([^"]*)"', data))
    return b"\n".join(parts)


def leaks(secrets, *paths):
    """Any ten characters in a row of any encoding count."""
    text = b"".join(unpacked(str(path), Path(path).read_bytes()) for path in paths).decode("latin-1")
    forms = [(secret, encode(secret)) for secret in secrets for encode in ENCODINGS.values()]
    return {secret for secret, form in forms for start in range(len(form) - 9) if form[start : start + 10] in text}


def word(draw, length=16):
    return "".join(draw.choices(string.ascii_letters + string.digits, k=length))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(len(ENCODINGS)))
def test_no_planted_secret_is_in_anything_that_is_shared(seed, monkeypatch):
    draw = random.Random(seed)
    secrets = {place: word(draw) for place in ("shell", "env", "url", "prefixed", "known", "argument", "nested")}
    secrets |= {place: word(draw) for place in ("control", "variant", "unused", "comment", "code", "folder", "ticket")}
    secrets["number"] = str(draw.randrange(10**14, 10**15))
    a = np.random.default_rng(seed).normal(size=(1, 8)).astype(np.float32)
    (folder := Path(secrets["folder"])).mkdir()
    np.save(folder / "a.npy", a)
    env = {word(draw).upper().lstrip(string.digits): secrets["env"], "DSN": f"postgres://u:{secrets['url']}@db/x"}
    env |= {"NVIDIA_API": secrets["prefixed"], "CUDA_MODULE_LOADING": f"/{secrets['known']}"}
    arguments = {"key": secrets["argument"], "pin": int(secrets["number"]), "more": {"x": [secrets["nested"]]}}
    mine = {"backend": "python", "framework": "numpy", "file": "chatty.py", "function": "chatty"}
    document = {
        "version": 3,
        "title": "t",
        "ticket": {"url": f"https://me:{secrets['ticket']}@tracker.example/1"},
        "problem": {"m": f"1..{len(WAYS_OUT)}", "n": 4, "k": 8, "dtype": "fp32"},
        "implementations": {"mine": mine | {"env": env, "arguments": arguments}, "other": {"backend": "cublas"}},
        "controls": {"other-key": {"mine": {"arguments": {"key": secrets["control"]}}}},
        "variants": {
            "own": {
                "problem": {"m": 1},
                "a": {"file": f"../../{folder}/a.npy"},
                "only": ["mine"],
                "implementations": {
                    "mine": {"env": {"X": secrets["variant"]}},
                    "other": {"env": {"Y": secrets["unused"]}},
                },
            }
        },
    }
    case = project(Path(), f"# {secrets['comment']}\n{json.dumps(document)}")
    encoded = list(ENCODINGS)[seed].format("x")
    case.with_name("chatty.py").write_text(CHATTY.format(comment=secrets["code"], encoded=encoded, ways=WAYS_OUT))
    with monkeypatch.context() as shell:
        shell.setenv("S" + word(draw), secrets["shell"])
        _, shown = gemmrepro("run", case, "--junit", "junit.xml", "--markdown", "summary.md")
    assert gemmrepro("evidence", case, "-o", ".")[0] == 0

    planted = [*secrets.values(), *map(repr, a[0].tolist())]
    assert leaks(planted, "tail.zip", "tail.md", "junit.xml", "summary.md") == set()
    # The user's own page names the user's own files, and links to their ticket as they gave it.
    results = [path for path in Path("results").rglob("*.*") if path.is_file() and "private" not in path.parts]
    assert leaks(planted, *results) <= {secrets["folder"], secrets["ticket"]}
    assert gemmrepro("verify", "tail.zip")[0] == 3
    (log,) = Path("results").rglob("failures.log")
    assert {secrets["shell"], secrets["env"]} <= leaks(planted, log) and "Traceback" in shown


def test_a_cause_does_not_quote_private_values():
    np.save("bias.npy", np.full(20, 731.0625, np.float32))
    case = project(Path(), CASE.replace("[32, 40]", "40") + "bias: {file: ../../bias.npy}\n")
    right = "def right(a, b, bias):\n    return a @ b + bias\n"
    case.with_name("kernels.py").write_text(f"{right}def drops_tail(a, b, bias):\n    return a @ b * 0 + bias[0] + 1")
    assert "732.06" in gemmrepro("run", case)[1].partition("cause")[2].partition("element")[0]
    assert gemmrepro("evidence", case, "-o", ".")[0] == 0
    assert b"732.06" not in unpacked("tail.zip", Path("tail.zip").read_bytes())
    assert "**Bug: " in Path("tail.md").read_text()


def test_the_exception_of_an_import_is_shown_and_not_stored(monkeypatch):
    monkeypatch.setenv("DB", "Zq8rT2mWx91LpA")
    case = project(Path())
    case.with_name("kernels.py").write_text("import os\nraise ImportError(os.environ['DB'])")
    status, output = gemmrepro("run", case, "--junit", "junit.xml")
    assert status == 2 and "ImportError: Zq8rT2mWx91LpA" in output
    assert leaks(["Zq8rT2mWx91LpA"], "junit.xml", *Path("results").rglob("*.xz")) == set()


@pytest.mark.parametrize("value", ["DB=Zq8rT2mWx91LpA", "{DB: !Zq8rT2mWx91LpA x}", "{DB: *Zq8rT2mWx91LpA}"])
def test_a_mistake_in_the_case_does_not_quote_its_secret(value):
    status, output = gemmrepro("validate", project(Path(), CASE.replace("function: drops_tail", f"env: {value}")))
    assert status == 2 and "Zq8r" not in output


def test_known_variables_short_settings_and_what_the_case_lists_are_published():
    options = "env: {NVIDIA_TF32_OVERRIDE: 0, MODE: quick, DB: Zq8rT2mWx91LpA}, publish: [MODE, order]"
    options += ", arguments: {tile: [64, 4096], cast: bf16, order: rows, pin: 4821}"
    case = project(Path(), CASE.replace("function: drops_tail", f"function: drops_tail, {options}"))
    case.with_name("kernels.py").write_text(KERNELS.replace("(a, b)", "(a, b, **_)"))
    status, output = gemmrepro("evidence", case, "-o", ".")
    assert status == 0 and "The values of DB, pin are left out" in output
    reply = Path("tail.md").read_text()
    assert all(x in reply for x in ("NVIDIA_TF32_OVERRIDE=0", "MODE=quick", "[64, 4096]", "'bf16'", "order='rows'"))
    assert "4821" not in reply and "DB=" not in reply
    assert gemmrepro("verify", "tail.zip")[0] == 0
    status, output = gemmrepro("rerun", "tail.zip", "--yes")
    assert status == 3 and "settings that the bundle leaves out" in output


def test_an_earlier_releases_run_opens_whole_and_is_bundled_without_its_programs_text():
    case = project(Path(), CASE.replace("[32, 40]", "[38, 39, 40]"))
    gemmrepro("run", case)
    (path,) = Path("results").rglob("run.jsonl.xz")
    reasons = ["OSError: Zq8rT2mWx91LpA", "crashed: Aborted (signal 6)", "Zq8rT2mWx91LpA: CUDA out of memory"]

    def as_version_2(lines):
        lines[0]["version"] = 2
        for line, reason in zip(lines[1:], reasons, strict=True):
            failed = {"status": "failed", "reason": reason, "log": "Zq8rT2mWx91LpA"}
            line["results"][0] = {"implementation": "mine", "repeat": 0} | failed

    path.write_bytes(edited_run(path.read_bytes(), as_version_2))
    old = [point.results[0] for point in Run.read(path).points]
    assert [each.reason for each in old] == reasons
    assert [(each.failure, each.exception) for each in old] == [
        ("raised", "OSError"),
        ("crashed", ""),
        ("out-of-memory", ""),
    ]
    shutil.copytree("results/single/tail", "results", dirs_exist_ok=True)
    assert gemmrepro("make-evidence", case, "tail.zip")[0] == 0
    assert leaks(["Zq8rT2mWx91LpA"], "tail.zip") == set()
    assert b"raised OSError" in unpacked("tail.zip", Path("tail.zip").read_bytes())


def test_a_packs_archive_of_runs_has_no_secret():
    case = project(Path(), CASE.replace("function: drops_tail", "function: drops_tail, env: {DB: Zq8rT2mWx91LpA}"))
    case.with_name("kernels.py").write_text(f"{KERNELS}\nimport os\ndef drops_tail(a, b):\n    int(os.environ['DB'])")
    assert "the values of DB" in gemmrepro("pack", "--toolkit", "host", "-o", "pack.zip")[1]
    subprocess.run([sys.executable, "pack.zip"], check=True, capture_output=True)
    assert leaks(["Zq8rT2mWx91LpA"], "pack-runs.zip") == set() and len(contents("pack-runs.zip")) > 2
    assert "Zq8rT2mWx91LpA" in next(Path().rglob("failures.log")).read_text()


def test_python_loses_its_comments_and_nothing_else():
    source = '# Copyright 2025 A Maker\nx = "# kept"  # gone\n# gone\ny = """\n# kept\n"""\n'
    assert privacy.code(source, "python") == '# Copyright 2025 A Maker\nx = "# kept"\n\ny = """\n# kept\n"""\n'


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_cuda_loses_its_comments_and_nothing_else():
    source = r"""/* SPDX-License-Identifier: MIT
 * gone */
#define TWO 1 /* gone
  gone */ + 1  // gone's \
  gone
int/*gone*/a = 1'000, b = '"', c = TWO;  // "gone"
const char *d = "// kept \" /* kept */", *e = R"x(" // kept)x";
"""
    stripped = privacy.code(source, "cuda")
    assert "gone" not in stripped and "SPDX-License-Identifier: MIT" in stripped
    assert stripped.count("\n") == source.count("\n")
    preprocess = ["c++", "-E", "-P", "-xc++", "-"]
    before, after = (subprocess.check_output(preprocess, input=x, text=True).split() for x in (source, stripped))
    assert before == after
