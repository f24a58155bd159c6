"""Runs the products. A corpus is a folder of `<family>.jsonl`, one line per product, and of `outputs/<name>.npy`."""

import json
import multiprocessing
import os
import time
import warnings
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import cutlass_calls
import drawing
import inputs
import numpy as np
import torch
import torch_calls
from kernels import KERNELS
from product import Product
from tensors import to_array, to_tensor, torch_type

from gemmrepro.core.formats import Array
from gemmrepro.products.operands import Operands

_TRITON = ("triton", "faulty")
_TRITON_PROCESSES = 10
_CUBLAS_PROCESSES = 3


Run = Callable[[Any], dict[str, Any]]  # makes a product or a fused call, saves its output, and gives its record


def collect_products(corpus: Path, products: list[Product], seconds: float, cutlass: Path) -> None:
    collect(corpus, _queues(products), seconds, partial(_run, corpus, cutlass=cutlass))


def collect(corpus: Path, queues: list[list[Any]], seconds: float, run: Run) -> None:
    """Each queue has a process. A call that kills it is recorded as failed, and a new process takes the rest."""
    (corpus / "outputs").mkdir(parents=True)
    deadline, context, running = time.monotonic() + seconds, multiprocessing.get_context("fork"), {}

    def start(queue: list[Any], done: Any) -> None:
        process = context.Process(target=_work, args=(corpus, queue, done, run), daemon=True)
        process.start()
        running[process.sentinel] = process, queue, done

    for queue in queues:
        start(queue, context.RawValue("i", 0))
    while running and (left := deadline - time.monotonic()) > 0:
        for sentinel in wait(list(running), left):
            _, queue, done = running.pop(sentinel)
            if done.value < len(queue):
                _write(corpus, queue[done.value], {"failed": "it ended its process"})
                done.value += 1
                start(queue, done)
    for process, queue, done in running.values():
        process.kill()
        process.join()
        for product in queue[done.value :]:
            _write(corpus, product, {"failed": "out of time"})


def _queues(products: list[Product]) -> list[list[Product]]:
    """One for each process. All the products of a Triton kernel share one, so that it is compiled once."""
    queues: dict[tuple[str, int], list[Product]] = {}
    for number, product in enumerate(products):
        if product.family in _TRITON:
            key = "triton", list(KERNELS).index(product.call) % _TRITON_PROCESSES
        elif product.family == "cublas":
            key = "cublas", number % _CUBLAS_PROCESSES
        else:
            key = product.family, 0
        queues.setdefault(key, []).append(product)
    return list(queues.values())


def _work(corpus: Path, queue: list[Any], done: Any, run: Run) -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    for product in queue[done.value :]:
        try:
            record = run(product)
        except Exception as error:
            if "CUDA error" in str(error):  # the context may be beyond use
                print(f"{product}: {error}", flush=True)
                os._exit(1)
            record = {"failed": repr(error)[-300:]}
        _write(corpus, product, record)
        done.value += 1


def _write(corpus: Path, product: Any, record: dict[str, Any]) -> None:
    line = json.dumps({"version": 2, "product": asdict(product)} | record) + "\n"
    with (corpus / f"{product.family}.jsonl").open("ab", buffering=0) as file:
        file.write(line.encode())


def _run(corpus: Path, product: Product, cutlass: Path) -> dict[str, Any]:
    operands = inputs.operands(product)
    out = _call(product, operands, cutlass)
    np.save(corpus / "outputs" / product.name, out.reshape(-1).view(np.uint8))
    on_gpu = product.family in drawing.GPU
    record = {
        "inputs_sha256": inputs.sha256(operands),
        "shape": out.shape,
        "device": torch.cuda.get_device_name() if on_gpu else f"CPU ({torch.backends.cpu.get_cpu_capability()})",
        "software": f"numpy {np.__version__}" if product.family == "numpy" else f"torch {torch.__version__}",
    }
    # For a faulty kernel this is its healthy twin. For a healthy one it shows whether the output repeats.
    twin = _call(replace(product, fault=""), operands, cutlass)
    return record | _difference(out, twin)


def _difference(out: Array, twin: Array) -> dict[str, float]:
    """How many elements differ, and the norm of the difference over the twin's. The sign of a zero does not count."""
    out, twin = out.astype(np.complex128), twin.astype(np.complex128)
    differs = (out != twin) & ~(np.isnan(out) & np.isnan(twin))
    distance = np.linalg.norm((out - twin)[differs]) / np.linalg.norm(twin[np.isfinite(twin)])
    return {"changed": int(differs.sum()), "distance": float(distance) if differs.any() else 0.0}


def _call(product: Product, operands: Operands, cutlass: Path) -> Array:
    if product.family == "numpy":
        orders = ["F" if layout == "column" else "C" for layout in product.settings["layouts"]]
        return np.asarray(operands.a, order=orders[0]) @ np.asarray(operands.b, order=orders[1])
    device = "cuda" if product.family in drawing.GPU else "cpu"
    tensors = {name: to_tensor(x).to(device) for name, x in operands.tensors().items()}
    out_dtype = torch_type(product.out_dtype)
    if product.family == "cutlass":
        out = cutlass_calls.call(product, tensors, out_dtype, cutlass)
    elif product.family in _TRITON:
        import triton_calls  # the CPU's families run without Triton

        out = triton_calls.call(product, tensors)
    else:
        out = torch_calls.call(product, tensors, out_dtype)
    return to_array(out)
