import pytest
import standin

from workflow import projects


@pytest.mark.slow
def test_with_no_gpu_the_page_says_that_nothing_was_hunted(tmp_path):
    done = projects.snakemake(projects.make(tmp_path), "hunt")
    assert done.returncode == 0, done.stderr
    page = (tmp_path / "results/hunt.html").read_text()
    assert "Nothing was hunted" in page and "no fault" not in page.lower()


def test_each_toolkit_is_hunted_and_then_tries_the_faults_of_all(tmp_path):
    config = ("--config", "toolkits=12.4,host", "runtime=none")
    done = projects.snakemake(projects.make(tmp_path), "hunt", "--dry-run", "-p", *config, **standin.gpu(tmp_path))
    commands = [line for line in (done.stdout + done.stderr).splitlines() if " -m gemmrepro " in line]
    assert sum(" hunt-stock " in line for line in commands) == 2
    assert [line.count("hunt.json") for line in commands if " repeat-faults " in line] == [2, 2]
