"""What `gemmrepro.capture` returns: it judges each operator as the model runs, and keeps no tensor."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

import torch

from gemmrepro.checking.advice import noted
from gemmrepro.errors import InputError
from gemmrepro.judge.judgement import Reason
from gemmrepro.models import compiled
from gemmrepro.models.cases import CaseWriter, operator_case, product_case
from gemmrepro.models.model_run import HashedProduct, ModelRun, this_machine, write_run
from gemmrepro.models.operator_judging import judge_operator
from gemmrepro.models.operator_references import calls_to_judge, floats_of, steps_of, why_unfit
from gemmrepro.models.operators import kind_of, tensors_in, written_by
from gemmrepro.models.product.judging import Captured, judge_call
from gemmrepro.models.seen import (
    Arguments,
    References,
    SeenOperator,
    SeenProduct,
    is_plain,
    right_matrix,
    under_present_autocast,
)
from gemmrepro.models.separation import distance
from gemmrepro.models.unseen import COMPILED
from gemmrepro.models.watcher import RunningModule, Watcher, current_stream, obstacle_to
from gemmrepro.products.call import storage_of
from gemmrepro.products.case_draft import WriteDraft
from gemmrepro.references.calling import mapped
from gemmrepro.references.outputs import named

# Their hashes take about 200 MB. A capture may go on for longer, but it cannot then be saved or compared.
MOST_STEPS = 100_000


class Recorder(Watcher):  # type: ignore[no-untyped-call]
    def __init__(
        self,
        folder: Path | None,
        write_draft: WriteDraft,
        linear: tuple[type, ...],
        references: References,
        calls: int | None,
    ) -> None:
        if calls is not None and not (isinstance(calls, Integral) and calls >= 1):
            raise InputError(f"`calls` must be a whole number from 1 up, or None for every call; it is {calls!r:.40}")
        super().__init__(linear, references)
        self.not_judged = Counter[str]()  # reason: calls
        self._folder, self._write_draft, self._calls = folder, write_draft, calls
        self._seen = Counter[Hashable]()
        self.operators: list[Captured] = []  # every call that was judged, in the order of the run
        self.products: list[Captured] = []  # those that are matrix products
        self._latest: Captured | None = None  # the last product, if it was judged
        self._steps: list[HashedProduct] = []

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self._finish_hashes()

    @property
    def suspects(self) -> list[Captured]:
        return [each for each in self.operators if each.suspect]

    def save(self, path: str | Path) -> Path:
        """Writes the products' hashes and verdicts, without their tensors, for `gemmrepro.compare`."""
        write_run(Path(path), self.as_run())
        return Path(path)

    def as_run(self) -> ModelRun:
        if len(self._steps) > MOST_STEPS:
            raise InputError(f"a capture of more than {MOST_STEPS:,} products cannot be saved or compared")
        self._finish_hashes()
        products = set(map(id, self.products))
        others = [replace(each, case=None) for each in self.suspects if id(each) not in products]
        return ModelRun(list(self._steps), dict(self._unseen), this_machine(), others)

    def __str__(self) -> str:
        verdicts = Counter(each.judgement.verdict for each in self.operators)
        counts = "".join(f", {number} {verdict}" for verdict, number in verdicts.most_common())
        products, others = len(self.products), len(self.operators) - len(self.products)
        judged = f"{products} product{'s' * (products != 1)}"
        if others:
            judged += f" and {others} other operator{'s' * (others != 1)}"
        lines = [f"{judged} judged{counts}; {len(self.suspects)} suspect"]
        lines += [f"Not judged: {reason} (calls: {number})" for reason, number in self.not_judged.items()]
        return "\n".join([*lines, *map(str, self.suspects)])

    def _on_call(self, call: SeenProduct) -> None:
        self._latest = None
        if self._calls:
            matrices = [(x.shape, x.dtype, storage_of(x)) for x in (call.given["a"], right_matrix(call.given))]
            if not self._is_due((call.place, call.name, repr(call.settings), *matrices)):
                return
        try:
            self._latest = self._kept(judge_call(call), partial(product_case, call, self._write_draft))
            self.products.append(self._latest)
        except InputError as error:
            self.not_judged[f"{call.name}: {error}"] += 1

    def _is_due(self, site: Hashable) -> bool:
        if self._calls is None:
            return True
        self._seen[site] += 1
        if self._seen[site] > self._calls:
            self.not_judged["like an earlier call"] += 1
        return self._seen[site] <= self._calls

    def _run_operator(self, func: Any, args: Any, kwargs: Arguments) -> Any:
        kind = kind_of(func)
        # The parts of a module that is judged as a whole are left out, but for its products.
        if kind.is_product or self._is_vouched_for() or not self._can_judge(func, args, kwargs):
            return func(*args, **kwargs)
        before, written = (args, kwargs), written_by(func, args, kwargs)
        if written:
            with self._our_work():
                copies = {id(x): x.clone() for x in written}
            before = mapped(before, lambda x: copies.get(id(x), x))
        out = func(*args, **kwargs)
        with self._our_work():
            try:
                for call in calls_to_judge(self._place(), func, *before, written if out is None else out):
                    self._judge(call)
            except InputError as error:
                self._note_unseen(f"{kind.name}: {error}")
        return out

    def _can_judge(self, func: Any, args: Any, kwargs: Arguments) -> bool:
        """If there is something to judge that cannot be, that is noted."""
        kind, tensors = kind_of(func), tensors_in((args, kwargs))
        if kind.why_not_judged:
            self._note_unseen(kind.why_not_judged)
        if not kind.computes or not any(x.is_floating_point() or x.is_complex() for x in tensors):
            return False
        if kind.name == "_to_copy" and kwargs.get("dtype") in (None, args[0].dtype):
            return False
        if reason := obstacle_to(tensors) or why_unfit(func, tensors, kwargs):
            self._note_unseen(reason)
        return not reason

    def run_compiled(self, graph: compiled.SourceGraph, function: Callable[..., Any], *args: Any) -> Any:
        """Compiled code is held to its graph as a whole, and later its backward pass is."""
        with self._aside():
            copies = {place: args[place].clone() for place in graph.may_write(args)}
        before = tuple(copies.get(place, x) for place, x in enumerate(args))
        self._enter_compiled([args[place] for place in copies])
        try:
            results = function(*args)
        finally:
            self._thread.in_compiled_code = False
        with self._our_work():
            changed = [place for place, x in copies.items() if is_plain(x) and distance(x, args[place])]
        reference = under_present_autocast(partial(compiled.forward, graph, changed))
        self._judge_compiled(reference, before, [*results, *(args[place] for place in changed)])
        if node := compiled.backward_node(args, results):
            self._await_gradients(graph, node, compiled.GradientPlaces(node, args, results), before)
        return results

    def _await_gradients(
        self, graph: compiled.SourceGraph, node: Any, places: compiled.GradientPlaces, args: Any
    ) -> None:
        differentiate = under_present_autocast(partial(compiled.backward, graph))

        def before(upstream: Any) -> None:
            if self._is_watching():
                self._enter_compiled([])

        def after(gradients: Any, upstream: Any) -> None:
            if not self._is_watching():
                return
            self._thread.in_compiled_code = False
            if found := places.of(gradients, upstream):
                to, of = found
                reference = partial(differentiate, list(of), list(to))
                self._judge_compiled(reference, (list(of.values()), *args), list(to.values()))
            else:
                self._note_unseen(COMPILED)

        node.register_prehook(before)
        node.register_hook(after)

    def _aside(self) -> AbstractContextManager[None]:
        """For operators of ours whose results stand for the model's own values."""
        return self._our_work()

    def _enter_compiled(self, at_risk: Sequence[torch.Tensor]) -> None:
        self._thread.in_compiled_code = self._has_run_compiled_code = True
        self._thread.stream = current_stream()

    def _judge_compiled(self, reference: Callable[..., Any], args: tuple[Any, ...], out: list[Any]) -> bool:
        """`reference` takes a function that runs a graph, and then the arguments. False if it was not judged."""
        self._sightings += 1
        allowed = steps_of("attention", is_on_gpu=any(x.is_cuda for x in tensors_in(out)))
        as_written = partial(reference, lambda graph, *args: graph.forward(*args))
        call = SeenOperator(self._place(), "torch.compile", as_written, args, {}, floats_of(out), allowed=allowed)
        with self._our_work():
            return self._judge(call)

    def _on_leave(self, running: RunningModule, kwargs: Arguments, result: Any) -> None:
        if running.reference:
            name, args = type(running.module).__name__, running.args_before
            with self._our_work():
                self._judge(SeenOperator(running.place, name, running.reference, args, kwargs, named(result)))

    def _judge(self, call: SeenOperator) -> bool:
        if reason := obstacle_to(list(call.outputs.values())):
            self._note_unseen(reason)
            return False
        forms = [(x.shape, x.dtype) for x in call.outputs.values()]
        if not forms or not self._is_due((call.place, call.name, *forms)):
            return False
        try:
            self._kept(judge_operator(call), partial(operator_case, call, self._write_draft))
        except InputError as error:
            self._note_unseen(f"{call.name}: {error}")
            return False
        return True

    def _kept(self, found: Captured, prepare: Callable[[], CaseWriter]) -> Captured:
        self.operators.append(self._with_case(found, prepare) if found.suspect else found)
        return self.operators[-1]

    def _with_case(self, suspect: Captured, prepare: Callable[[], CaseWriter]) -> Captured:
        if self._folder is None:
            return suspect
        try:
            return replace(suspect, case=prepare()(self._folder))
        except InputError as error:
            return replace(
                suspect, judgement=noted(suspect.judgement, [Reason("no-case", {"problem": str(error)})], "python")
            )

    def _finish_hashes(self) -> None:
        with self._our_work():
            self._hashes.finish()

    def _on_product(self, call: SeenProduct) -> None:
        if len(self._steps) <= MOST_STEPS:
            self._steps.append(self._step(call, self._latest.judgement if self._latest else None))
        self._latest = None

    def _on_unseen(self, reason: str) -> None:
        self.not_judged[reason] += 1
