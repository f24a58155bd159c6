"""The worker round a user's Python function, which lies beside it as user_code.py, with its neighbours in beside/."""

import importlib
import inspect
import json
import sys
import traceback
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import loading  # noqa: F401 (it must see every import of other code)
from job import Job, accounted, surviving_in_a_hunt
from serving import Reply, Request, Unimportable, Unsupported, serve, summary


@cache
def arrays_for(framework: str, device: str) -> Any:
    module = "torch_arrays" if framework == "torch" else "numpy_arrays"
    try:
        return getattr(importlib.import_module(module), f"{framework.title()}Arrays")(device)
    except ModuleNotFoundError as error:
        raise Unsupported(f"{error.name} is not installed") from None


@cache
def user_code() -> ModuleType:
    beside = Path(__file__).with_name("beside")
    for neighbour in beside.glob("*"):
        if beside.with_name(f"{neighbour.stem}.py").exists():  # it has the name of a module of this worker
            sys.modules.pop(neighbour.stem, None)
    sys.path.insert(0, str(beside))
    try:
        return importlib.import_module("user_code")
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        raise Unimportable(summary(error)) from error


def run(request: Request, reply: Reply) -> None:
    with accounted(reply):
        arrays = arrays_for(request["framework"], request["device"])
        with surviving_in_a_hunt(arrays, reply):
            call_function(arrays, request, reply)


def call_function(arrays: Any, request: Request, reply: Reply) -> None:
    name, framework = request["function"], request["framework"]
    function = getattr(user_code(), name, None)
    if not callable(function):
        raise Unimportable(f"the file defines no function `{name}`; name yours with `function:`")
    job = Job(arrays, request, reply, arrays.read, guards_inputs=framework != "jax")  # JAX's arrays cannot change
    parameters = inspect.signature(function).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    keywords = {name: value for name, value in job.keywords.items() if takes_any or name in parameters}
    # A kernel that is written for one size of block need not be told it.
    if missing := job.keywords.keys() - keywords.keys() - {"block_a", "block_b"}:
        raise Unsupported(f"{name}() takes no {' and no '.join(sorted(missing))}")
    keywords |= json.loads(request["arguments"])
    if "out" in parameters and framework != "jax":
        keywords["out"] = job.guarded_out()

    allocations = None
    if "guard_allocations" in request:
        allocations = importlib.import_module("allocations").Allocations(job.a.device)  # imports torch

    def call() -> Any:
        try:
            with allocations or nullcontext():
                result = function(job.a, job.b, **keywords)
        except ImportError as error:  # of an import inside the function
            raise Unimportable(summary(error)) from error
        return result if isinstance(result, arrays.type) else keywords.get("out", result)

    # JAX launches from threads of its own, and subscribes to CUPTI itself when it tunes.
    job.run(call, watched=framework != "jax")
    if allocations:
        reply["guard_bytes"] += int(sum(each.changed for each in allocations.damage()))
        reply.pop("time_ms", None)  # it includes filling the guard bands
    if "triton" in sys.modules:
        reply["libraries"]["triton"] = {"version": sys.modules["triton"].__version__}


if __name__ == "__main__":
    serve(run)
