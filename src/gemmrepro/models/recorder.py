"""What `gemmrepro.capture` returns: it judges the products as the model runs, and keeps no tensor."""

import itertools
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import replace
from pathlib import Path
from typing import Any

from gemmrepro.errors import InputError
from gemmrepro.models.backlog import Backlog
from gemmrepro.models.model_run import HashedProduct, ModelRun, this_machine, write_run
from gemmrepro.models.product.judging import Captured, judge_call
from gemmrepro.models.seen import SeenProduct, right_matrix
from gemmrepro.models.watcher import Watcher
from gemmrepro.products.call import storage_of
from gemmrepro.products.case_draft import CaseDraft

# Their hashes take about 200 MB. A capture may go on for longer, but it cannot then be saved or compared.
MOST_STEPS = 100_000


class Recorder(Watcher):  # type: ignore[no-untyped-call]
    def __init__(self, save_case: Callable[[CaseDraft], Path] | None, linear: tuple[type, ...], calls: int) -> None:
        super().__init__(linear)
        self.not_judged = Counter[str]()  # reason: calls
        self._save_case, self._calls = save_case, calls
        self._seen = Counter[Hashable]()
        self._backlog = Backlog(self._finish)
        self._numbers = itertools.count()  # of the calls to judge
        self._judged: dict[int, Captured] = {}
        self._latest: int | None = None  # the number of the last call, if it has one
        self._steps: list[tuple[HashedProduct, int | None]] = []  # each with the number of its last call

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self._catch_up()

    @property
    def products(self) -> list[Captured]:
        self._catch_up()
        return [self._judged[number] for number in sorted(self._judged)]

    @property
    def suspects(self) -> list[Captured]:
        return [product for product in self.products if product.suspect]

    def save(self, path: str | Path) -> Path:
        """Writes the products' hashes and verdicts, without their tensors, for `gemmrepro.compare`."""
        write_run(Path(path), self.as_run())
        return Path(path)

    def as_run(self) -> ModelRun:
        if len(self._steps) > MOST_STEPS:
            raise InputError(f"a capture of more than {MOST_STEPS:,} products cannot be saved or compared")
        self._catch_up()
        steps = [
            replace(step, judgement=self._judged[number].judgement) if number in self._judged else step
            for step, number in self._steps
        ]
        return ModelRun(steps, dict(self._unseen), this_machine())

    def __str__(self) -> str:
        verdicts = Counter(product.judgement.verdict for product in self.products)
        counts = "".join(f", {number} {verdict}" for verdict, number in verdicts.most_common())
        lines = [f"{len(self.products)} products judged{counts}; {len(self.suspects)} suspect"]
        lines += [f"Not judged: {reason} (calls: {number})" for reason, number in self.not_judged.items()]
        return "\n".join([*lines, *map(str, self.suspects)])

    def _on_call(self, call: SeenProduct) -> None:
        self._latest = None
        matrices = [(x.shape, x.dtype, storage_of(x)) for x in (call.given["a"], right_matrix(call.given))]
        site = (call.place, call.name, repr(call.settings), *matrices)
        self._seen[site] += 1
        if self._seen[site] > self._calls:
            self.not_judged["like an earlier call"] += 1
            return
        self._latest = next(self._numbers)
        self._backlog.add(self._latest, call)

    def _finish(self, number: int, call: SeenProduct, passed: Captured | None) -> None:
        try:
            self._judged[number] = passed or judge_call(call, self._save_case)
        except InputError as error:
            self.not_judged[f"{call.name}: {error}"] += 1

    def _catch_up(self) -> None:
        with self._our_work():
            self._backlog.clear()
            self._hashes.finish()

    def _on_product(self, call: SeenProduct) -> None:
        if len(self._steps) <= MOST_STEPS:
            self._steps.append((self._step(call), self._latest))
        self._latest = None

    def _on_unseen(self, reason: str) -> None:
        self.not_judged[reason] += 1
