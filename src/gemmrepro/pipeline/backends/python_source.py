"""The source of a worker that runs under a toolkit's Python."""

from pathlib import Path

from gemmrepro.models import kernel_names

PYTHON_HARNESS = Path(__file__).parent / "harness" / "python"


def python_worker(entry: Path, *modules: Path) -> dict[str, str]:
    """Each file's text, by its name. They run as scripts in one folder, so they import each other by bare names."""
    # `capture` uses kernel_names.py too, so that file lives in a layer which both can reach.
    shared = [*sorted(PYTHON_HARNESS.glob("*.py")), Path(kernel_names.__file__)]
    paths = {"main.py": entry} | {path.name: path for path in [*modules, *shared]}
    return {name: path.read_text(encoding="utf-8") for name, path in paths.items()}
