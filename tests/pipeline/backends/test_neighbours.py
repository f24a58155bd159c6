import subprocess

import pytest
from pipeline.backends.bench import backend
from pipeline.backends.problems import plain


def kernel(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return backend("cuda", folder, file=next(iter(files)))


def test_a_cuda_file_compiles_with_its_headers_inside_it(tmp_path):
    files = {
        "mine.cu": '#include "parts/tile.cuh"\n#include "parts/size.h"\nint main() { return tile(); }',
        "parts/tile.cuh": '#pragma once\n#include "size.h"\nint tile() { return size * 2; }',
        "parts/size.h": '#pragma once\n#include "tile.cuh"\nenum { size = 21 };',
    }
    source = kernel(tmp_path, files).program(plain()).files["user_code.cuh"]
    subprocess.run(["cc", "-xc", "-", "-o", tmp_path / "program"], input=source, text=True, check=True)
    assert subprocess.run([tmp_path / "program"]).returncode == 42


def test_nothing_outside_the_kernels_folder_is_taken(tmp_path):
    includes = f'#include "../outside.h"\n#include "{tmp_path}/outside.h"'
    assert kernel(tmp_path, {"inside/mine.cu": includes, "outside.h": ""}).neighbours() == {}


def test_headers_that_multiply_are_refused(tmp_path):
    files = {f"{level}.cu": f'#include "{level + 1}.cu"\n' * 8 + " " * 10_000 for level in range(12)}
    with pytest.raises(ValueError, match="larger than 4 MiB"):
        kernel(tmp_path, files)
