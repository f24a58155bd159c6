"""The options that describe a product, made from the tables in `products`. `check` and `replay` share them."""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from gemmrepro.checking.advice import Mistake, spelled
from gemmrepro.checking.given import DESCRIPTIONS, Given, checked_settings, from_file, read_ignore
from gemmrepro.errors import InputError
from gemmrepro.products.activations import ACTIVATIONS
from gemmrepro.products.operands import OPERANDS, SIDES
from gemmrepro.products.packing.names import STAND_INS

DTYPE_HELP = "The format of the call's inputs, such as bf16, if a and b are saved in another."
TENSOR_PANEL = "Tensors: each is a file, FILE:NAME, or a NAME in the main file"
_SETTING_PANEL = "What the tensors mean"

_TENSORS = {name: row.help for name, row in OPERANDS.items()} | {name: row.help for name, row in STAND_INS.items()}
_BLOCKS = [f"block_{side}" for side in SIDES]


@dataclass(frozen=True)
class ProductOptions:
    sources: dict[str, str]  # by role
    settings: dict[str, Any]
    formats: dict[str, str]
    ignore: list[str]

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "ProductOptions":
        values = {name: value for name, value in values.items() if value not in (None, False)}
        settings = {name: values[name] for name in DESCRIPTIONS if name in values}
        settings |= {name: _block(name, values[name]) for name in _BLOCKS if name in values}
        formats = dict(_format(text) for text in values.get("format", ()))
        sources = {name: values[name] for name in _TENSORS if name in values}
        return cls(sources, checked_settings(settings), formats, read_ignore(values.get("ignore")))

    def gather(
        self, file: Path | None, *needed: str, out: str | None = None, other_outputs: Iterable[str] = ()
    ) -> Given:
        sources = self.sources | ({"out": out} if out else {})
        return from_file(file, sources, self.settings, self.formats, *needed, ignore=[*self.ignore, *other_outputs])


def with_product_options(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer one parameter for each option, in place of the command's `**product`."""
    options: dict[str, Any] = {}
    for name, text in _TENSORS.items():
        is_number = name in OPERANDS and OPERANDS[name].is_number
        metavar = "NUMBER|TENSOR" if is_number else "TENSOR"
        options[name] = Annotated[str | None, typer.Option(help=text, metavar=metavar, rich_help_panel=TENSOR_PANEL)]
    for name, text in DESCRIPTIONS.items():
        if name == "activation":
            text = f"{text} One of {', '.join(ACTIVATIONS)}."
        metavar = "ROWS,COLUMNS" if name in _BLOCKS else "NAME"
        options[name] = Annotated[str | None, typer.Option(help=text, metavar=metavar, rich_help_panel=_SETTING_PANEL)]
    flag = typer.Option("--swizzled", help=DESCRIPTIONS["swizzled"], rich_help_panel=_SETTING_PANEL)
    options["swizzled"] = Annotated[bool | None, flag]
    text = "The format whose bits a tensor holds, as in b=uint4. Repeat it for several tensors."
    formats = typer.Option(help=text, metavar="NAME=FORMAT", rich_help_panel=_SETTING_PANEL)
    options["format"] = Annotated[list[str] | None, formats]
    text = "Tensors of the file that are no part of the call. A pattern such as 'debug_*' covers any that go unused."
    ignored = typer.Option(help=text, metavar="NAME,...", rich_help_panel=_SETTING_PANEL)
    options["ignore"] = Annotated[list[str] | None, ignored]

    signature, keyword = inspect.signature(command), inspect.Parameter.KEYWORD_ONLY
    own = [each for each in signature.parameters.values() if each.kind != each.VAR_KEYWORD]
    added = [inspect.Parameter(name, keyword, default=None, annotation=kind) for name, kind in options.items()]
    command.__signature__ = signature.replace(parameters=[*own, *added])  # type: ignore[attr-defined]
    command.__annotations__ |= options
    return command


def _block(name: str, text: str) -> tuple[int, int]:
    sizes = re.fullmatch(r"\(?(\d{1,18}) ?[,x] ?(\d{1,18})\)?", text.strip())
    if not sizes:
        raise InputError(f"--{name.replace('_', '-')} takes rows and columns, such as 1,128, not {text!r:.40}")
    return int(sizes[1]), int(sizes[2])


def _format(text: str) -> tuple[str, str]:
    name, _, spelling = text.rpartition("=")
    if not name:
        raise InputError(f"--format takes a tensor and its format, such as b=uint4, not {text!r:.40}")
    return name, spelling


@contextmanager
def naming(source: object, kind: type[InputError] = Mistake) -> Iterator[None]:
    """Errors of this kind say where the tensors came from, and spell their options for the command line."""
    try:
        yield
    except kind as error:
        raise InputError(f"{source}: {spelled(error, 'command line')}") from None
