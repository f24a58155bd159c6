import json
import struct
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch

from gemmrepro.core import containers, mapping
from gemmrepro.core.files import load_tensor, load_tensors, save_tensors
from gemmrepro.core.formats import FORMATS
from gemmrepro.core.pytorch import to_array
from gemmrepro.errors import InputError
from gemmrepro.products.operands import Operands
from gemmrepro.products.product import Product

VALUES = np.arange(6).reshape(2, 3)


@pytest.mark.parametrize("suffix", [".safetensors", ".npz", ".npy"])
@pytest.mark.parametrize("name", FORMATS)
def test_every_format_survives_every_container_even_transposed(tmp_path, suffix, name):
    tensor = (VALUES + 1).astype(np.float32).astype(FORMATS[name]).T
    save_tensors(tmp_path / f"x{suffix}", {"x": tensor})
    loaded = load_tensor(tmp_path / f"x{suffix}")
    assert (loaded.dtype, loaded.tolist()) == (tensor.dtype, tensor.tolist())


@pytest.mark.parametrize("mapped_from", [0, 2**20])
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_numpy_files_keep_their_order_and_byte_order(tmp_path, monkeypatch, save, mapped_from):
    monkeypatch.setattr(containers, "RESIDENT_LIMIT", mapped_from)
    tensors = {"f": np.asfortranarray(VALUES.astype(FORMATS["bf16"])), "big": VALUES.astype(">f4"), "none": np.ones(0)}
    save(tmp_path / "x.npz", **tensors, alpha=2.0)
    loaded = load_tensors(tmp_path / "x.npz")
    assert loaded["f"].tolist() == loaded["big"].tolist() == VALUES.tolist()
    assert (loaded["big"].dtype, loaded["none"].shape, loaded["alpha"].shape) == (np.float32, (0,), ())


@pytest.mark.parametrize("name", ["bf16", "fp16", "fp32", "e4m3", "e5m2", "int8", "e4m3fnuz", "e5m2fnuz", "complex64"])
def test_torch_files_keep_their_format(tmp_path, name):
    tensor = torch.tensor(VALUES).to(getattr(torch, FORMATS[name].name))
    torch.save({"layer": {"x": tensor.T}}, tmp_path / "x.pt")
    safetensors.torch.save_file({"x": tensor}, tmp_path / "x.safetensors", metadata={"by": "torch"})
    for loaded in load_tensor(tmp_path / "x.pt", "layer.x").T, load_tensor(tmp_path / "x.safetensors"):
        assert (loaded.dtype, loaded.tolist()) == (FORMATS[name], VALUES.tolist())


def test_safetensors_reads_what_we_write(tmp_path):
    tensors = {"a": VALUES.astype(np.int8)[:1], "alpha": np.array(2.0), "b": VALUES.astype(FORMATS["bf16"])}
    save_tensors(tmp_path / "x.safetensors", tensors)
    read = dict(safetensors.deserialize((tmp_path / "x.safetensors").read_bytes()))
    assert {name: bytes(x["data"]) for name, x in read.items()} == {name: x.tobytes() for name, x in tensors.items()}


