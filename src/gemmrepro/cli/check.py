"""`gemmrepro check`."""

import json
import sys
import textwrap
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any

import typer

from gemmrepro.checking.examine import Examined, examine
from gemmrepro.checking.wording import WIDTH, compare, describe
from gemmrepro.cli.product_options import DTYPE_HELP, TENSOR_PANEL, ProductOptions, naming, with_product_options
from gemmrepro.cli.status import Exit
from gemmrepro.errors import InputError
from gemmrepro.judge.steps import NARROW_STEPS, read_allow

_FILES_HELP = "A .safetensors, .npz or .pt file with the tensors a, b (or weight) and out. Each is judged in turn."
_OUT_HELP = "The output, m x n. Give it twice to learn which of two outputs is wrong."
_ALLOW_HELP = (
    "The steps in lower precision that the kernel may take. Any other fails, so `none` demands full precision. "
    f"The steps are {', '.join(NARROW_STEPS)}."
)
_OUT_DTYPE_HELP = "The format of the call's output, if out is saved in another."
_AS_GIVEN_HELP = "Take the tensors to be exactly the call's, so that a transposed or missing one counts as a defect."
_STRICT_HELP = "Fail on any step in lower precision. Split inputs (3xTF32) still pass if they are as good as fp32."
_SAVE_CASE_HELP = "Save the product in this folder as a case, which `gemmrepro run` can run."
_JSON_HELP = "Print one line of JSON for each output, in place of the text."

# With several files, the exit status is the first of these that any of them has.
_STATUSES = (Exit.BAD_INPUT, Exit.FINDING, Exit.INCONCLUSIVE, Exit.FINE)
_STATUS_OF = {"pass": Exit.FINE, "fail": Exit.FINDING, "undecided": Exit.INCONCLUSIVE}


@with_product_options
def check(
    files: Annotated[list[Path] | None, typer.Argument(help=_FILES_HELP, metavar="FILE")] = None,
    out: Annotated[
        list[str] | None, typer.Option(help=_OUT_HELP, metavar="TENSOR", rich_help_panel=TENSOR_PANEL)
    ] = None,
    allow: Annotated[list[str] | None, typer.Option(help=_ALLOW_HELP, metavar="STEP,...")] = None,
    dtype: Annotated[str | None, typer.Option(help=DTYPE_HELP, metavar="FORMAT")] = None,
    out_dtype: Annotated[str | None, typer.Option(help=_OUT_DTYPE_HELP, metavar="FORMAT")] = None,
    as_given: Annotated[bool, typer.Option("--as-given", help=_AS_GIVEN_HELP)] = False,
    strict: Annotated[bool, typer.Option("--strict", help=_STRICT_HELP)] = False,
    save_case: Annotated[Path | None, typer.Option(help=_SAVE_CASE_HELP, metavar="DIR")] = None,
    as_json: Annotated[bool, typer.Option("--json", help=_JSON_HELP)] = False,
    **product: Any,
) -> None:
    """Say whether the output of a matrix product is right, and if it is not, why and where. It needs no GPU.

    The output is compared with the exact product of its inputs, as in:

        gemmrepro check product.npz
        gemmrepro check --a a.npy --b b.npy --out out.npy

    The exit status is 0 if the output passes, and 1 if it fails.
    It is 2 for bad input, and 3 if the evidence does not decide.
    """
    options = ProductOptions.of(product)
    if not files and not options.sources:
        raise InputError(
            "no tensors were given; name a file that holds `a`, `b` and `out`, or one file each with --a, --b and --out"
        )
    if out and (len(out) > 2 or len(set(out)) < len(out)):
        raise InputError("give --out once, or twice to compare two different outputs")
    if save_case and files and len(files) > 1:
        raise InputError(f"--save-case saves one product, but {len(files)} files were given; give one file")
    steps = read_allow(",".join(allow)) if allow else None

    def examine_one(file: Path | None, output: str | None) -> Examined:
        source = file or ", ".join(filter(None, [*options.sources.values(), output]))
        with naming(source):
            given = options.gather(file, "a", "b", "out", out=output, other_outputs=out or ())
        with naming(source, InputError):
            return examine(
                given,
                dtype=dtype,
                out_dtype=out_dtype,
                as_given=as_given,
                allow=steps,
                strict=strict,
                spelling="command line",
            )

    statuses = set()
    main_files: list[Path | None] = [*files] if files else [None]
    for number, file in enumerate(main_files):
        try:
            sides = {output or str(file): examine_one(file, output) for output in out or [""]}
            if as_json:
                _print_json(file, sides)
            else:
                _print_text(sides, is_saved=bool(save_case), is_first=number == 0)
            statuses |= {_STATUS_OF[examined.decision] for examined in sides.values()}
            if save_case:
                print(f"Wrote {_save(save_case, list(sides.values()), steps)}", file=sys.stderr)
        except InputError as error:
            print(f"gemmrepro: {error}", file=sys.stderr)
            statuses.add(Exit.BAD_INPUT)
    raise typer.Exit(min(statuses, key=_STATUSES.index))


def _print_text(sides: dict[str, Examined], is_saved: bool, is_first: bool) -> None:
    paragraphs = [f"{name}: {describe(examined, is_saved)}" for name, examined in sides.items()]
    if len(sides) > 1:
        paragraphs.insert(0, textwrap.fill(compare(sides), WIDTH, break_long_words=False, break_on_hyphens=False))
    if not is_first:
        print()
    print("\n\n".join(paragraphs), flush=True)


def _print_json(file: Path | None, sides: dict[str, Examined]) -> None:
    comparison = compare(sides) if len(sides) > 1 else None
    for name, examined in sides.items():
        # JSON has no NaN or infinity, so they become strings.
        fields = json.loads(json.dumps(examined.judgement.to_json()), parse_constant=str)
        if comparison:
            fields |= {"out": name, "comparison": comparison}
        print(json.dumps({"file": str(file or name)} | fields), flush=True)


def _save(folder: Path, sides: list[Examined], allow: Collection[str] | None) -> Path:
    from gemmrepro.pipeline.cases.failures import save_checked  # the case model is slow to import

    for examined in sides:
        examined.require_whole_call()
    return save_checked(folder, sides, allow)
