"""Runs the graph of compiled code, and finds in it the modules that the compiled code no longer has."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

# The compiler spells a module as it reached it: `L['self'].layers[3]`, or `L['self']._modules['layers']._modules['3']`.
_ROOT = re.compile(r"[LG]\['\w+'\]")
_NO_NAMES = {"getattr", "_modules", "_orig_mod", "base_layer"}

Visit = tuple[str, str]  # one call of a module: a key of its own, and the module's path


def root_of(graph: fx.GraphModule, names: Sequence[str]) -> str | None:
    """The path of the module that was compiled, from the `names` in the model of the weights among the arguments."""
    for node, name in zip(graph.graph.find_nodes(op="placeholder"), names, strict=True):
        owner = f".{name.rpartition('.')[0]}"
        for path in (path for user in node.users for _, path in _visits(user, "")[-1:] if name and path):
            if owner.endswith(f".{path}"):
                return owner.removesuffix(path).strip(".")
    return None


def run_by_modules(
    graph: fx.GraphModule,
    args: Sequence[Any],
    root: str,
    enter: Callable[[str], object],
    observe: Callable[[str, str, torch.Tensor], None],
) -> Any:
    """`enter` gets the path of each node's module before it runs. `observe` gets a kind, a path and a value."""
    inputs, outputs = _ends_of_modules(graph, root)

    class Observing(fx.Interpreter):
        def run_node(self, node: fx.Node) -> Any:
            for path, source in inputs[node]:
                observe("input", path, self.env[source])
            enter(next((path for _, path in reversed(_visits(node, root))), root))
            value = super().run_node(node)
            for path, source in outputs[node]:
                observe("output", path, value if source is node else self.env[source])
            return value

    return Observing(graph).run(*args)


def _ends_of_modules(graph: fx.GraphModule, root: str) -> list[dict[fx.Node, list[tuple[str, fx.Node]]]]:
    """For each node, the inputs of the modules that begin with it, and the outputs of those that end with it.

    A graph does not say which value was a module's first argument or result, so only a sole one is taken.
    """
    members: dict[Visit, dict[fx.Node, None]] = defaultdict(dict)
    for node in graph.graph.nodes:
        for visit in _visits(node, root) if node.op != "placeholder" else []:
            members[visit][node] = None
    inputs, outputs = (defaultdict[fx.Node, list[tuple[str, fx.Node]]](list) for _ in range(2))
    for (_, path), nodes in members.items():
        taken = {x for node in nodes for x in node.all_input_nodes if x not in nodes and _is_activation(x)}
        given = [node for node in nodes if _is_activation(node) and any(user not in nodes for user in node.users)]
        if len(taken) == 1:
            inputs[next(iter(nodes))].append((path, taken.pop()))
        if len(given) == 1:
            outputs[next(reversed(nodes))].insert(0, (path, given[0]))
    return [inputs, outputs]


def _is_activation(node: fx.Node) -> bool:
    example = node.meta.get("example_value")
    return isinstance(example, torch.Tensor) and example.is_floating_point() and node.op.startswith("call_")


def _visits(node: fx.Node, root: str) -> list[Visit]:
    """From the outermost on."""
    stack = node.meta.get("nn_module_stack") or {}
    words = {key: re.findall(r"\w+", f"{root} {_ROOT.sub('', spelled)}") for key, (spelled, _) in stack.items()}
    return [(key, ".".join(word for word in each if word not in _NO_NAMES)) for key, each in words.items()]
