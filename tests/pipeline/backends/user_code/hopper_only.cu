// An fp32 product that compiles only where Hopper's own instructions may be used.
__global__ void product(gemmrepro::Call call) {
    asm volatile("wgmma.fence.sync.aligned;");
    const int64_t row = blockIdx.x, column = threadIdx.x;
    if (column >= call.n) return;
    const float* a = static_cast<const float*>(call.a.data) + row * call.a.row_stride;
    const float* b = static_cast<const float*>(call.b.data) + column * call.b.column_stride;
    float sum = 0;
    for (int64_t k = 0; k < call.k; ++k) sum += a[k * call.a.column_stride] * b[k * call.b.row_stride];
    static_cast<float*>(call.out)[row * call.n + column] = sum;
}

void launch(const gemmrepro::Call& call) {
    constexpr int warp_group = 128;
    if (call.n > warp_group) throw gemmrepro::Unsupported("too many columns");
    product<<<call.m, warp_group, 0, call.stream>>>(call);
}
