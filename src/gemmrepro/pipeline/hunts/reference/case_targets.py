"""From a case that has a reference to searches. They keep its formats and options, and vary sizes, layouts and data."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from gemmrepro.core.call import Sizes
from gemmrepro.core.formats import FORMATS
from gemmrepro.core.generators import Recipe, generate
from gemmrepro.core.pytorch import to_tensor
from gemmrepro.errors import InputError
from gemmrepro.pipeline.backends import Backend
from gemmrepro.pipeline.backends.python import Python
from gemmrepro.pipeline.cases.case import Case
from gemmrepro.pipeline.cases.reference.document import ReferenceDocument, ReferenceFile
from gemmrepro.pipeline.hunts.reference.target import ReferenceTarget, function_of
from gemmrepro.pipeline.runner.references import options_for
from gemmrepro.references.call import ReferenceCall

_SEEDS = 2**31


def reference_target(case: Case, name: str, backend: Backend, limits: Mapping[str, Any]) -> ReferenceTarget:
    series = case.series[0]
    call = series.problem_at(series.points[0])
    assert isinstance(call, ReferenceCall) and isinstance(case.document, ReferenceDocument)
    if not isinstance(backend, Python):
        raise InputError(f"`{name}` takes only matrix products")
    if "huge_strides" in limits:
        raise InputError("only the search of a matrix product has huge strides")
    limits = dict(limits)
    sizes = limits.pop("sizes", {})
    if unknown := sorted(sizes.keys() - call.sizes.keys()):
        raise InputError(f"it has no axis `{unknown[0]}`; its axes are {', '.join(call.sizes)}")
    # The search draws only positional tensors of the main format. The others are made as the case makes them.
    kept = [slot for slot in call.arguments if slot.keyword or slot.format != call.dtype]
    recipes = {slot.name: series.recipes[slot.name] for slot in kept}
    if fixed := [key for key, recipe in recipes.items() if recipe.kind in ("file", "values")]:
        raise InputError(f"`{fixed[0]}` has values of its own, which fit one shape; let the case's `inputs` make it")
    varied = {axis for slot in call.arguments if not slot.keyword for axis in slot.named_axes}
    keywords = limits | {
        "shapes": {slot.name: slot.axes for slot in call.arguments if not slot.keyword},
        "sizes": {axis: size for axis, size in call.sizes.items() if axis not in varied} | sizes,
        "dtype": call.dtype,
        "gradients": call.gradients,
        "inputs": _GivenArguments(call, recipes, case.document.reference, case.document.inputs or ""),
    }
    backend = backend.model_copy(update={"guard_allocations": True})
    return ReferenceTarget(name, backend, case.document.reference, keywords)


@dataclass
class _GivenArguments:
    """The `inputs` of a search: the case's options, and the tensors that are not to be drawn freely."""

    call: ReferenceCall
    recipes: dict[str, Recipe]
    reference: ReferenceFile
    function: str  # the case's own `inputs`, if it has one

    def __call__(self, sizes: Sizes, dtype: Any, generator: Any) -> dict[str, Any]:
        call = self.call.at(sizes)
        given = dict(call.options)
        if self.function:
            given |= self._own(sizes, dtype, generator, **options_for(self._own, call.options))
        for name, recipe in self.recipes.items():
            if name not in given:
                drawn = replace(recipe, seed=(recipe.seed + generator.initial_seed()) % _SEEDS)
                given[name] = to_tensor(generate(drawn, call.shape_of(name), FORMATS[call.format_of(name)]))
        return given

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_own"}

    @cached_property
    def _own(self) -> Any:
        return function_of(self.reference, self.function)
