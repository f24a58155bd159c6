"""YAML as people type it, checked against a model, with errors that name the file, the field and what is allowed."""

import difflib
import re
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, get_args

import yaml
from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from gemmrepro.errors import InputError

MAX_BYTES = 1 << 20
MAX_NODES = 200_000

_PRIVATE = {"env", "arguments"}  # a message must not quote the values of these fields

Model = TypeVar("Model", bound=BaseModel)


class _Loader(yaml.SafeLoader):
    """Leaves decimals as text for the model to convert: YAML 1.1 reads `12.10` as 12.1, and `1e-3` as no number."""

    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return {str(key): value for key, value in super().construct_mapping(node, deep).items()}


for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]{0,30})",
    "merge": r"<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"^(?:{_pattern})$"), None)


def read_document(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        text = file.read(MAX_BYTES + 1)
    if len(text) > MAX_BYTES:
        raise InputError(f"{path}: larger than the limit of 1 MiB; put tensors in files of their own")
    try:
        loader = _Loader(text)
        node = loader.get_single_node()
        if not isinstance(node, yaml.MappingNode):
            raise InputError("expected fields, one `name: value` to a line")
        _refuse_endless(node)
        data: dict[str, Any] = loader.construct_document(node)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise InputError(f"{path}: {line}{_problem(error.problem or '')}") from None
    except yaml.reader.ReaderError as error:
        raise InputError(f"{path}: byte {error.position} is not text ({error.reason}); save it as UTF-8") from None
    except (ValueError, LookupError, AttributeError, RecursionError) as error:  # what explicit tags and nesting raise
        raise InputError(f"{path}: {error}") from None
    return data


def validate_document(data: dict[str, Any], model: type[Model], path: Path) -> Model:
    """`path` is named in errors, and the files that the document names are sought beside it."""
    if "version" in data and "version" in model.model_fields:
        known = get_args(model.model_fields["version"].annotation)
        found = next((each for each in known if str(data["version"]) in (str(each), f"{each}.0")), None)
        if found is None:
            versions = " or ".join(map(str, known))
            if data["version"] in range(1, min(known)):
                raise InputError(f"{path}: version: such a file needs version {versions}, not {data['version']}")
            raise InputError(
                f"{path}: version: this release reads version {versions}, not {data['version']}; upgrade it"
            )
        data = data | {"version": found}
    try:
        return model.model_validate(data, context={"folder": path.parent})
    except ValidationError as invalid:
        raise InputError("\n".join(f"{path}: {line}" for line in explain(invalid, model))) from None


def load_document(path: Path, model: type[Model]) -> Model:
    return validate_document(read_document(path), model, path)


def explain(invalid: ValidationError, annotation: Any) -> list[str]:
    """One line per mistake, for the first ten."""
    return [_explain(error, annotation) for error in invalid.errors()[:10]]


def _problem(problem: str) -> str:
    """The parser's words, with advice. What it takes for an alias or a tag may be a password, and is not quoted."""
    if unknown := re.match(
        r"found undefined (alias|tag handle)|could not determine a constructor for the tag", problem
    ):
        return f"{unknown[0]}; put quotes round text that starts with * or !"
    if "\\t" in problem:
        return f"{problem}; indent with spaces, not tabs"
    if "mapping values" in problem:
        return f"{problem}; put quotes round text that holds a colon, and a plain space after a key's"
    return problem


def _refuse_endless(root: yaml.Node) -> None:
    """Aliases can make a short file expand without end."""
    pending = [root]
    for _ in range(MAX_NODES):
        if not pending:
            return
        node = pending.pop()
        if isinstance(node, yaml.MappingNode):
            pending.extend(part for pair in node.value for part in pair)
        elif isinstance(node, yaml.SequenceNode):
            pending.extend(node.value)
        if len(pending) > MAX_NODES:
            break
    raise InputError(f"expands past the limit of {MAX_NODES:,} values; put tensors in files of their own")


def _explain(error: ErrorDetails, annotation: Any) -> str:
    models = list(_models_in(annotation))
    path: list[str] = []
    for part in error["loc"]:
        tagged = [m for m in models if "backend" in m.model_fields and part in get_args(_type(m, "backend"))]
        is_a_name = path[-1:] == ["implementations"]  # which may well be that of a backend or a field
        if tagged and len(models) > 1 and not is_a_name:
            models = tagged
            continue
        path.append(str(part))
        if not is_a_name and (owners := [model for model in models if part in model.model_fields]):
            models = [inner for owner in owners for inner in _models_in(_type(owner, str(part)))]
    message = error["msg"].removeprefix("Value error, ")
    if error["type"] == "extra_forbidden":
        fields = {name: field for model in models for name, field in model.model_fields.items()}
        allowed = sorted(fields, key=lambda name: not fields[name].is_required())
        guess = "".join(f" (did you mean {name}?)" for name in difflib.get_close_matches(path[-1], allowed, 1))
        message = f"unknown field{guess}; allowed: {', '.join(allowed)}"
    elif error["type"] == "union_tag_not_found":
        backends = [name for model in models for name in get_args(_type(model, "backend"))]
        message = f"it needs a `backend`, one of {', '.join(backends)}"
    elif error["type"] != "value_error" and isinstance(error["input"], str | int | float) and not _PRIVATE & set(path):
        message += f", not {error['input']!r:.60}"
    return f"{'.'.join(path)}: {message}" if path else message


def _type(model: type[BaseModel], field: str) -> Any:
    return model.model_fields[field].annotation


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if arguments := get_args(annotation):
        for argument in arguments:
            yield from _models_in(argument)
    elif isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation


@contextmanager
def at_field(path: Path, field: str, annotation: Any = None) -> Iterator[None]:
    """Words a ValueError as a mistake in that field."""
    try:
        yield
    except ValidationError as invalid:
        raise InputError("\n".join(f"{path}: {field}: {line}" for line in explain(invalid, annotation))) from None
    except ValueError as error:
        raise InputError(f"{path}: {field}: {error}") from None


def merged(base: Model, changes: dict[str, Any], annotation: Any, path: Path) -> Model:
    """With those fields replaced. A change of backend starts afresh, since the old options would not apply."""
    kept = {type(base).model_fields[field].alias or field: getattr(base, field) for field in base.model_fields_set}
    if changes.get("backend", kept.get("backend")) != kept.get("backend"):
        kept = {}
    result: Model = _adapter(annotation).validate_python(kept | changes, context={"folder": path.parent})
    return result


@cache
def _adapter(annotation: Any) -> TypeAdapter[Any]:
    return TypeAdapter(annotation)
