import json
import lzma
import platform
import shutil
from pathlib import Path

import numpy as np
import pytest
from evidence_cases import CASE, KERNELS, contents, gemmrepro, project

from gemmrepro.evidence.bundle import limits
from gemmrepro.evidence.bundle.reply import markdown

CHATTY = """
def noisy(a, b):
    import os
    print("gpubox" + "17", {name: os.environ[name] for name in ("OTHER", "LOGNAME", "HF_TOKEN")}, os.environ["OTHER"])
    raise OSError(os.environ["HOME"])
"""


def everything_in(path):
    members = contents(path)
    return b"".join(
        [*map(str.encode, members), *(lzma.decompress(d) if n.endswith(".xz") else d for n, d in members.items())]
    )


def test_the_same_results_give_the_same_bytes_in_another_folder(bundle):
    shutil.copytree(bundle.parent, ".", dirs_exist_ok=True)
    assert gemmrepro("evidence", "config/cases/tail.yaml", "-o", "again")[0] == 0
    assert Path("again/tail.zip").read_bytes() == bundle.read_bytes()
    assert Path("again/tail.md").read_bytes() == contents(bundle)["reply.md"]


def test_a_changed_case_is_run_again(bundle):
    shutil.copytree(bundle.parent, ".", dirs_exist_ok=True)
    gemmrepro("evidence", project(Path(), CASE.replace("drops_tail", "right")), "-o", ".")
    assert "| not-reproduced |" in Path("tail.md").read_text()


def test_the_reply_has_the_finding_the_table_the_workaround_and_an_element(bundle):
    reply = contents(bundle)["reply.md"].decode()
    assert all(part in reply for part in ("k = 32 to 39", "| host | reproduced |", "Call `right`.", "`out["))


def test_users_text_is_no_markup_link_or_mention():
    text = markdown("# <img src=x> [a](b) | @team #12 https://example.org\n- `as_code` ```")
    assert text.startswith(r"\# \<img src=x> \[a\](b) \| ") and text.endswith(r"- `as_code` \`\`\`")
    assert not any(part in text for part in ("@team", "#12", "://", "\n"))


def test_no_name_home_or_variable_leaves(monkeypatch, tmp_path):
    monkeypatch.setattr(platform, "node", lambda: "gpubox17.example.org")
    for name, value in {
        "LOGNAME": "quentin",
        "HOME": str(home := tmp_path / "quentin"),
        "OTHER": "s3cr3t-value",
    }.items():
        monkeypatch.setenv(name, value)
    home.mkdir()
    (home / "quentin.py").write_text(f"# By quentin, in {home}/work\n{KERNELS}{CHATTY}")
    case = CASE.replace("kernels.py", str(home / "quentin.py"))
    case += f"  noisy: {{mine: {{function: noisy, env: {{HF_TOKEN: hf_abc, CACHE: {home}/cache}}}}}}\n"
    assert gemmrepro("evidence", project(Path(), case), "-o", ".")[0] == 0
    published = everything_in("tail.zip")
    assert b"OSError" in published
    assert [
        text for text in ("quentin", "gpubox17", "s3cr3t", "hf_abc", str(tmp_path)) if text.encode() in published
    ] == []
    assert gemmrepro("verify", "tail.zip")[0] == 0


@pytest.fixture
def own_tensors():
    a, unrelated = np.random.default_rng(0).normal(size=(2, 12, 40)).astype(np.float32)
    np.savez("data.npz", a=a, unrelated=unrelated)
    case = CASE.replace("[32, 40]", "40") + "a: {file: ../../data.npz, tensor: a}\n"
    return project(Path(), case), a, unrelated


def test_own_tensors_and_what_is_made_of_them_stay_at_home(own_tensors):
    case, a, _ = own_tensors
    gemmrepro("evidence", case, "-o", ".")
    assert not any(name.startswith(("outputs/", "repro.")) or "safetensors" in name for name in contents("tail.zip"))
    assert a[0].tobytes() not in everything_in("tail.zip") and b'"got"' not in everything_in("tail.zip")
    status, output = gemmrepro("verify", "tail.zip")
    assert status == 3 and "NOT VERIFIED" in output and "0 of the 3 rows" in output
    status, output = gemmrepro("rerun", "tail.zip", "--yes")
    assert status == 2 and "--with-tensors" in output


