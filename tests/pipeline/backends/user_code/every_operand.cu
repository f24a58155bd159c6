// The whole operation in fp64, with every operand looked up by name. A C++ compiler makes it run on the CPU.
#include <cmath>

using gemmrepro::Call;
using gemmrepro::Format;

__host__ __device__ double element(const void* data, Format format, int64_t index) {
    if (format == Format::fp32) return static_cast<const float*>(data)[index];
    if (format == Format::int32) return static_cast<const int32_t*>(data)[index];
    if (format == Format::int8 || format == Format::int4) return static_cast<const int8_t*>(data)[index];
    return format == Format::uint8 || format == Format::uint4 ? static_cast<const uint8_t*>(data)[index] : NAN;
}

// A tensor, a number, or neither.
struct Value {
    gemmrepro::NamedTensor tensor;
    double number;

    Value(const Call& call, const std::string& name, double neutral)
        : tensor(call.tensor(name)), number(call.number(name, neutral)) {}

    __host__ __device__ double operator()(int64_t p, int64_t i, int64_t j) const {
        return tensor.data ? element(tensor.data, tensor.dtype, tensor.index(p, i, j)) : number;
    }
};

struct Factor {
    gemmrepro::Operand stored;
    Format format;
    Value zero, scale, shift;

    Factor(const Call& call, const std::string& side)
        : stored(side == "a" ? call.a : call.b), format(side == "a" ? call.dtype : call.b_dtype),
          zero(call, "zero_" + side, 0), scale(call, "scale_" + side, 1), shift(call, "shift_" + side, 0) {}

    __host__ __device__ double operator()(int64_t p, int64_t i, int64_t j) const {
        const int64_t index = p * stored.batch_stride + i * stored.row_stride + j * stored.column_stride;
        return (element(stored.data, format, index) - zero(p, i, j)) * scale(p, i, j) + shift(p, i, j);
    }
};

struct Product {
    Call call;
    Factor a{call, "a"}, b{call, "b"};
    Value c{call, "c", 0}, bias{call, "bias", 0};
    Value alpha{call, "alpha", 1}, beta{call, "beta", 1}, scale_out{call, "scale_out", 1};
    const int32_t* ends = static_cast<const int32_t*>(call.tensor("group_ends").data);
    bool relu = call.activation == std::string("relu");

    __host__ __device__ int64_t size() const {
        return (call.groups_cut == 'k' ? call.groups : call.batch) * call.m * call.n;
    }

    __host__ __device__ void store(int64_t at) const {
        const int64_t i = at / call.n % call.m, j = at % call.n;
        int64_t p = at / call.n / call.m, first = 0, last = call.k;
        if (call.groups_cut == 'k') first = p ? ends[p - 1] : 0, last = ends[p];
        if (call.groups_cut == 'm' || call.groups_cut == 'n') {
            while (p < call.groups && ends[p] <= (call.groups_cut == 'm' ? i : j)) ++p;
            if (p == call.groups) return;
        }
        double sum = 0;
        for (int64_t l = first; l < last; ++l) sum += a(p, i, l) * b(p, l, j);
        const double x = alpha(p, i, j) * sum + beta(p, i, j) * c(p, i, j) + bias(p, i, j);
        static_cast<float*>(call.out)[at] = scale_out(p, i, j) * (relu && x <= 0 ? 0 : x);
    }
};

#ifdef __CUDACC__
__global__ void compute(Product product) { product.store(blockIdx.x); }
#endif

void launch(const Call& call) {
    if (call.out_dtype != Format::fp32) throw gemmrepro::Unsupported("fp32 outputs only");
    const Product product{call};
#ifdef __CUDACC__
    compute<<<product.size(), 1, 0, call.stream>>>(product);
#else
    for (int64_t at = 0; at < product.size(); ++at) product.store(at);
#endif
}
