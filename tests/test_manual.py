"""The manual names only what exists. Its Python, CUDA and case examples run beside the code that they show."""

import re
from pathlib import Path

import pytest
import typer
from recorded_rows import CASES, recorded_rows

from gemmrepro.cli.commands import app_for
from gemmrepro.pipeline.results.schema import COMPARISONS, RESULTS, table, write_tables
from gemmrepro.pipeline.toolkits.config import load_config
from gemmrepro.products.simulation.plan import parse

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "config/README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def commands_in(text):
    """Those between backticks, in a shell's block, or on an indented line. The names of formats are no commands."""
    in_blocks = "".join(re.findall(r"(?s)```(?:sh|console)\b.*?```", text))
    command = r"gemmrepro ([a-z]+)([^`#\n]*)"
    in_text = re.findall(rf"(?m)(?:(?<!`format`: )(?<!`format` is )(?<!`format` \()`|^    ){command}", text)
    return in_text + re.findall(rf"(?m)^(?:\$ )?(?:\w+=\w+ )?{command}", in_blocks)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: str(page.relative_to(ROOT)))
def test_links_commands_and_options_exist(page):
    text, commands = page.read_text(), typer.main.get_command(app_for([])).commands
    links = re.findall(r"\]\((?!https://)([^)#]+)", text)
    assert [link for link in links if not (page.parent / link).exists()] == []
    for path, anchor in re.findall(r"\]\((?!https://)([^)#]*)#([^)]+)", text):
        headings = re.findall(r"(?m)^#+ (.*)", (page.parent / (path or page.name)).read_text())
        assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], path
    for name, arguments in commands_in(text):
        known = {option for parameter in commands[name].params for option in parameter.opts}
        assert set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", arguments)) <= known, name


def test_the_configs_examples_load(tmp_path):
    examples = re.findall(r"(?s)```yaml\n(.*?)```", (ROOT / "config/README.md").read_text())
    (tmp_path / "config.yaml").write_text("".join(examples))
    config = load_config(tmp_path / "config.yaml")
    assert (config.runtime["12.4"], config.machines[0].machine.architecture) == ("apptainer", "90")


def test_the_plans_of_real_kernels_are_spelled_as_check_prints_them():
    plans = re.findall(r"\| `(\w+ [^`]*out=\w+)` \|", (ROOT / "docs/replay.md").read_text())
    assert [str(parse(plan)) for plan in plans] == plans != []


@pytest.mark.slow
def test_the_pandas_example_runs_on_the_recorded_rows(tmp_path, monkeypatch, capsys):
    results, comparisons = ([row for name in CASES for row in recorded_rows(name)[index]] for index in (1, 2))
    write_tables(table(results, RESULTS), table(comparisons, COMPARISONS), tmp_path / "results")
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"(?s)```python\n(.*?)```", (ROOT / "docs/report.md").read_text())[1], {})
    printed = capsys.readouterr().out
    assert all(word in printed for word in ("reduced-precision", "11528", "baseline"))
