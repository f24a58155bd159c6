// A product in cuBLASLt's terms.
#pragma once

#include "blas.cuh"
//: if e4m3 or e5m2 or e2m1
#include "cublaslt_scales.cuh"
//: end

namespace gemmrepro::cublaslt {

// Descriptors are allocated by the library, whose release may want more room for them than these headers give.
using Layout = std::shared_ptr<cublasLtMatrixLayoutOpaque_t>;

struct Descriptors {
    cublasLtHandle_t handle;
    Arithmetic types;
    std::shared_ptr<cublasLtMatmulDescOpaque_t> matmul;
    Layout a, b, c, d;
    cudaDataType a_type, b_type, c_type;
    const void *a_data, *b_data;
};

// Both orders describe the same bytes: `lines` lines of `length` elements.
inline Layout layout(const Job& job, cudaDataType type, const Operand& matrix, int64_t rows, int64_t columns) {
    const int64_t lines = matrix.row_major ? rows : columns, length = matrix.row_major ? columns : rows;
    const bool row_order = job.text("order") == "row";
    cublasLtMatrixLayout_t layout;
    check(cublasLtMatrixLayoutCreate(&layout, type, row_order ? lines : length, row_order ? length : lines,
                                     leading(matrix)),
          "cublasLtMatrixLayoutCreate");
    auto set = [&](cublasLtMatrixLayoutAttribute_t attribute, auto value) {
        check(cublasLtMatrixLayoutSetAttribute(layout, attribute, &value, sizeof value), "describing a matrix");
    };
    if (row_order) set(CUBLASLT_MATRIX_LAYOUT_ORDER, CUBLASLT_ORDER_ROW);
    //: if batch
    if (job.has("batch")) {
        set(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, int32_t(job.batch));
        set(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, matrix.batch_stride);
    }
    //: end
    return {layout, cublasLtMatrixLayoutDestroy};
}

//: if bias or activation
inline cublasLtEpilogue_t epilogue(const Job& job) {
    const std::string activation = job.activation;
    if (activation == "relu") return job.bias ? CUBLASLT_EPILOGUE_RELU_BIAS : CUBLASLT_EPILOGUE_RELU;
    if (activation == "gelu-tanh") return job.bias ? CUBLASLT_EPILOGUE_GELU_BIAS : CUBLASLT_EPILOGUE_GELU;
    return job.bias ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT;
}

//: end
inline Descriptors describe(const Job& job) {
    static cublasLtHandle_t handle;
    if (!handle) check(cublasLtCreate(&handle), "cublasLtCreate");
    Descriptors call{handle, arithmetic(job)};
    cublasLtMatmulDesc_t matmul;
    check(cublasLtMatmulDescCreate(&matmul, call.types.compute, call.types.scale), "cublasLtMatmulDescCreate");
    call.matmul.reset(matmul, cublasLtMatmulDescDestroy);
    auto set = [&](cublasLtMatmulDescAttributes_t attribute, auto value) {
        check(cublasLtMatmulDescSetAttribute(matmul, attribute, &value, sizeof value), "describing the product");
    };

    const bool swapped = job.text("order") == "column";  // it then computes the transposed product: its A is our b
    set(CUBLASLT_MATMUL_DESC_TRANSA, operation(swapped ? job.b : job.a));
    set(CUBLASLT_MATMUL_DESC_TRANSB, operation(swapped ? job.a : job.b));
    call.a_type = data_type(job.dtype), call.b_type = data_type(job.b_dtype), call.c_type = data_type(job.out_dtype);
    call.a_data = job.a.data, call.b_data = job.b.data;
    //: if e4m3 or e5m2 or e2m1
    if (takes_scales(job.dtype)) set_scales(job, swapped, set);
    if (takes_scales(job.out_dtype)) call.c_type = CUDA_R_16BF;  // there is no 8-bit C
    //: end
    //: if e2m1
    if (job.dtype == Format::e2m1) {
        call.a_data = two_to_a_byte("packed a", job.a, job.m, job.k);
        call.b_data = two_to_a_byte("packed b", job.b, job.k, job.n);
    }
    //: end
    //: if bias or activation
    set(CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue(job));
    if (job.bias) set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, job.bias);
    //: end

    const Operand out{job.out, job.m * job.n, job.n, 1, true};
    call.a = layout(job, call.a_type, job.a, job.m, job.k);
    call.b = layout(job, call.b_type, job.b, job.k, job.n);
    call.c = layout(job, call.c_type, out, job.m, job.n);
    call.d = layout(job, data_type(job.out_dtype), out, job.m, job.n);
    if (swapped) std::swap(call.a, call.b), std::swap(call.a_type, call.b_type), std::swap(call.a_data, call.b_data);
    return call;
}

}  // namespace gemmrepro::cublaslt
