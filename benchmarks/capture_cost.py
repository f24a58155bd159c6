"""What `capture` and `compare` cost on a language model in bf16, beside one bare pass, and what they say of it.

Usage: python benchmarks/capture_cost.py [MODEL]. It needs `transformers`. MODEL is a name on Hugging Face, or a folder.
"""

import copy
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import gemmrepro

ON_GPU = torch.cuda.is_available()
TEXT = Path(__file__).parents[1] / "LICENSE"
SIZES = [(4, 2048), (4, 1024), (1, 128)] if ON_GPU else [(1, 128)]
BARE_RUNS, LATER_RUNS = 9, 3
Run = Callable[[], object]


def seconds(run: Run) -> float:
    start = time.perf_counter()
    run()
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter() - start


def bytes_written() -> int:
    return int(Path("/proc/self/io").read_text().split("wchar:")[1].split()[0])


def measure(title: str, run: Run, bare: float | None = None, runs: int = LATER_RUNS) -> float:
    """The first run also pays for what is compiled and loaded on first use, so it is left out of the median."""
    first, written = seconds(run), bytes_written()
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    later = statistics.median(seconds(run) for _ in range(runs))
    ratio = f", {later / bare:.1f} times the bare pass (the first took {first:.2f} s)" if bare else ""
    memory = f"; {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB on the GPU" if ON_GPU else ""
    files = (bytes_written() - written) / runs / 2**30
    print(f"  {title}: {later:.3f} s{ratio}{memory}; {files:.1f} GiB of files", flush=True)
    return later


def measure_capture(title: str, run: Run) -> float:
    def captured() -> None:
        with gemmrepro.capture() as recording:
            run()
        answers.add(str(recording))

    print(title)
    answers, bare = set(), measure("bare", run, runs=BARE_RUNS)
    measure("capture", captured, bare)
    print(*(f"    {answer}" for answer in answers), sep="\n")
    return bare


def measure_comparison(title: str, left: Run, right: Run, bare: float) -> None:
    answers = set()
    measure(f"compare {title}", lambda: answers.add(gemmrepro.compare(left, right).summary), bare, runs=1)
    print(*(f"    {answer}" for answer in answers), sep="\n")


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    device = "cuda" if ON_GPU else "cpu"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(device)
    tokens = AutoTokenizer.from_pretrained(name)(TEXT.read_text() * 40, return_tensors="pt").input_ids[0].to(device)
    other = copy.deepcopy(model)
    other.model.layers[1].input_layernorm.variance_epsilon /= 10
    for batch, length in SIZES:
        x = tokens[: batch * length].view(batch, length)
        with torch.inference_mode():
            bare = measure_capture(f"Forward, {batch} x {length} tokens", partial(model, x))
            measure_comparison("with itself", partial(model, x), partial(model, x), bare)
            measure_comparison("with a wrong epsilon", partial(model, x), partial(other, x), bare)

    optimiser, x = torch.optim.AdamW(model.train().parameters(), lr=1e-5), tokens[:256].view(2, 128)

    def training_step() -> None:
        optimiser.zero_grad()
        model(x, labels=x).loss.backward()
        optimiser.step()

    measure_capture("A training step, 2 x 128 tokens", training_step)


if __name__ == "__main__":
    main(*sys.argv[1:])
