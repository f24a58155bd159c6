"""Compares two runs.

1. tape.py runs each function once, judges its operators, and keeps its tensors. A capture has only hashes.
2. pairing.py decides which product is which.
3. overlap.py finds the rows that a pair has in common, and measures how far apart they are.
4. explaining.py judges both sides of the first pair that differs, and looks for a setting that makes them agree.
5. verdict.py answers for the whole. exact_run.py plays both runs without rounding, side by side, from what trace.py
   wrote down and with the weights that constants.py matched. For compiled code, graphs.py gave the trace its graph.
6. gaps.py measures each module's values as they come, and blame.py finds the argument that makes the first differ.
"""

import os
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

from gemmrepro.errors import InputError
from gemmrepro.models.comparing.difference import Difference, FirstDifference, OutputGap
from gemmrepro.models.comparing.explaining import LoadedPair, changes_of
from gemmrepro.models.comparing.overlap import CLOSE, Aligner, ComparedSide
from gemmrepro.models.comparing.pairing import Pair, pair_steps
from gemmrepro.models.comparing.store import TensorStore
from gemmrepro.models.comparing.tape import Tape
from gemmrepro.models.comparing.verdict import with_verdict_of_hashes, with_verdict_of_tapes
from gemmrepro.models.model_run import HashedProduct, ModelRun, OperatorCall, read_run
from gemmrepro.models.product.judging import spell_place
from gemmrepro.models.recorder import Recorder
from gemmrepro.models.seen import References, unobserved
from gemmrepro.models.separation import distance
from gemmrepro.products.case_draft import WriteDraft

Source = Callable[[], Any] | Recorder | str | os.PathLike[str]


def compare_runs(
    left: Source,
    right: Source,
    samples: Iterable[int] | None,
    linear: tuple[type, ...],
    references: References,
    write_draft: WriteDraft,
) -> Difference:
    for source in (left, right):
        if not callable(source) and not isinstance(source, Recorder | str | os.PathLike):
            raise TypeError(f"give a function of no arguments, a capture or its file, not a {type(source).__name__}")
    run_of = partial(_run_of, linear=linear, references=references, write_draft=write_draft)
    if callable(left) and callable(right):
        difference = _compare_functions(left, right, _checked(samples), linear, references, write_draft)
    elif samples is not None:
        raise InputError("`samples` needs two functions, since a capture keeps one hash for a whole batch")
    elif callable(left):
        # A file is read first, so that a bad one is refused before a model runs.
        right_run = run_of(right)
        difference = _compare_hashes(run_of(left), right_run)
    else:
        difference = _compare_hashes(run_of(left), run_of(right))
    return difference


def _checked(samples: Any) -> list[int] | None:
    if samples is None:
        return None
    places = samples.tolist() if hasattr(samples, "tolist") else samples
    places = list(places) if isinstance(places, Iterable) else [places]
    if not places or not all(isinstance(x, Integral) and not isinstance(x, bool) and int(x) >= 0 for x in places):
        raise InputError(f"`samples` must list places in the larger batch, such as [2, 5]; it is {samples!r:.40}")
    return None if places == list(range(len(places))) else [int(x) for x in places]


def _compare_functions(
    left: Callable[[], Any],
    right: Callable[[], Any],
    samples: list[int] | None,
    linear: tuple[type, ...],
    references: References,
    write_draft: WriteDraft,
) -> Difference:
    with tempfile.TemporaryFile() as file:
        store = TensorStore(file)
        tapes = Tape(store, linear, references, write_draft), Tape(store, linear, references, write_draft)
        runs = tapes[0].record(left), tapes[1].record(right)
        with unobserved():
            return _compare_tensors(runs, tapes, store, samples, write_draft)


def _compare_tensors(
    runs: tuple[ModelRun, ModelRun],
    tapes: tuple[Tape, Tape],
    store: TensorStore,
    samples: list[int] | None,
    write_draft: WriteDraft,
) -> Difference:
    pairs, aligner = pair_steps(runs[0].steps, runs[1].steps), Aligner(samples)
    first, growth = None, []
    for position, (i, j) in enumerate(pairs):
        left, right = runs[0].steps[i], runs[1].steps[j]
        if left.hashes["out"] == right.hashes["out"]:
            growth.append(OutputGap(left.place.module, 0.0))
            continue
        kept: Any = tapes[0].calls[i].out, tapes[1].calls[j].out
        if first and not samples and kept[0].like.shape == kept[1].like.shape and "group" not in left.call:
            growth.append(OutputGap(left.place.module, distance(*(store.load(x, x.device) for x in kept))))
            continue
        pair = LoadedPair(store, tapes[0].calls[i], tapes[1].calls[j], aligner, enough=CLOSE if first else 0)
        growth.append(OutputGap(left.place.module, pair.overlap.distance("out")))
        if first is None and growth[-1].relative:
            first = pair.explained(_first(runs, pairs, position), left, right, write_draft)
    if samples and not aligner.samples_fit:
        raise InputError(f"`samples` is {samples!r:.40}, but no product of the larger run has such a batch")
    difference = _difference(runs, pairs, first, growth, _same_results(tapes, store, samples))
    return with_verdict_of_tapes(difference, tapes, runs, pairs, samples)


