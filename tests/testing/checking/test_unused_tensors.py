import pytest
import safetensors.torch
import torch
from commandline import gemmrepro


@pytest.mark.parametrize(("save", "name"), [(torch.save, "x.pt"), (safetensors.torch.save_file, "x.safetensors")])
def test_unused_tensors_of_rare_formats_do_not_spoil_a_file(save, name, tmp_path):
    ones = torch.ones(8, 8)
    formats = (torch.complex64, torch.float8_e8m0fnu, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
    unused = {f"other_{i}": ones.to(dtype) for i, dtype in enumerate(formats)}
    save({"a": ones, "b": ones * 2, "out": ones * 16} | unused, tmp_path / name)
    assert gemmrepro("check", str(tmp_path / name)).status == 0
