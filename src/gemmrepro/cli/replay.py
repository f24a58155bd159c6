"""`gemmrepro replay`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from gemmrepro.cli.product_options import ProductOptions, naming, with_product_options
from gemmrepro.errors import InputError
from gemmrepro.operation.files import save_tensors
from gemmrepro.testing.checking.replaying import replay_given


@with_product_options
def replay(
    file: Annotated[Path, typer.Argument(help="Holds a and b (or weight). Its out, if any, is not read.")],
    plan: Annotated[str, typer.Option(help="As `gemmrepro check` prints it.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="A .safetensors, .npz or .npy file for out.")],
    dtype: Annotated[str | None, typer.Option(help="The call's input format, if a and b are saved in another.")] = None,
    **product: Any,
) -> None:
    """Compute a product on the CPU with the bits that a GPU following this plan would give."""
    options = ProductOptions.of(product)
    if file.exists() and output.exists() and output.samefile(file):
        raise InputError(f"{output}: this would overwrite the inputs; give -o another name")
    with naming(file):
        given = options.gather(file, "a", "b")
    with naming(file, InputError):
        out = replay_given(given, plan, dtype)
    save_tensors(output, {"out": out})