def _same_results(tapes: tuple[Tape, Tape], store: TensorStore, samples: list[int] | None) -> bool | None:
    left, right = (tape.results for tape in tapes)
    if not left or len(left) != len(right):
        return None
    for kept in zip(left, right, strict=True):
        if kept[0].content is kept[1].content:
            continue
        # Each element becomes a row, so that any dimension may be the batch.
        columns = [store.load(x, kept[0].device).reshape(*(x.like.shape or [1]), 1) for x in kept]
        sides = [ComparedSide({"a": x, "out": x}) for x in columns]
        if Aligner(samples).overlap(sides[0], sides[1], enough=0).distance("out"):
            # Tokens that were both padded and generated further have no part that is known to be the same.
            other_sizes = sum(x != y for x, y in zip(kept[0].like.shape, kept[1].like.shape, strict=False))
            return False if other_sizes <= 1 else None
    return True


def _run_of(source: Source, linear: tuple[type, ...], references: References, write_draft: WriteDraft) -> ModelRun:
    if callable(source):
        with Recorder(None, write_draft, linear, references, calls=None) as recording:
            source()
        return recording.as_run()
    return source.as_run() if isinstance(source, Recorder) else read_run(Path(source))


def _compare_hashes(*runs: ModelRun) -> Difference:
    pairs = pair_steps(runs[0].steps, runs[1].steps)
    first, growth = None, []
    for position, (i, j) in enumerate(pairs):
        left, right = runs[0].steps[i], runs[1].steps[j]
        is_equal = left.hashes["out"] == right.hashes["out"]
        growth.append(OutputGap(left.place.module, 0.0 if is_equal else None))
        if first is None and not is_equal:
            _require_same_size(left, right)
            roles = sorted((left.hashes.keys() | right.hashes.keys()) - {"out"})
            differing = [role for role in roles if left.hashes.get(role) != right.hashes.get(role)]
            first = replace(
                _first(runs, pairs, position),
                differing_inputs=differing,
                left=left.judgement,
                right=right.judgement,
                changes=changes_of(left, right, same_inputs=not differing),
            )
    return with_verdict_of_hashes(_difference(runs, pairs, first, growth, None), runs)


def _require_same_size(left: HashedProduct, right: HashedProduct) -> None:
    if left.size != right.size:
        shapes = " and ".join(" x ".join(map(str, step.shape)) for step in (left, right))
        raise InputError(
            f"the products of {spell_place(left.place.module)} are {shapes}, and a capture keeps one hash for a whole "
            "output; to compare runs of different sizes, give two functions"
        )


def _first(runs: Sequence[ModelRun], pairs: Sequence[Pair], position: int) -> FirstDifference:
    """With what the order of the steps tells, and nothing yet of the pair itself."""
    step = runs[0].steps[pairs[position][0]]
    last_agreed = runs[0].steps[pairs[position - 1][0]].place.module if position else None
    between = []
    for side, run in enumerate(runs):
        end = pairs[position][side]
        # The right run may have had the products that agreed in another order.
        start = max((pair[side] + 1 for pair in pairs[:position] if pair[side] < end), default=0)
        passed_over = [ran for each in run.steps[start:end] for ran in (*each.before, _ran(each))]
        between.append([*passed_over, *run.steps[end].before])
    place = step.place
    return FirstDifference(
        module=place.module,
        call=step.call,
        backward=place.backward,
        position=position,
        differing_inputs=[],
        left=None,
        right=None,
        changes={},
        last_agreed=last_agreed,
        between=(between[0], between[1]),
    )


def _ran(step: HashedProduct) -> OperatorCall:
    return OperatorCall(step.place.module, step.call)


def _difference(
    runs: Sequence[ModelRun],
    pairs: Sequence[Pair],
    first: FirstDifference | None,
    growth: list[OutputGap],
    same_results: bool | None,
) -> Difference:
    def unpaired(side: int) -> list[OperatorCall]:
        paired = {pair[side] for pair in pairs}
        return [_ran(step) for index, step in enumerate(runs[side].steps) if index not in paired]

    left, right = runs
    return Difference(
        first,
        growth,
        (unpaired(0), unpaired(1)),
        (left.unseen, right.unseen),
        same_results,
        (left.machine, right.machine),
    )
