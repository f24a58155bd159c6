"""Shows each output of a corpus to `gemmrepro.check`, and to `torch.testing.assert_close`."""

import multiprocessing
import random
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import corpus
import numpy as np
import torch
from corpus import Record
from tensors import to_tensor

import gemmrepro
from gemmrepro.core.formats import Array, round_to
from gemmrepro.products.exact import exact
from gemmrepro.products.operands import Operands


@dataclass
class Answer:
    name: str
    is_close: bool  # it passes `assert_close`
    verdict: str  # "error" if `check` raised an exception
    cause: str
    permitted: bool = False  # it passes with its kernel's own `allow`
    replayed: bool = False


def judge_products(folder: Path, records: list[Record], jobs: int, seconds: float) -> dict[str, Answer]:
    waiting = [record for record in records if not record.failed and not record.is_harmless]
    return judge_all(partial(_judge, folder), waiting, jobs, seconds)


def judge_all(judge: Callable[[Any], Any], waiting: list[Any], jobs: int, seconds: float) -> dict[str, Any]:
    """The order is shuffled, so that a run that is out of time has judged a fair sample."""
    random.Random(0).shuffle(waiting)
    deadline, answers = time.monotonic() + seconds, {}
    with multiprocessing.get_context("fork").Pool(jobs) as pool, suppress(multiprocessing.TimeoutError):
        arriving = pool.imap_unordered(judge, waiting)
        for _ in waiting:
            answer = arriving.next(max(deadline - time.monotonic(), 0))
            answers[answer.name] = answer
    return answers


def _judge(folder: Path, record: Record) -> Answer:
    product = record.product
    operands, out = corpus.load(folder, record)
    is_close = _is_close(operands, out)
    try:
        found = gemmrepro.check(**operands.tensors(), **operands.settings(), out=out, allow=product.allow)
    except Exception as error:
        return Answer(product.name, is_close, "error", repr(error))
    return Answer(product.name, is_close, found.verdict, found.cause, bool(found.permitted), found.replay is not None)


def _is_close(operands: Operands, out: Array) -> bool:
    """With the default tolerances, against the best reference that there is: the exact product, rounded once."""
    values = exact(operands)
    reference = values.astype(out.dtype) if np.iscomplexobj(values) else round_to(values, out.dtype)
    try:
        torch.testing.assert_close(to_tensor(out), to_tensor(reference), equal_nan=True)
    except AssertionError:
        return False
    return True
