"""The evidence of a case that has a reference, which is a user's code like any other."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from evidence_cases import contents, edited_run, gemmrepro, rezip
from reference_cases import CODE, FAULTY, ON_CPU, WINDOWED, write_case

from gemmrepro.evidence.bundle import making
from gemmrepro.pipeline.cases.case import load_case
from gemmrepro.pipeline.hunts.case_targets import targets_of
from gemmrepro.references.call import ReferenceCode

SECRET = "hunter2"
# It leaves a mark wherever it is imported. Its lines have comments, and a cause quotes such a line.
MARKING = CODE.replace("(-1) @ v.float()).to(q.dtype)", f"(-1) @ v.float()).to(q.dtype)  # {SECRET}") + (
    f"\nopen('it-ran', 'w').close()  # {SECRET}\nHOME = '/home/alice/data'\n"
)


def evidence_of(folder, code=CODE, *options, **changes):
    status, said = gemmrepro("evidence", write_case(folder, code, **changes), "-o", folder, *options)
    assert status == 0, said
    return folder / "attention.zip"


@pytest.fixture(scope="module")
def zipped(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("reference"))
        return evidence_of(folder, MARKING)


def reproduce(path, edit=("", "")):
    """Where gemmrepro cannot be imported."""
    Path("repro.py").write_text(contents(path)["repro.py"].decode().replace(*edit))
    Path("gemmrepro.py").write_text("raise ImportError")
    return subprocess.run([sys.executable, "repro.py"], capture_output=True, text=True, env=os.environ)


def test_a_bundles_copy_of_a_reference_has_the_digest_that_runs_hold():
    def digest(text, name="a.py"):
        return ReferenceCode({name: text}, name, "f").public_digest

    assert digest("x = '/home/alice/x'  # note\n") == digest("x = '/home/user/x'\n", "file-1.py")
    assert digest("x = 1\n") != digest("x = 2\n")


@pytest.mark.slow
def test_verify_runs_no_reference_and_so_verifies_no_verdict(zipped):
    status, said = gemmrepro("verify", zipped)
    assert status == 3 and not Path("it-ran").exists()
    assert "It claims, and this is not verified:" in said and "Judged again from their bytes: 0 of" in said
    assert "NOT VERIFIED" in said and "read case/attention/attention.py" in said


@pytest.mark.slow
def test_verify_judges_with_the_verifiers_own_copy_and_with_no_other_code(zipped):
    status, said = gemmrepro("verify", zipped, "--reference", zipped.with_name("attention.py"))
    assert status == 0 and "Verified" in said and "Judged again from their bytes: 0 of" not in said
    Path("other.py").write_text(MARKING.replace("-math.inf", "-1e4").replace("it-ran", "other-ran"))
    status, said = gemmrepro("verify", zipped, "--reference", "other.py")
    assert status == 2 and "is other code than" in said and not Path("other-ran").exists()
    assert gemmrepro("verify", zipped, "--reference", "absent.py")[0] == 2


@pytest.mark.slow
def test_a_products_bundle_takes_no_reference(bundle, zipped):
    status, said = gemmrepro("verify", bundle, "--reference", zipped.with_name("attention.py"))
    assert status == 2 and "needs no --reference" in said


@pytest.mark.slow
def test_no_comment_and_no_home_folder_of_a_reference_is_published(zipped):
    members = contents(zipped)
    runs = [
        edited_run(data, lambda lines: members.update(runs=json.dumps(lines).encode()))
        for name, data in [*members.items()]
        if name.startswith("runs/")
    ]
    assert runs and b"(`return (scores.masked_fill" in members["reply.md"]
    assert not [name for name, data in members.items() if SECRET.encode() in data or b"alice" in data]


@pytest.mark.slow
def test_a_reference_outside_the_bundle_is_refused(zipped):
    members = contents(zipped)
    outside = zipped.with_name("attention.py")
    case = members["case/attention.yaml"].decode()
    line = next(line for line in case.splitlines() if line.startswith("reference:"))
    members["case/attention.yaml"] = case.replace(line, f"reference: {outside}:reference").encode()
    status, said = gemmrepro("verify", rezip("forged.zip", members))
    assert status == 1 and "not one of the bundle's" in said


@pytest.mark.slow
def test_a_value_that_the_output_does_not_have_is_caught_without_the_reference(zipped, monkeypatch):
    def misquoted(judgement, *_):
        element = judgement.element
        return replace(judgement, element=element and replace(element, got=element.got + 1))

    monkeypatch.setattr(making, "shareable_judgement", misquoted)
    status, said = gemmrepro("verify", evidence_of(Path.cwd()))
    assert status == 1 and "does not have that value" in said


@pytest.mark.slow
def test_a_wrong_figure_of_one_output_is_caught(monkeypatch):
    def understated(judgement, *_):
        outputs = [replace(each, errors=replace(each.errors, max_abs=0.0)) for each in judgement.outputs]
        return replace(judgement, outputs=outputs)

    monkeypatch.setattr(making, "shareable_judgement", understated)
    status, said = gemmrepro("verify", evidence_of(Path.cwd()), "--reference", "attention.py")
    assert status == 1 and "the error figure max_abs of q.grad is given as 0.0" in said


@pytest.mark.slow
def test_the_options_of_inputs_reach_a_reproducer_and_a_hunt(tmp_path):
    kernel = "\n\ndef narrow(q, k, v, mask, window):\n    return reference(q, k, v, mask.triu(-2))\n"
    mine = {"mine": ON_CPU | {"function": "narrow"}}
    changes = {"inputs": "windowed", "options": {"window": 4}, "implementations": mine, "controls": None}
    path = evidence_of(tmp_path, WINDOWED + kernel, **changes)
    assert reproduce(path).returncode == 1
    assert reproduce(path, ("triu(-2)", "triu(-3)")).returncode == 0
    (target,) = targets_of(load_case(tmp_path / "attention.yaml"), {})
    assert target.hunted.tensors(target.hunted.space.smallest_point.having(l=9))["mask"].sum(1).max() == 4


@pytest.mark.slow
def test_rerun_asks_before_it_runs_the_reference_and_import_never_copies_it(zipped):
    status, said = gemmrepro("rerun", zipped, typed="n\n")
    assert status == 2 and "the code in case/attention/attention.py" in said
    Path("config/cases").mkdir(parents=True)
    Path("config/config.yaml").write_text("toolkits: [host]\n")
    status, said = gemmrepro("import", zipped)
    assert status == 0 and "Its case is not copied" in said and not Path("it-ran").exists()
    status, said = gemmrepro("rerun", zipped, "--yes")
    assert status == 1 and "The same bits in 4 of the 4 jobs" in said


@pytest.mark.slow
def test_a_bundle_and_a_pack_bring_their_runs_to_the_reporters_project(zipped):
    write_case(Path("config/cases"), MARKING)
    Path("config/config.yaml").write_text("toolkits: [host]\n")
    status, said = gemmrepro("import", zipped)
    assert (status, said.strip()) == (0, "Imported 1 runs; 0 were here already.")
    Path("results").rename("from-the-bundle")
    assert gemmrepro("pack", "-o", "pack.zip")[0] == 0
    subprocess.run([sys.executable, "pack.zip"], check=True, env=os.environ | {"PYTHONPATH": ""})
    status, said = gemmrepro("import", "pack-runs.zip")
    assert (status, said.strip()) == (0, "Imported 1 runs; 0 were here already.")


@pytest.mark.slow
def test_the_reproducer_shows_the_fault_and_passes_once_it_is_mended(zipped):
    failing = reproduce(zipped)
    assert failing.returncode == 1 and "FAILED" in failing.stdout, failing.stderr
    claimed = contents(zipped)["reply.md"].decode().partition("**Check by hand.**")[2].splitlines()[0]
    element, _, values = failing.stdout.splitlines()[1].partition(": got ")
    got, _, expected = values.partition(", expected ")
    assert f"`{element}` = {got}, and the exact value is {expected}." in claimed
    assert reproduce(zipped, ("// 16 * 16", "")).returncode == 0


@pytest.mark.slow
def test_a_reproducer_keeps_layouts_keywords_and_a_reference_whose_names_the_kernel_has_too(tmp_path):
    check = "    assert (q.stride(), k.stride(1), v.storage_offset() % 16) == ((384, 8, 16, 1), 0, 3)\n    keys ="
    (tmp_path / "kernel.py").write_text(CODE.replace("    keys =", check).replace("v, mask,", "v, *, mask,") + "# own")
    data = {"q": {"order": "b l h d"}, "k": {"order": "b l d"}, "v": {"offset": 3}}
    data["mask"] = {"dtype": "bool", "keyword": True, "offset": 1}
    changes = {"implementations": {"mine": FAULTY | {"file": "kernel.py"}}, "sizes": {"b": 1, "h": 2, "l": 24, "d": 8}}
    outputs = {"out": {"shape": "b h l d", "upstream": {"order": "l d"}}}
    path = evidence_of(tmp_path, CODE.replace("def kernel", "def kernel_"), data=data, outputs=outputs, **changes)
    assert reproduce(path).returncode == 1
    assert reproduce(path, ("// 16 * 16", "")).returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("symptom", "edit"),
    [({"between": ["mine", "other"], "at": {"l": 24}}, ("", "")), ({"of": "mine", "crash": True}, ("1 / 0", "1"))],
)
def test_a_reproducer_of_a_difference_or_a_crash(tmp_path, symptom, edit):
    other = "\ndef other(q, k, v, mask):\n    return reference(q, k, v, mask)\n"
    other += "\ndef crashes(q, k, v, mask):\n    return reference(q, k, v, mask) * (1 / 0)\n"
    mine = ON_CPU | {"function": "crashes"} if "crash" in symptom else ON_CPU
    implementations = {"mine": mine, "other": ON_CPU | {"function": "other"}}
    path = evidence_of(
        tmp_path, CODE + other, symptom=symptom, implementations=implementations, controls=None, dtype="fp32"
    )
    done = reproduce(path)
    assert done.returncode == 1 and ("ZeroDivisionError" in done.stderr or "from mine and" in done.stdout), done.stderr
    assert reproduce(path, edit if edit[0] else ('globals()["kernel"]', 'globals()["other"]')).returncode == 0


@pytest.mark.slow
def test_the_users_tensors_and_what_was_made_of_them_stay_out_unless_asked_for(tmp_path):
    import numpy as np

    np.save("q.npy", np.random.default_rng(0).normal(size=(1, 2, 24, 8)).astype(np.float32))
    changes = {"data": {"q": {"file": "q.npy"}, "mask": {"dtype": "bool"}}, "sizes": {"b": 1, "h": 2, "l": 24, "d": 8}}
    members = contents(evidence_of(tmp_path, dtype="fp32", **changes))
    assert not [name for name in members if name.startswith(("outputs/", "repro")) or name.endswith(".safetensors")]
    assert b'"got"' not in members["judgements.json"]
    path = evidence_of(tmp_path, CODE, "--with-tensors", dtype="fp32", **changes)
    assert gemmrepro("verify", path, "--reference", "attention.py")[0] == 0
    subprocess.run([sys.executable, "-m", "zipfile", "-e", path, "."], check=True)
    assert reproduce(path).returncode == 1


@pytest.mark.slow
def test_a_python_without_torch_makes_the_bundle_and_reads_it(tmp_path):
    def without_torch(*arguments):
        start = "import sys; sys.modules['torch'] = None; from gemmrepro.cli import main; main()"
        return subprocess.run([sys.executable, "-c", start, *arguments], capture_output=True, text=True)

    assert gemmrepro("run", write_case(tmp_path / "config/cases"))[0] == 1
    Path("config/config.yaml").write_text("toolkits: [host]\n")
    assert gemmrepro("import", "results/single/attention")[0] == 0
    made = without_torch("make-evidence", "config/cases/attention.yaml", "attention.zip")
    assert made.returncode == 0 and "repro.py" in contents("attention.zip"), made.stderr
    assert without_torch("verify", "attention.zip").returncode == 3
    refused = without_torch("verify", "attention.zip", "--reference", "config/cases/attention.py")
    assert refused.returncode == 2 and "pip install torch" in refused.stderr
    assert gemmrepro("verify", "attention.zip", "--reference", "config/cases/attention.py")[0] == 0
