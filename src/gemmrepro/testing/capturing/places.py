"""Which module a call belongs to, in the forward pass and in the backward pass."""

import threading

import torch

from gemmrepro.testing.capturing.calls import Place

# The attributes in which torch.compile, the data-parallel classes and checkpointing keep the module that they wrap.
_WRAPPERS = {"_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}


class Places:
    def __init__(self) -> None:
        self._of_module: dict[torch.nn.Module, Place] = {}
        self._of_node: dict[tuple[int, int], Place] = {}  # each thread numbers its own autograd nodes
        self._first_thread = threading.get_ident()

    def __contains__(self, module: torch.nn.Module) -> bool:
        return module in self._of_module

    def __getitem__(self, module: torch.nn.Module) -> Place:
        return self._of_module[module]

    def add(self, module: torch.nn.Module, caller: Place) -> None:
        """Names a module and all that it holds. One that is held twice keeps its first name."""
        for name, inner in module.named_modules():
            shown = ".".join(filter(None, [caller.module, name or type(module).__name__]))
            path = [part for part in f"{caller.path}.{name}".split(".") if part and part not in _WRAPPERS]
            self._of_module.setdefault(inner, Place(shown, ".".join(path)))

    def note_forward(self, place: Place) -> None:
        """Autograd makes an operator's node just before the operator runs, so the newest node is this one's."""
        newest = torch.autograd._get_sequence_nr() - 1  # type: ignore[attr-defined]
        self._of_node.setdefault((threading.get_ident(), newest), place)

    def outside_modules(self) -> Place:
        """A gradient belongs to the module whose product it is the gradient of."""
        node = torch._C._current_autograd_node()
        if node is None:
            return Place()
        # A GPU's gradients are computed in a thread of autograd's, which makes nodes too when it repeats a checkpoint.
        number = node._sequence_nr()
        own, first = (self._of_node.get((thread, number)) for thread in (threading.get_ident(), self._first_thread))
        return (own or first or Place())._replace(backward=True)
