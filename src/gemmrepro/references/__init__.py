"""Any function of tensors, held to a reference that is written in PyTorch. Read it in this order.

verdict.py        judges a kernel's outputs. calling.py and outputs.py call both sides. product.py hands on a product
graph.py          the one structure: a reference as nodes. operators.py says what kind of step each operator is
recording.py      makes the graph, with tracing.py, exact_calls.py, memory.py, placeholders.py, rewrites.py and lines.py
playing.py        computes it in fp64, with convolutions.py. axes.py says where pieces.py and windows.py can cut it
simulation.py     the graph of a kernel that rounds where precision.py permits, with roundings.py and luck.py
yardstick.py      what such kernels allow each element, and whether an output (departure.py) keeps to that
screen.py         passes most healthy outputs, with one_kernel.py, and figures.py or on a GPU fused_figures.py
closer_look.py    takes any other, as an inquiry.py for each window, to findings.py, which asks:
    as_written.py, ties.py, special_values.py   whether the reference itself rounds, chooses or overflows so
    narrower.py                                 whether a narrow step accounts for the error
    attempts.py, causes.py                      whether a mistake from changes.py, attention.py or misreadings.py does
    seen_keys.py, patterns.py                   which keys a query saw, or what else the wrong elements hold

call.py, operation.py, request.py, placing.py, source.py, widened.py and inputs.py serve hunts and the pipeline.
"""
