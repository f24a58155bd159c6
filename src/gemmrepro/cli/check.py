"""`gemmrepro check`."""

import json
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any

import typer

from gemmrepro.cli.product_options import TENSOR_PANEL, ProductOptions, naming, with_product_options
from gemmrepro.cli.status import Exit
from gemmrepro.errors import InputError
from gemmrepro.simulation.steps import NARROW_STEPS, read_allow
from gemmrepro.testing.checking.comparison import compare
from gemmrepro.testing.checking.examine import Examined, examine
from gemmrepro.testing.checking.wording import describe

_ALLOW_HELP = f"The narrow steps that the kernel may take: none, or any of {', '.join(NARROW_STEPS)}."
_OUT_HELP = "The output, m x n. Give it twice to learn which side is wrong."


@with_product_options
def check(
    files: Annotated[
        list[Path] | None, typer.Argument(help="Each holds a, b (or weight) and out.", metavar="FILE...")
    ] = None,
    out: Annotated[
        list[str] | None, typer.Option(help=_OUT_HELP, metavar="TENSOR", rich_help_panel=TENSOR_PANEL)
    ] = None,
    allow: Annotated[list[str] | None, typer.Option(help=_ALLOW_HELP, metavar="STEP,...")] = None,
    dtype: Annotated[str | None, typer.Option(help="The call's input format, if a and b are saved in another.")] = None,
    out_dtype: Annotated[str | None, typer.Option(help="The call's output format, likewise.")] = None,
    as_given: Annotated[bool, typer.Option("--as-given", help="The tensors are exactly the call's.")] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Reduced precision is a finding too.")] = False,
    save_case: Annotated[
        Path | None, typer.Option(help="Write the product as a case in this folder.", metavar="DIR")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="One line of JSON per product.")] = False,
    **product: Any,
) -> None:
    """Judge a matrix product against the exact one: rounding, reduced precision or a defect, and where."""
    options = ProductOptions.of(product)
    if not files and not options.sources:
        raise InputError("give a file that holds `a`, `b` and `out`, or one file each with --a, --b and --out")
    if out and (len(out) > 2 or len(set(out)) < len(out)):
        raise InputError("give --out once, or twice to compare two different outputs")
    if save_case and files and len(files) > 1:
        raise InputError("--save-case takes one product; give one file")
    steps = read_allow(",".join(allow)) if allow else None

    def examine_one(file: Path | None, output: str | None) -> Examined:
        source = file or ", ".join(filter(None, [*options.sources.values(), output]))
        with naming(source):
            given = options.gather(file, "a", "b", "out", out=output)
        with naming(source, InputError):
            return examine(
                given, dtype=dtype, out_dtype=out_dtype, as_given=as_given, allow=steps, spelling="command line"
            )

    statuses = set()
    for file in [*files] if files else [None]:
        try:
            sides = {output or str(file): examine_one(file, output) for output in out or [""]}
            _print(file, sides, as_json)
            statuses |= {_status(examined, strict) for examined in sides.values()}
            if save_case:
                print(f"Wrote {_save(save_case, list(sides.values()), steps)}", file=sys.stderr)
        except InputError as error:
            print(f"gemmrepro: {error}", file=sys.stderr)
            statuses.add(Exit.BAD_INPUT)
    raise typer.Exit(next(x for x in (Exit.BAD_INPUT, Exit.FINDING, Exit.INCONCLUSIVE, Exit.FINE) if x in statuses))


def _print(file: Path | None, sides: dict[str, Examined], as_json: bool) -> None:
    comparison = {"comparison": compare(sides)} if len(sides) == 2 else {}
    for name, examined in sides.items():
        if as_json:
            # JSON has no NaN or infinity, so they become strings.
            fields = json.loads(json.dumps(examined.judgement.to_json()), parse_constant=str)
            sided = {"out": name} | comparison if comparison else {}
            print(json.dumps({"file": str(file or name)} | fields | sided), flush=True)
        else:
            print(f"{name}: {describe(examined)}", flush=True)
    if comparison and not as_json:
        print(comparison["comparison"])


def _save(folder: Path, sides: list[Examined], allow: Collection[str] | None) -> Path:
    from gemmrepro.cases.failures import save_checked  # the case model is slow to import

    return save_checked(folder, sides, allow)


def _status(examined: Examined, strict: bool) -> Exit:
    if examined.passes(strict):
        return Exit.FINE
    return Exit.INCONCLUSIVE if examined.judgement.verdict == "inconclusive" else Exit.FINDING
