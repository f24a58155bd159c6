// A plain fp32 product, with faults to order.
#include <stdexcept>

__global__ void product(gemmrepro::Call call) {
    const int64_t row = blockIdx.x, column = threadIdx.x;
    const float *a = static_cast<const float*>(call.a.data), *b = static_cast<const float*>(call.b.data);
    float* out = static_cast<float*>(call.out);
    float sum = 0;
    for (int64_t k = 0; k < call.k; ++k)
        sum += a[row * call.a.row_stride + k * call.a.column_stride] *
               b[k * call.b.row_stride + column * call.b.column_stride];
    // The length of K selects a fault, so that one executable shows them all.
    if (call.k == 101) out[call.m * call.n] = 0;
    if (call.k == 102) out[int64_t(1) << 40] = 0;
    if (call.k == 103)
        for (long long start = clock64(); clock64() - start < 20'000'000'000;) {
        }
    if (call.k == 104) sum += *static_cast<float*>(call.workspace);
    if (call.k == 105) const_cast<float*>(b)[-1] = 0;
    out[row * call.n + column] = sum;
}

void launch(const gemmrepro::Call& call) {
    if (call.k == 107) throw std::runtime_error("a fault on the host");
    if (call.k == 108) throw std::invalid_argument("not for this kernel");
    product<<<call.m, call.n, 0, call.stream>>>(call);
    if (call.k == 106) cudaMemsetAsync(const_cast<void*>(call.a.data), 0x55, 3, call.stream);
}

int main() { return 1; }
