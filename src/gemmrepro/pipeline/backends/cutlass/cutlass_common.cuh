// What the calls of CUTLASS's two interfaces share.
#pragma once

#include <cutlass/cutlass.h>
#include <cutlass/version.h>

#include "job.cuh"

namespace gemmrepro {

inline void check(cutlass::Status status) {
    if (status == cutlass::Status::kErrorInternal) check(cudaGetLastError(), "launching CUTLASS's kernel");
    if (status == cutlass::Status::kErrorInvalidProblem || status == cutlass::Status::kErrorMisalignedOperand)
        throw std::invalid_argument(cutlassGetStatusString(status));
    if (status != cutlass::Status::kSuccess) throw std::runtime_error(cutlassGetStatusString(status));
}

inline int ask_gpu(cudaDeviceAttr attribute) {
    int value;
    check(cudaDeviceGetAttribute(&value, attribute, 0), "asking the GPU");
    return value;
}

// As in sm_90.
inline int gpu_architecture() {
    return 10 * ask_gpu(cudaDevAttrComputeCapabilityMajor) + ask_gpu(cudaDevAttrComputeCapabilityMinor);
}

inline void require_shared_memory(size_t bytes) {
    if (bytes > size_t(ask_gpu(cudaDevAttrMaxSharedMemoryPerBlockOptin)))
        throw Unsupported("this block and these stages need more shared memory than the GPU has");
}

// Whether `a` and `b` can be loaded so many elements at a time.
template <class In>
bool inputs_are_aligned(const Job& job, int alignment) {
    auto aligned = [&](const Operand& operand, int64_t rows, int64_t columns) {
        const int64_t first = uintptr_t(operand.data) / sizeof(In), length = operand.row_major ? columns : rows;
        return (first | length | leading(operand) | (job.batch > 1 ? operand.batch_stride : 0)) % alignment == 0;
    };
    return aligned(job.a, job.m, job.k) && aligned(job.b, job.k, job.n);
}

}  // namespace gemmrepro
