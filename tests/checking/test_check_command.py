import re
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
import torch
from commandline import gemmrepro

from gemmrepro.core.files import load_tensor, save_tensors
from gemmrepro.core.formats import FORMATS
from gemmrepro.pipeline.cases.case import load_case
from gemmrepro.products.operands import Operands
from gemmrepro.products.simulation.replay import replay

BF16 = FORMATS["bf16"]
A, B = (np.random.default_rng(seed).normal(size=shape).astype(BF16) for seed, shape in ((1, (12, 256)), (2, (256, 20))))
GOOD = replay(Operands(A, B), "hopper out=bf16")
NARROW = replay(Operands(A, B), "hopper split=4/64 partials=bf16 out=bf16")
LOSSY = replay(Operands(A[:, :-8], B[:-8]), "hopper out=bf16")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, out in {"good": GOOD, "narrow": NARROW, "lossy": LOSSY}.items():
        save_tensors(tmp_path / f"{name}.safetensors", {"a": A, "b": B, "out": out})


def test_one_line_per_file_in_order():
    done = gemmrepro("check", "lossy.safetensors", "good.safetensors", "narrow.safetensors", "--json")
    assert [x["verdict"] for x in done.lines] == ["defect", "rounding", "reduced-precision"]
    assert (done.status, done.lines[0]["where"]["k"]) == (1, [[248, 255]])


def test_reduced_precision_is_a_finding_only_under_strict():
    assert gemmrepro("check", "narrow.safetensors").status == 0
    assert gemmrepro("check", "narrow.safetensors", "--strict").status == 1


def test_a_bad_file_does_not_cost_the_others():
    done = gemmrepro("check", "absent.npz", "good.safetensors", "--json")
    assert (done.status, [x["file"] for x in done.lines]) == (2, ["good.safetensors"])
    assert "absent.npz" in done.err


def test_nan_keeps_the_json_valid():
    np.savez("nan.npz", a=A, b=B, out=np.full_like(GOOD, np.nan))
    assert gemmrepro("check", "nan.npz", "--json").lines[0]["element"]["got"] == "NaN"


def test_every_way_of_saving_gives_the_same_answer():
    np.save("a.npy", np.asfortranarray(A))
    np.save("w.npy", B.T)
    np.save("bits.npy", NARROW.view(np.uint16))
    np.savez("odd.npz", p=A, q=B, r=NARROW)
    wide = {"x": A, "weight": B.T, "Output": NARROW}
    torch.save({name: torch.tensor(x.astype(np.float32)) for name, x in wide.items()}, "wide.pt")
    (clean,) = gemmrepro("check", "narrow.safetensors", "--json").lines
    for arguments in (
        "--a a.npy --weight w.npy --out bits.npy --out-dtype bfloat16",
        "odd.npz --a p --b q --out r",
        "--a odd.npz:p --b narrow.safetensors --out odd.npz:r",
        "wide.pt --out-dtype bf16",
    ):
        (answer,) = gemmrepro("check", *arguments.split(), "--json").lines
        assert [answer[x] for x in ("verdict", "replay", "errors")] == [
            clean[x] for x in ("verdict", "replay", "errors")
        ]


@pytest.mark.parametrize(
    ("tensors", "fix"),
    [
        ({"a": A, "b": B.T, "out": GOOD}, "transposed: give it as `weight`"),
        ({"a": A, "weight": B, "out": GOOD}, "transposed: give it as `b`"),
        ({"a": A.T, "b": B, "out": GOOD}, "save `a.mT`"),
        ({"a": A, "b": B, "out": GOOD.T}, "save `out.mT`"),
        ({"A": A, "B": B, "C": GOOD}, "`out` is missing"),
        ({"a": A, "b": B, "out": GOOD, "bias": A[0]}, "n is 20"),
        ({"a": A, "b": B, "out": GOOD.view(np.uint16)}, "--out-dtype"),
    ],
)
def test_a_mistake_names_the_file_and_the_fix(tensors, fix):
    np.savez("mistake.npz", **tensors)
    done = gemmrepro("check", "mistake.npz")
    assert done.status == 2
    assert "mistake.npz" in done.err and fix in done.err


def test_the_printed_tolerance_runs_as_pasted():
    line = re.search(r"torch\.testing.*", gemmrepro("check", "good.safetensors").out)[0]
    a, b, good, lossy = (torch.tensor(x.astype(np.float32)) for x in (A, B, GOOD, LOSSY))
    exec(line, {"torch": torch, "a": a, "b": b, "out": good})
    with pytest.raises(AssertionError):
        exec(line, {"torch": torch, "a": a, "b": b, "out": lossy})


@pytest.mark.parametrize(
    ("other", "answer"),
    [("lossy", "lossy.safetensors is wrong"), ("narrow", "good.safetensors is the more accurate")],
)
def test_two_outputs_say_which_side_is_wrong(other, answer):
    done = gemmrepro("check", "good.safetensors", "--out", f"{other}.safetensors", "--out", "good.safetensors")
    assert answer in done.text


