import triton
import triton.language as tl


@triton.jit
def product(a, b, out, n, k, a_row, a_column, b_row, b_column, block: tl.constexpr):
    row, column, ks = tl.program_id(0), tl.program_id(1), tl.arange(0, block)
    x = tl.load(a + row * a_row + ks * a_column, ks < k, 0)
    y = tl.load(b + ks * b_row + column * b_column, ks < k, 0)
    tl.store(out + row * n + column, tl.sum(x * y))


def matmul(a, b, out):
    product[tuple(out.shape)](a, b, out, b.shape[1], len(b), *a.stride(), *b.stride(), triton.next_power_of_2(len(b)))
