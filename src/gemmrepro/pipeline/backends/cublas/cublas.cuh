// The call of classic cuBLAS.
#pragma once

#include <cublas_v2.h>

#include "blas.cuh"

namespace gemmrepro::cublas {

inline cublasHandle_t configured_handle(const Job& job) {
    static cublasHandle_t handle;
    if (!handle) check(cublasCreate(&handle), "cublasCreate");
    const std::map<std::string, int> modes = {{"default", CUBLAS_DEFAULT_MATH}, {"tensor-op", CUBLAS_TENSOR_OP_MATH},
                                              {"tf32", CUBLAS_TF32_TENSOR_OP_MATH}, {"pedantic", CUBLAS_PEDANTIC_MATH}};
    int mode = modes.at(job.text("math"));
    if (!job.integer("reduced_precision_reduction")) mode |= CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
    check(cublasSetMathMode(handle, cublasMath_t(mode)), "cublasSetMathMode");
    check(cublasSetStream(handle, job.stream), "cublasSetStream");  // also goes back to the default workspace pool
    //: if workspace
    if (job.has("workspace")) {
        void* workspace = job.workspace ? job.workspace : allocate("workspace", 0);  // a null one would mean the pool
        check(cublasSetWorkspace(handle, workspace, job.workspace_bytes), "cublasSetWorkspace");
    }
    //: end
    return handle;
}

// cuBLAS is column-major, so it is asked for the transposed product: b comes first.
inline Launch prepare(Job& job) {
    const cublasHandle_t handle = configured_handle(job);
    const Arithmetic types = arithmetic(job);
    const cudaDataType in = data_type(job.dtype), out = data_type(job.out_dtype);
    const auto algorithm = job.text("math") == "tensor-op" ? CUBLAS_GEMM_DEFAULT_TENSOR_OP : CUBLAS_GEMM_DEFAULT;
    const Operand a = job.a, b = job.b;
    //: if c
    copy_c_to_out(job);
    //: end
    //: if batch
    if (job.has("batch"))
        return [=, &job] {
            check(cublasGemmStridedBatchedEx(handle, operation(b), operation(a), job.n, job.m, job.k, types.alpha,
                                             b.data, in, leading(b), b.batch_stride, a.data, in, leading(a),
                                             a.batch_stride, types.beta, job.out, out, job.n, job.m * job.n, job.batch,
                                             types.compute, algorithm),
                  "cublasGemmStridedBatchedEx");
        };
    //: end
    return [=, &job] {
        check(cublasGemmEx(handle, operation(b), operation(a), job.n, job.m, job.k, types.alpha, b.data, in, leading(b),
                           a.data, in, leading(a), types.beta, job.out, out, job.n, types.compute, algorithm),
              "cublasGemmEx");
    };
}

}  // namespace gemmrepro::cublas
