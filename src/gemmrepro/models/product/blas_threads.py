"""Keeps NumPy's threads out of the way of PyTorch's.

Each library has its own, and they spin for milliseconds after a call. A model on a CPU and the judge take turns
hundreds of times a second, so each would wait for cores that the other holds. A capture would take three times as long.
"""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from typing import Any

from gemmrepro.models.seen import SeenProduct, shape_of

_WORTH_THREADS = 2**30  # terms, which one core adds in about the time for which the threads spin
_lock = threading.Lock()  # the limit is the whole process's, and two that overlapped would restore the wrong one


@contextmanager
def blas_threads_for(seen: SeenProduct) -> Iterator[None]:
    libraries = _libraries() if seen.out.is_cpu and math.prod(shape_of(seen)) < _WORTH_THREADS else None
    if libraries is None:
        yield
        return
    with _lock, libraries.limit(limits=1, user_api="blas"):
        yield


@cache
def _libraries() -> Any:
    """None in the light install, which has no threadpoolctl."""
    if not find_spec("threadpoolctl"):
        return None
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()