def test_torch_formats_that_numpy_lacks(tmp_path):
    pairs = torch.tensor([[0x21, 0xF7], [0x00, 0x54]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    exponents = torch.tensor([126, 130], dtype=torch.uint8).view(torch.float8_e8m0fnu)
    safetensors.torch.save_file({"pairs": pairs, "exponents": exponents}, tmp_path / "x.safetensors")
    loaded = load_tensors(tmp_path / "x.safetensors")
    for found in to_array(pairs), to_array(pairs.T).T, loaded["pairs"]:
        assert found.tolist() == [[0.5, 1, 6, -6], [0, 0, 2, 3]]
    assert to_array(exponents).tolist() == loaded["exponents"].tolist() == [0.5, 8]
    assert to_array(torch.tensor([1 + 2j]).conj()).tolist() == [1 - 2j]


@pytest.mark.filterwarnings("ignore")
def test_a_tensor_that_cannot_be_read_spoils_no_other(tmp_path):
    odd = {"meta": torch.ones(2, device="meta"), "half": torch.ones(2, dtype=torch.complex32)}
    odd["quantised"] = torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8)
    torch.save(odd | {"x": torch.ones(2)}, tmp_path / "x.pt")
    assert list(load_tensors(tmp_path / "x.pt")) == ["x"]
    with pytest.raises(InputError, match="'meta' is a meta tensor"):
        load_tensor(tmp_path / "x.pt", "meta")


@pytest.mark.parametrize("archive", [False, True])
def test_a_pickle_protocol_that_torch_refuses_is_named(tmp_path, archive):
    torch.save(torch.ones(2), tmp_path / "x.pt", pickle_protocol=4, _use_new_zipfile_serialization=archive)
    with pytest.raises(InputError, match="protocol 4"):
        load_tensors(tmp_path / "x.pt")


def test_an_old_torch_file_with_any_byte_damaged_loads_or_is_named(tmp_path):
    path = tmp_path / "old.pt"
    torch.save({"x": torch.ones(2)}, path, _use_new_zipfile_serialization=False)
    whole, refused = path.read_bytes(), 0
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x15]) + whole[place + 1 :])
        try:
            load_tensors(path)
        except InputError as error:
            refused += "old.pt" in str(error)
    assert refused > len(whole) / 2


@pytest.mark.parametrize("suffix", [".safetensors", ".npz", ".npy", ".pt", ".pth"])
def test_a_file_cut_anywhere_is_named(tmp_path, suffix):
    path = tmp_path / f"cut{suffix}"
    if suffix in (".pt", ".pth"):
        torch.save(torch.ones(40), path, _use_new_zipfile_serialization=suffix == ".pt")
    else:
        save_tensors(path, {"x": np.ones(40)})
    whole = path.read_bytes()
    for length in range(0, len(whole), 13):
        path.write_bytes(whole[:length])
        with pytest.raises(InputError, match=f"cut{suffix}: is cut short"):
            load_tensors(path)


def test_size_is_refused_from_the_header(tmp_path):
    header = json.dumps({"out": {"dtype": "F32", "shape": [2**20, 2**20], "data_offsets": [0, 2**42]}}).encode()
    (tmp_path / "x.safetensors").write_bytes(struct.pack("<Q", len(header)) + header)
    with pytest.raises(InputError, match="limit of 16 GiB"):
        load_tensors(tmp_path / "x.safetensors")


def test_pickled_objects_are_never_loaded(tmp_path):
    torch.save({"a": torch.nn.Linear(1, 1)}, tmp_path / "x.pt")
    np.save(tmp_path / "x.npy", {"a": VALUES})
    for name in "x.pt", "x.npy":
        with pytest.raises(InputError, match=r"a.?[=:] ?a, "):
            load_tensors(tmp_path / name)


def test_an_ambiguous_file_lists_its_tensors(tmp_path):
    save_tensors(tmp_path / "x.npz", {"p": VALUES, "q": VALUES})
    with pytest.raises(InputError, match=r"'p' \(2 x 3\), 'q'"):
        load_tensor(tmp_path / "x.npz")


def test_a_large_file_does_not_stay_in_memory(tmp_path, monkeypatch):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[2])

    monkeypatch.setattr(mapping, "RESIDENT_LIMIT", 2**20)
    save_tensors(tmp_path / "x.npy", {"x": np.ones((2**12, 2**10))})
    out, before = load_tensor(tmp_path / "x.npy"), resident()
    product = Product.of(Operands(np.ones((2**12, 1)), np.ones((1, 2**10))), out)
    assert sum(product.take(tile).tensors["out"].sum() for tile in product.tiles()) == 2**22
    assert resident() - before <= 4000
    assert out.sum() == 2**22


def test_changes_to_a_users_own_mapped_array_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(mapping, "RESIDENT_LIMIT", 0)
    np.save(tmp_path / "x.npy", np.zeros(2**12))
    changed = np.load(tmp_path / "x.npy", mmap_mode="c")
    changed += 1
    mapping.release_pages(changed)
    assert changed.all()
