"""`gemmrepro replay`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from gemmrepro.checking.product import size
from gemmrepro.checking.replaying import in_words, operands_for
from gemmrepro.checking.wording import labelled
from gemmrepro.cli.product_options import DTYPE_HELP, ProductOptions, naming, with_product_options
from gemmrepro.core.files import has_mark, save_tensors
from gemmrepro.errors import InputError
from gemmrepro.ownership import require_ours
from gemmrepro.products.simulation.plan import parse
from gemmrepro.products.simulation.replay import replay as run_plan

_FILE_HELP = "A .safetensors, .npz or .pt file with the tensors a and b (or weight). Its out, if any, is not read."
_PLAN_HELP = "How the kernel adds, such as 'hopper split=4/64 out=bf16'. `gemmrepro check` prints an output's plan."
_OUTPUT_HELP = "The .safetensors, .npz or .npy file to write. The tensor in it is named out."
_MARK = "Computed on a CPU by gemmrepro replay, and not measured."


@with_product_options
def replay(
    file: Annotated[Path, typer.Argument(help=_FILE_HELP)],
    plan: Annotated[str, typer.Option(help=_PLAN_HELP, metavar="WORDS")],
    output: Annotated[Path, typer.Option("--output", "-o", help=_OUTPUT_HELP)],
    dtype: Annotated[str | None, typer.Option(help=DTYPE_HELP, metavar="FORMAT")] = None,
    **product: Any,
) -> None:
    """Compute a product on the CPU, with the very bits that a GPU would give if it followed this plan."""
    options = ProductOptions.of(product)
    parsed = parse(plan)
    if file.exists() and output.exists() and output.samefile(file):
        raise InputError(f"{output}: this would overwrite the inputs; give -o another name")
    require_ours(output, lambda path: has_mark(path, _MARK))
    with naming(file):
        given = options.gather(file, "a", "b")
    with naming(file, InputError):
        operands = operands_for(given, parsed, dtype)
        out = run_plan(operands, parsed)
    save_tensors(output, {"out": out}, _MARK)
    print(f"Wrote {output}. It holds `out` ({size(out.shape)}, {parsed.out}), which was computed on the CPU.")
    unused = ", ".join(given.unused)
    print(labelled({"plan": str(parsed), "replay": in_words(parsed, operands), "unused": unused}))
