"""Follows a reference from operator to operator, and makes a node of each. It changes none of the user's tensors."""

import operator
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gemmrepro.references.exact_calls import at_strides, exact_node, is_as_given, note_rounding
from gemmrepro.references.graph import Line, Node, name_of_op, substituted
from gemmrepro.references.lines import LineFinder
from gemmrepro.references.memory import Memory, leaf
from gemmrepro.references.operators import ALLOCATIONS, CHOICES, RANKINGS, computes
from gemmrepro.references.placeholders import Placeholder, result_of
from gemmrepro.references.playing import Unfollowed, play
from gemmrepro.references.rewrites import Rewrites

aten = torch.ops.aten

_IDLE_WITH_SAME_SHAPE = ("detach.default", "alias.default", "view.default", "expand.default")

# Gives the values that some nodes have in one simulated kernel. It is told whether they are to be ranked.
Chooser = Callable[[list[Node], bool], list[torch.Tensor]]


class Tracer(TorchDispatchMode):
    supports_higher_order_operators = True  # so that it is told of them, and can decline them by name

    def __init__(self, rewritten: Rewrites, chooser: Chooser | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.memory = Memory()
        self.chooses = False
        self.unwritten: list[Node] = []
        self.rewrites, self._chooser = rewritten, chooser
        self.line: Line | None = None  # if it is set, every node gets this one
        self._known: dict[Node, Any] = {}
        self._lines = LineFinder()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise PyTorch imports its compiler for the sake of this mode, which takes seconds."""
        return False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op in self.rewrites:
            with self:
                rewritten = self.rewrites[op](*args, **kwargs)
            if rewritten is not NotImplemented:
                return rewritten
        return _handler(op)(self, op, args, kwargs)

    def values(self, nodes: list[Node]) -> list[torch.Tensor]:
        """For what the reference goes on to use as a size, or in an `if`. The graph has that as a constant."""
        if any(node.is_float and not is_as_given(node) for node in nodes):
            self.chooses = True
            if self._chooser:
                return self._chooser(nodes, False)
        return play(nodes, self._known, keep=True)

    # ---- One method for each kind of operator

    def ordinary(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = result_of(op, args, kwargs, _tensors(args))
        if isinstance(result, torch.Tensor):
            self.memory.hold(result, self._node(op, args, kwargs, result))
            return result
        if not isinstance(result, tuple | list):  # a fact about the shapes
            return result
        whole = self._node(op, args, kwargs, next(each for each in result if each is not None))
        for place, tensor in enumerate(result):
            if tensor is not None:
                of = whole if tensor.is_floating_point() else self._ranked(whole)
                part = Node(operator.getitem, (of, place), {}, tensor.shape, tensor.dtype, whole)
                note_rounding(part, 53 if computes(whole) or not part.is_float else whole.bits)
                self.memory.hold(tensor, part)
        whole.rounds = False
        return result

    def view(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = result_of(op, args, kwargs, args[:1])
        if op.__name__ in _IDLE_WITH_SAME_SHAPE and result.shape == args[0].shape:
            self.memory.hold_same(result, args[0])
        else:
            self.memory.hold_view(result, self._node(op, args, kwargs, result), args[0])
        return result

    def strided(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tensor, result = args[0], result_of(op, args, kwargs, args[:1])
        offset = result.storage_offset() - tensor.storage_offset()
        last = offset + sum((size - 1) * stride for size, stride in zip(result.shape, result.stride(), strict=True))
        if not tensor.is_contiguous() or offset < 0 or last >= tensor.numel():
            raise Unfollowed(str(op))
        self.memory.hold_view(result, self._node(at_strides, (tensor, *args[1:3], offset), {}, result), tensor)
        return result

    def view_in_place(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        before = self.memory.read(args[0])
        if any(args[0] is each for each in self.memory.leaves.values()):  # it would change the user's tensor
            raise Unfollowed(str(op))
        with torch._C._DisableTorchDispatch():
            op(*args, **kwargs)
        self.memory.hold_view(args[0], self._node(_functional(op), (before, *args[1:]), kwargs, args[0]), args[0])
        return args[0]

    def several_views(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tensor, parts = args[0], result_of(op, args, kwargs, args[:1])
        is_unbound = name_of_op(op) == "unbind"
        place = 1 if is_unbound else 2
        axis, start = args[place] if len(args) > place else 0, 0
        for index, part in enumerate(parts):
            if is_unbound:
                node = self._node(aten.select.int, (tensor, axis, index), {}, part)
            else:
                node = self._node(aten.slice.Tensor, (tensor, axis, start, start + part.shape[axis]), {}, part)
                start += part.shape[axis]
            self.memory.hold_view(part, node, tensor)
        return parts

    def in_place(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        target, tensors = args[0], _tensors(args)
        if "index_put" in op.__name__:
            node = self._node(aten.index_put.default, self._with_places(args[:4]), {}, target)
        else:
            node = self._node(_functional(op), args, kwargs, target)
        self.memory.read(target)
        self.memory.write(target, node)
        if not self.memory.is_foreign(target) and all(type(each) is not Placeholder for each in tensors):
            op(*args, **kwargs)
        return target

    def with_out(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        out = kwargs.pop("out", None)
        with self:
            result = op.overloadpacket(*args, **kwargs) if out is not None else None
            if result is None or result.shape != out.shape:
                raise Unfollowed(str(op))
            return out.copy_(result)

    def indexing(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return self.ordinary(op, self._with_places(args), kwargs)

    def selecting(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        with self:
            tensor, mask = torch.broadcast_tensors(*args)  # type: ignore[no-untyped-call]
            return tensor[mask]

    def batch_norm(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """In training it updates its running statistics, though its schema does not say so. It does not read them."""
        is_training = args[5]
        return self.ordinary(op, (*args[:3], None, None, *args[5:]) if is_training else args, kwargs)

    def constant(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """One that the reference made from Python's numbers. It is no argument, and the reference may write to it."""
        self.memory.hold(args[0], leaf(args[0].clone()))
        return args[0]

    def unwritten_memory(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = self.ordinary(op, args, kwargs)
        self.unwritten.append(self.memory.read(result))
        return result if type(result) is Placeholder else result.zero_()  # it may be used as an index

    def depending_on_data(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        values = iter(self.values([self.memory.read(each) for each in _tensors(args)]))
        result = op(*substituted(args, lambda _: next(values), torch.Tensor), **kwargs)
        if any(each.is_floating_point() for each in _tensors([result])):
            raise Unfollowed(str(op))  # as a constant, it would have no noise
        return result

    def composite(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """PyTorch splits these before we see them, unless their tensors were made in inference mode."""
        with self:
            return op.decompose(*args, **kwargs)

    # ---- Making nodes

    def _node(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: torch.Tensor) -> Node:
        read = self.memory.read
        if kwargs:
            kwargs = dict(zip(kwargs, substituted(kwargs.values(), read, torch.Tensor), strict=True))
        node = exact_node(op, substituted(args, read, torch.Tensor), kwargs, result)
        node.line = self.line or self._lines.current()
        if node.kind in CHOICES:
            return self._chosen(node, CHOICES[node.kind])
        return node if node.is_float else self._ranked(node)

    def _with_places(self, args: Any) -> tuple[Any, ...]:
        """The arguments of an indexing operator, with each mask turned into the places that it selects."""
        places: list[torch.Tensor | None] = []
        for index in args[1]:
            if index is None or index.dtype not in (torch.bool, torch.uint8):
                places.append(index)
            else:
                places += self.values([self.memory.read(index)])[0].nonzero(as_tuple=True)
        return (args[0], places, *args[2:])

    def _ranked(self, node: Node) -> Node:
        return self._chosen(node, (0,)) if node.kind in RANKINGS else node

    def _chosen(self, node: Node, places: tuple[int, ...]) -> Node:
        """With the chooser's values for the arguments that decide."""
        deciding = [each for each in (node.args[place] for place in places) if type(each) is Node and each.is_float]
        self.chooses |= bool(deciding)
        if not self._chooser or not deciding:
            return node
        values = dict(zip(deciding, self._chooser(deciding, node.kind in RANKINGS), strict=True))
        return node.with_inputs(lambda each: leaf(values[each]) if each in values else each)


_HANDLERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("index", "index_put"), Tracer.indexing),
    **dict.fromkeys(("split", "split_with_sizes", "unbind", "unsafe_split"), Tracer.several_views),
    **dict.fromkeys(ALLOCATIONS, Tracer.unwritten_memory),
    "masked_select": Tracer.selecting,
    "as_strided": Tracer.strided,
    "native_batch_norm": Tracer.batch_norm,
    "lift_fresh": Tracer.constant,
    "_ctc_loss": Tracer.ordinary,  # its shapes depend only on the lengths, which cannot round
}


@cache
def _handler(op: Any) -> Callable[..., Any]:
    if op.namespace != "aten":
        raise Unfollowed(str(op))
    kind, tags = name_of_op(op), op.tags
    if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd"):
        return Tracer.composite
    if torch.Tag.nondeterministic_seeded in tags:
        raise Unfollowed(str(op), "fused" if "attention" in kind or "rnn" in kind else "random")
    if kind in _HANDLERS:
        return _HANDLERS[kind]
    if torch.Tag.dynamic_output_shape in tags or torch.Tag.data_dependent_output in tags:
        return Tracer.depending_on_data
    if torch.Tag.inplace_view in tags:
        return Tracer.view_in_place
    if op._schema.is_mutable:
        return Tracer.in_place if kind.endswith("_") else Tracer.with_out
    return Tracer.view if op.is_view else Tracer.ordinary


@cache
def _functional(op: Any) -> Any:
    """The operator that returns what this one writes in place."""
    kind = name_of_op(op).removesuffix("_")
    # The overloads of these two are named differently.
    found = {"pow": getattr(aten.pow, f"Tensor_{op._overloadname}", None), "transpose": aten.transpose.int}.get(kind)
    found = found or getattr(getattr(aten, kind, None), op._overloadname, None)
    if found is None:
        raise Unfollowed(str(op))
    return found


def _tensors(arguments: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    for argument in arguments:
        if isinstance(argument, torch.Tensor):
            found.append(argument)
        elif type(argument) in (list, tuple):
            found += _tensors(argument)
    return found