@pytest.mark.parametrize("dtype", [BF16, np.float32])
def test_the_plan_replays_from_the_inputs_however_they_were_saved(tmp_path, dtype):
    np.savez("inputs.npz", a=A.astype(dtype), b=B.astype(dtype))
    plan = gemmrepro("check", "narrow.safetensors", "--json").lines[0]["replay"]["plan"]
    assert gemmrepro("replay", "inputs.npz", "--plan", plan, "-o", "again.safetensors").status == 0
    assert load_tensor(tmp_path / "again.safetensors", "out").tobytes() == NARROW.tobytes()


def test_replay_does_not_overwrite_its_inputs():
    assert gemmrepro("replay", "good.safetensors", "--plan", "hopper out=bf16", "-o", "good.safetensors").status == 2


@pytest.mark.parametrize("name", ["out.safetensors", "out.npz", "out.npy"])
def test_replay_replaces_only_its_own_output(tmp_path, name):
    def replayed(plan):
        return gemmrepro("replay", "good.safetensors", "--plan", plan, "-o", name).status

    assert replayed("hopper out=bf16") == replayed("hopper out=fp32") == 0
    loaded = safetensors.numpy.load_file(name) if name.endswith("safetensors") else np.load(name)
    assert (loaded if name.endswith("npy") else loaded["out"]).dtype == np.float32
    save_tensors(tmp_path / name, {"out": LOSSY})
    assert replayed("hopper out=bf16") == 2
    assert load_tensor(tmp_path / name).tobytes() == LOSSY.tobytes()


def test_a_saved_case_holds_the_same_product_and_spares_an_edited_one(tmp_path):
    gemmrepro("check", "lossy.safetensors", "--save-case", "ticket")
    path = tmp_path / "ticket/ticket.yaml"
    assert load_case(path).symptom.of == "saved"
    assert "248 to 255" in gemmrepro("run", path).text
    path.write_text(path.read_text() + "# mine\n")
    gemmrepro("check", "lossy.safetensors", "--save-case", "ticket")
    assert path.read_text().endswith("# mine\n") and path.with_stem("ticket-2").exists()


def test_the_package_and_check_import_nothing_heavy():
    code = "import sys, gemmrepro; a = set(sys.modules); import gemmrepro.cli.check; print('numpy' in a, *sys.modules)"
    numpy_at_once, *modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert numpy_at_once == "False"
    assert not {"torch", "pydantic", "pyarrow", "yaml", "safetensors"} & set(modules)


@pytest.mark.parametrize(
    ("file", "allow", "status", "permitted"),
    [("good", "none", 0, True), ("narrow", "tf32,partials", 0, True), ("narrow", "none", 1, False)],
)
def test_allow_holds_the_output_to_a_promise(file, allow, status, permitted):
    done = gemmrepro("check", f"{file}.safetensors", "--allow", allow, "--json")
    assert (done.status, done.lines[0]["permitted"], done.lines[0]["basis"]) == (status, permitted, "replay")


def test_a_broken_promise_is_explained():
    text = gemmrepro("check", "narrow.safetensors", "--allow", "tf32").text
    assert "permitted no" in text and "rounds partial sums" in text and "--allow tf32,partials" in text


def test_a_number_is_not_taken_for_a_matrix_of_a_saved_tuple():
    a, b, out = (torch.tensor(x.astype(np.float32)).bfloat16() for x in (A, B, GOOD))
    torch.save((a, b, out, torch.tensor(1.0)), "tuple.pt")
    for options in "--alpha 1 --ignore 3", "--scale-a 1 --ignore 3", "--scale-a 3":
        assert gemmrepro("check", "tuple.pt", *f"--a 0 --b 1 --out 2 {options}".split()).status == 0


def test_tensors_that_were_all_saved_as_their_bits():
    np.savez("bits.npz", a=A.view(np.int16), b=B.view(np.int16), out=GOOD.view(np.int16))
    done = gemmrepro("check", "bits.npz", "--dtype", "bf16")
    assert done.status == 0 and "--out-dtype" in done.text
    done = gemmrepro("check", "bits.npz")
    assert done.status == 3 and "--dtype bf16" in done.text


def test_a_tensor_that_cannot_be_read_matters_only_if_it_is_a_part_of_the_product():
    tensors = {name: torch.tensor(x.astype(np.float32)).bfloat16() for name, x in {"a": A, "b": B, "out": GOOD}.items()}
    for name, status in ("other", 0), ("bias", 2):
        torch.save(tensors | {name: torch.ones(20, device="meta")}, "meta.pt")
        assert gemmrepro("check", "meta.pt", "--ignore", "other").status == status


def test_strict_shows_in_permitted():
    done = gemmrepro("check", "good.safetensors", "narrow.safetensors", "--strict", "--json")
    assert [line["permitted"] for line in done.lines] == [True, False]
    assert "--allow partials in place of --strict" in done.lines[1]["cause"]
