"""What a worker is told of a product. pipeline/runner/worker.py describes the protocol.

An operand that is one number is `NAME=0.5`, and `numbers` lists those that the problem has. One that is a tensor has
`NAME.dtype` and `NAME.shape`, and `tensors` lists those.
"""

from gemmrepro.products.call import Problem
from gemmrepro.products.operands import SIDES


def request_fields(problem: Problem) -> dict[str, object]:
    fields: dict[str, object] = {
        "m": problem.m,
        "n": problem.n,
        "k": problem.k,
        "batch": problem.batch,
        "dtype": problem.dtype,
        "out_dtype": problem.out_dtype,
        "out.shape": problem.out_shape,
        "two_of_four": 1 if problem.two_of_four else None,
        "groups_cut": problem.groups_cut,
        "alpha": problem.alpha,
        "beta": problem.beta,
        "numbers": sorted(problem.numbers),
        "tensors": problem.tensor_names,
        "settings": list(problem.settings()),
    }
    fields |= problem.numbers | problem.settings()
    for name in problem.tensor_names:
        fields |= {f"{name}.dtype": problem.format_of(name), f"{name}.shape": problem.shape_of(name)}
    for name, extra in problem.extras.items():
        fields[f"{name}.per"] = extra.per
    for name in SIDES:
        storage = problem.storage_of(name)
        batch_stride, row_stride, column_stride = storage.strides(*problem.shape_of(name)[-2:])
        fields |= {
            f"{name}.batch_stride": 0 if name == "b" and problem.shared_b else batch_stride,
            f"{name}.row_stride": row_stride,
            f"{name}.column_stride": column_stride,
            f"{name}.offset": storage.offset,
            f"{name}.layout": storage.layout,
        }
    return {name: value for name, value in fields.items() if value is not None}
