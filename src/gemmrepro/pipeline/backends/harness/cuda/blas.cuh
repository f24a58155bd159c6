// What cuBLAS and cuBLASLt share: statuses, compute types and scalars.
#pragma once

#include <cublasLt.h>

#include <cstring>

#include "data_types.cuh"

namespace gemmrepro {

inline void check(cublasStatus_t status, const std::string& what) {
    if (status == CUBLAS_STATUS_SUCCESS) return;
    const std::string message = what + " returned " + cublasLtGetStatusName(status);
    if (status == CUBLAS_STATUS_NOT_SUPPORTED || status == CUBLAS_STATUS_ARCH_MISMATCH) throw Unsupported(message);
    if (status == CUBLAS_STATUS_INVALID_VALUE) throw std::invalid_argument(message);
    throw std::runtime_error(message);
}

inline cublasOperation_t operation(const Operand& operand) { return operand.row_major ? CUBLAS_OP_N : CUBLAS_OP_T; }

// The compute type, and alpha and beta in the scale type that goes with it.
struct Arithmetic {
    cublasComputeType_t compute;
    cudaDataType scale;
    alignas(16) char alpha[16], beta[16];

    template <class T>
    Arithmetic(cublasComputeType_t compute, cudaDataType scale, T a, T b) : compute(compute), scale(scale) {
        memcpy(alpha, &a, sizeof a);
        memcpy(beta, &b, sizeof b);
    }
};

//: if complex64 or complex128
// A complex alpha or beta comes as a tensor, and a real one as a number.
template <class Complex>
Complex complex_scalar(const Job& job, const char* name, double real) {
    Complex value{};
    value.x = real;
    if (const void* given = job.tensor(name).data) value = download<Complex>(given, 1)[0];
    return value;
}

//: end
inline Arithmetic arithmetic(const Job& job) {
    const bool pedantic = job.text("math") == "pedantic";
    const float alpha = job.alpha, beta = job.beta;
    //: if fp64 or complex128
    const auto in_fp64 = pedantic ? CUBLAS_COMPUTE_64F_PEDANTIC : CUBLAS_COMPUTE_64F;
    if (job.dtype == Format::fp64) return {in_fp64, CUDA_R_64F, job.alpha, job.beta};
    //: end
    //: if complex128
    if (job.dtype == Format::complex128)
        return {in_fp64, CUDA_C_64F, complex_scalar<double2>(job, "alpha", job.alpha),
                complex_scalar<double2>(job, "beta", job.beta)};
    //: end
    //: if int8
    const auto in_int32 = pedantic ? CUBLAS_COMPUTE_32I_PEDANTIC : CUBLAS_COMPUTE_32I;
    if (job.out_dtype == Format::int32) return {in_int32, CUDA_R_32I, int32_t(job.alpha), int32_t(job.beta)};
    if (job.out_dtype == Format::int8) return {in_int32, CUDA_R_32F, alpha, beta};
    //: end
    //: if accumulator
    const auto in_fp16 = pedantic ? CUBLAS_COMPUTE_16F_PEDANTIC : CUBLAS_COMPUTE_16F;
    if (job.text("accumulator") == "fp16") return {in_fp16, CUDA_R_16F, __float2half(alpha), __float2half(beta)};
    //: end
    const bool tf32 = job.text("math") == "tf32" && (job.dtype == Format::fp32 || job.dtype == Format::complex64);
    const auto in_fp32 = tf32       ? CUBLAS_COMPUTE_32F_FAST_TF32
                         : pedantic ? CUBLAS_COMPUTE_32F_PEDANTIC
                                    : CUBLAS_COMPUTE_32F;
    //: if complex64
    if (job.dtype == Format::complex64)
        return {in_fp32, CUDA_C_32F, complex_scalar<float2>(job, "alpha", alpha),
                complex_scalar<float2>(job, "beta", beta)};
    //: end
    return {in_fp32, CUDA_R_32F, alpha, beta};
}
//: if worker or forced

// This algorithm accepts and logs any reduction scheme, but was seen on an H100 to keep fp32 partials all the same.
constexpr int nvjet = 66;
//: end

}  // namespace gemmrepro