def test_asked_for_only_the_tensors_that_the_case_uses_go_in(own_tensors):
    case, a, unrelated = own_tensors
    gemmrepro("evidence", case, "-o", ".", "--with-tensors")
    assert a.tobytes() in everything_in("tail.zip") and unrelated[0].tobytes() not in everything_in("tail.zip")
    assert gemmrepro("verify", "tail.zip")[0] == 0


def test_an_attached_output_is_the_users_own_too():
    np.save("out.npy", np.full((12, 20), 1.2345, np.float32))
    attached = "  theirs: {backend: attached, file: ../../out.npy}\nsymptom"
    case = project(Path(), CASE.replace("[32, 40]", "40").replace("symptom", attached))
    gemmrepro("evidence", case, "-o", "without")
    assert np.float32([1.2345] * 4).tobytes() not in everything_in("without/tail.zip")
    status, output = gemmrepro("verify", "without/tail.zip")
    assert status == 3 and "3 of the 4 rows" in output
    gemmrepro("evidence", case, "-o", "with", "--with-tensors")
    assert gemmrepro("verify", "with/tail.zip")[0] == 0


def test_outputs_past_the_size_limit_stay_behind_the_least_telling_first(monkeypatch):
    monkeypatch.setattr(limits, "ZIP_BYTES", 3_000_000 + 600_000)
    status, output = gemmrepro("evidence", project(Path(), CASE.replace("n: 20", "n: 5000")), "-o", ".")
    assert status == 0 and "1 kept outputs had no plan and no room" in output
    claims = json.loads(contents("tail.zip")["judgements.json"])
    (defect,) = (claim["output_sha256"] for claim in claims if claim["judgement"]["verdict"] == "defect")
    assert f"outputs/{defect}.bin" in contents("tail.zip")


def test_code_runs_only_in_a_rerun_that_was_agreed_to(tmp_path):
    case, trace = project(Path()), tmp_path / "ran"
    case.with_name("kernels.py").write_text(f"import os\nopen(os.environ['TRACE'], 'w')\n{KERNELS}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRACE", str(trace))
        gemmrepro("evidence", case, "-o", ".")
        trace.unlink()
        assert gemmrepro("verify", "tail.zip")[0] == 0
        for typed in ("n\n", ""):
            status, output = gemmrepro("rerun", "tail.zip", typed=typed)
            assert status == 2 and "case/tail/kernels.py" in output
        assert not trace.exists()
        status, output = gemmrepro("rerun", "tail.zip", typed="y\n")
    assert status == 1 and "The same bits in 6 of the 6 jobs" in output and trace.exists()


def test_a_rerun_says_what_differs(monkeypatch):
    case = project(Path())
    case.with_name("kernels.py").write_text("import os\n" + KERNELS.replace("// 16 * 16", "- int(os.environ['LOST'])"))
    monkeypatch.setenv("LOST", "8")
    gemmrepro("evidence", case, "-o", ".")
    monkeypatch.setenv("LOST", "0")
    status, output = gemmrepro("rerun", "tail.zip", "--yes")
    assert status == 0 and "mine: the verdict defect becomes rounding" in output
    assert "The same bits in 4 of the 6 jobs" in output


def test_a_rerun_asks_before_it_sets_the_environment():
    cublas = "{backend: cublas, env: {LD_PRELOAD: x.so}, publish: [LD_PRELOAD]}"
    case = CASE.split("implementations")[0] + f"implementations: {{cublas: {cublas}}}"
    gemmrepro("evidence", project(Path(), case), "-o", ".")
    assert "holds no measured output" in gemmrepro("verify", "tail.zip")[1]
    status, output = gemmrepro("rerun", "tail.zip")
    assert status == 2 and 'LD_PRELOAD="x.so"' in output
