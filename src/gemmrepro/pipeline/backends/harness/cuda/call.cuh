// One product, as a backend or a user's CUDA file gets it.
//: if worker
// Public: fields may be added at the end, never changed. job.cuh explains the lines that start with `//:`.
//: end
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>

namespace gemmrepro {

enum class Format {
    fp64, fp32, fp16, bf16, e4m3, e5m2, int8, uint8, int16, int32, int64, complex64, complex128, e2m1,
    //: if named
    e4m3fnuz, e5m2fnuz, e4m3b11fnuz, e4m3ieee, e3m4, e8m0, e3m2, e2m3, int2, uint2, int4, uint4,
    //: end
};

// Element (i, j) of batch p is at data[p * batch_stride + i * row_stride + j * column_stride].
struct Operand {
    const void* data;
    int64_t batch_stride, row_stride, column_stride;
    bool row_major;
};
//: if named

// An operand beside a and b. A format of under eight bits takes a byte for each element, and lies in its low bits.
struct NamedTensor {
    const void* data;  // null if the product has no such tensor
    Format dtype;
    int64_t batch_stride, row_stride, column_stride;  // 0 along an axis that has one value for all
    int64_t block_rows, block_columns;                // how many rows and columns share one value

    // Where to find the value that goes with element (i, j) of batch or group p. That is an element of a for
    // scale_a, zero_a and shift_a, of b likewise, and of the product for the rest.
    __host__ __device__ int64_t index(int64_t p, int64_t i, int64_t j) const {
        return p * batch_stride + i / block_rows * row_stride + j / block_columns * column_stride;
    }
};

struct NamedOperands {
    std::map<std::string, NamedTensor> tensors;
    std::map<std::string, double> numbers;
};
//: end

// out = scale_out * activation(alpha * A @ B + beta * c + bias), where A = (a - zero_a) * scale_a + shift_a, and B
// likewise. The operands are in device memory.
struct Call {
    int64_t m, n, k, batch;  // batch is 1 for plain matrices
    Format dtype, out_dtype;
    Operand a, b;      // m x k of dtype, and k x n of b_dtype
    void* out;         // batch x m x n, dense and row-major, of out_dtype
    const void* c;     // like out, or null
    const void* bias;  // n of out_dtype, or null
    double alpha, beta, scale_a, scale_b, scale_out;  // 1 for one that is a tensor
    void* workspace;
    size_t workspace_bytes;
    cudaStream_t stream;
    Format b_dtype;
    const char* activation;  // its name, in host memory; empty for none
    //: if named
    int64_t groups;      // the length of the tensor group_ends, or 0. The batch strides then lead from group to group
    char groups_cut;     // 'm', 'n' or 'k'; or 0
    const NamedOperands* named;  // in host memory, so look operands up in `launch` and pass them on to the kernel

    // Any operand by its name. A c or bias of another form than above is given only in this way.
    NamedTensor tensor(const std::string& name) const {
        return named->tensors.count(name) ? named->tensors.at(name) : NamedTensor{nullptr, dtype, 0, 0, 0, 1, 1};
    }
    double number(const std::string& name, double if_absent) const {
        return named->numbers.count(name) ? named->numbers.at(name) : if_absent;
    }
    //: end
};

}  // namespace gemmrepro
