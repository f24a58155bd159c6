"""The campaign: how often does the judge fail a healthy output, and how often does it pass a faulty one?

python benchmarks/campaign collect CORPUS --seed 7 --cutlass-include DIR   beside a GPU; needs torch, triton and nvcc
python benchmarks/campaign collect CORPUS --families numpy torch-cpu
python benchmarks/campaign judge CORPUS                                    on any CPU; needs torch
python benchmarks/campaign collect-fused CORPUS --seed 7                   attention, norms and other fused kernels
python benchmarks/campaign judge-fused CORPUS
"""

import argparse
import os
import re
import sys
from functools import partial
from pathlib import Path

# There is a process for each core. NumPy's BLAS reads this when it is imported.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import corpus
import drawing

from gemmrepro.machine import cores


def _require_empty(folder: Path) -> None:
    if (folder / "outputs").exists():
        sys.exit(f"{folder} already holds a corpus")


def _collect(options: argparse.Namespace) -> None:
    import collecting
    import cutlass_calls

    _require_empty(options.corpus)
    library = options.cutlass_library or options.corpus / "cutlass.so"
    if "cutlass" in options.families and not library.exists():
        if not options.cutlass_include:
            sys.exit("give --cutlass-include, or leave cutlass out of --families")
        library.parent.mkdir(parents=True, exist_ok=True)
        cutlass_calls.build(options.cutlass_include, library, options.architecture)
    products = [
        drawing.draw(family, index, options.seed)
        for family in options.families
        for index in range(round(drawing.FAMILIES[family] * options.share))
    ]
    collecting.collect_products(options.corpus, products, options.seconds, library)
    failed = sum(bool(record.failed) for record in corpus.records(options.corpus))
    print(f"{len(products) - failed} of {len(products)} products ran")


def _judge(options: argparse.Namespace) -> None:
    import judging
    import tally

    records = [record for record in corpus.records(options.corpus) if re.search(options.only, str(record.product))]
    if not records:
        sys.exit(f"{options.corpus} has no such products")
    answers = judging.judge_products(options.corpus, records, options.jobs, options.seconds)
    _report(options, tally.summary(records, answers), tally.misses(records, answers))


def _collect_fused(options: argparse.Namespace) -> None:
    import collecting
    from fused import drawing, running

    _require_empty(options.corpus)
    calls = [
        drawing.draw(family, index, options.seed)
        for family, count in drawing.FAMILIES.items()
        for index in range(round(count * options.share))
    ]
    queues = [calls[first :: options.jobs] for first in range(options.jobs)]
    collecting.collect(options.corpus, queues, options.seconds, partial(running.run, options.corpus, options.device))


def _judge_fused(options: argparse.Namespace) -> None:
    from fused import judging
    from judging import judge_all

    records = [record for record in judging.records(options.corpus) if re.search(options.only, str(record.product))]
    waiting = [record for record in records if record.counts]
    answers = judge_all(partial(judging.judge_one, options.corpus), waiting, options.jobs, options.seconds)
    _report(options, judging.summary(records, answers), judging.misses(records, answers))


def _report(options: argparse.Namespace, summary: str, misses: str) -> None:
    folder = options.report or options.corpus
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "summary.md").write_text(summary)
    (folder / "misses.md").write_text(misses)
    print(summary)


parser = argparse.ArgumentParser("campaign", description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
verbs = parser.add_subparsers(required=True)
collect, judge, collect_fused, judge_fused = map(verbs.add_parser, ("collect", "judge", "collect-fused", "judge-fused"))
for verb, function in zip(verbs.choices.values(), (_collect, _judge, _collect_fused, _judge_fused), strict=True):
    verb.add_argument("corpus", type=Path)
    verb.add_argument("--seconds", type=float, default=3600, help="stop then; the summary counts what was left")
    verb.set_defaults(function=function)
for verb in collect, collect_fused:
    verb.add_argument("--seed", type=int, default=1, help="decides all data, shapes and choices")
    verb.add_argument("--share", type=float, default=1, help="of the usual number of calls")
for verb in judge, judge_fused:
    verb.add_argument("--only", default="", help="a regular expression, such as 'cublas.*bf16>.* constant'")
    verb.add_argument("--report", type=Path, help="the folder for summary.md and misses.md; the corpus by default")
for verb in judge, judge_fused, collect_fused:
    verb.add_argument("--jobs", type=int, default=cores(), help="processes; one per core by default")
collect_fused.add_argument("--device", default="cuda", help="a CPU has only some kernels, and needs TRITON_INTERPRET=1")
collect.add_argument("--families", nargs="+", choices=drawing.FAMILIES, default=list(drawing.FAMILIES))
collect.add_argument("--cutlass-include", type=Path, help="cutlass_library/source/include of nvidia-cutlass 4.2.0")
collect.add_argument("--cutlass-library", type=Path, help="where the compiled kernels are kept")
collect.add_argument("--architecture", default="native", help="for nvcc")
arguments = parser.parse_args()
arguments.function(arguments)
