import re
import runpy
from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_manuals_example_fails_as_the_manual_says(tmp_path):
    page = (Path(__file__).parents[2] / "docs/references.md").read_text()
    source, printed = re.findall(r"(?s)```\w+\n(.*?)```", page)
    (tmp_path / "test_window.py").write_text(source)
    with pytest.raises(AssertionError) as failure:
        runpy.run_path(str(tmp_path / "test_window.py"))
    cause = " ".join(printed.split()).removeprefix("AssertionError: ")
    assert " ".join(str(failure.value).split()).startswith(cause)
