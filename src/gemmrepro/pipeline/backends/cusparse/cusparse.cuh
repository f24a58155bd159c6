// The call of cuSPARSE, on the non-zeros of `a`.
#pragma once

#include <cusparse.h>

#include <climits>

#include "data_types.cuh"

namespace gemmrepro::cusparse {

inline void check(cusparseStatus_t status, const std::string& what) {
    if (status == CUSPARSE_STATUS_SUCCESS) return;
    std::string message = what + " returned " + cusparseGetErrorName(status);
    if (status == CUSPARSE_STATUS_NOT_SUPPORTED || status == CUSPARSE_STATUS_ARCH_MISMATCH) throw Unsupported(message);
    if (status == CUSPARSE_STATUS_INVALID_VALUE) throw std::invalid_argument(message);
    throw std::runtime_error(message);
}

// Every batch of `a` in CSR form, one after another.
struct Csr {
    std::vector<size_t> starts, counts;  // of each batch's entries
    int *offsets, *columns;
    char* values;

    // `Bits` is an unsigned type as wide as an element.
    template <class Bits>
    void pack(const Job& job) {
        const Bits magnitude = job.dtype == Format::int8 ? Bits(-1) : Bits(-1) >> 1;
        const auto dense = download<Bits>(job.a.data, span(job.a, job.batch, job.m, job.k));
        std::vector<int> all_offsets, all_columns;
        std::vector<Bits> all_values;
        starts.clear(), counts.clear();
        size_t end = 0;
        for (int64_t batch = 0; batch < job.batch; ++batch) {
            const size_t start = end = (end + 15) / 16 * 16;
            all_offsets.push_back(0);
            for (int64_t row = 0; row < job.m; ++row) {
                const Bits* line = dense.data() + batch * job.a.batch_stride + row * job.a.row_stride;
                all_columns.resize(end + job.k), all_values.resize(end + job.k);
                for (int column = 0; column < job.k; ++column) {  // with no branch to mispredict
                    const Bits value = line[column * job.a.column_stride];
                    all_columns[end] = column, all_values[end] = value;
                    end += (value & magnitude) != 0;
                }
                if (end - start > INT_MAX) throw Unsupported("`a` has more than 2^31 - 1 non-zeros");
                all_offsets.push_back(end - start);
            }
            starts.push_back(start), counts.push_back(end - start);
        }
        offsets = upload("offsets", all_offsets);
        columns = upload("columns", all_columns);
        values = reinterpret_cast<char*>(upload("values", all_values));
    }

    void update(const Job& job) {
        //: if worker
        static std::string packed;  // which `a` is held
        if (packed == job.identity_of_a) return;
        packed.clear();
        //: end
        const int bytes = size_of(job.dtype);
        if (bytes == 1) pack<uint8_t>(job);
        if (bytes == 2) pack<uint16_t>(job);
        if (bytes == 4) pack<uint32_t>(job);
        if (bytes == 8) pack<uint64_t>(job);
        //: if worker
        packed = job.identity_of_a;
        //: end
    }
};

// The descriptors of one batch.
struct Product {
    cusparseSpMatDescr_t a = nullptr;
    cusparseDnMatDescr_t b = nullptr, out = nullptr;

    void describe(const Job& job, const Csr& csr, int64_t batch) {
        const cudaDataType in = data_type(job.dtype);
        const size_t start = csr.starts[batch], bytes = size_of(job.dtype);
        check(cusparseCreateCsr(&a, job.m, job.k, csr.counts[batch], csr.offsets + batch * (job.m + 1),
                                csr.columns + start, csr.values + start * bytes, CUSPARSE_INDEX_32I, CUSPARSE_INDEX_32I,
                                CUSPARSE_INDEX_BASE_ZERO, in),
              "cusparseCreateCsr");
        char* b_data = (char*)job.b.data + batch * job.b.batch_stride * bytes;
        const cusparseOrder_t order = job.b.row_major ? CUSPARSE_ORDER_ROW : CUSPARSE_ORDER_COL;
        check(cusparseCreateDnMat(&b, job.k, job.n, leading(job.b), b_data, in, order), "cusparseCreateDnMat");
        char* out_data = (char*)job.out + batch * job.m * job.n * size_of(job.out_dtype);
        check(cusparseCreateDnMat(&out, job.m, job.n, job.n, out_data, data_type(job.out_dtype), CUSPARSE_ORDER_ROW),
              "cusparseCreateDnMat");
    }

    ~Product() {
        if (a) cusparseDestroySpMat(a);
        if (b) cusparseDestroyDnMat(b);
        if (out) cusparseDestroyDnMat(out);
    }
};

template <class Scalar>
Launch prepare_as(Job& job, cudaDataType compute) {
    static cusparseHandle_t handle;
    static Csr csr;
    if (!handle) check(cusparseCreate(&handle), "cusparseCreate");
    csr.update(job);
    const cusparseSpMMAlg_t algorithms[] = {CUSPARSE_SPMM_ALG_DEFAULT, CUSPARSE_SPMM_CSR_ALG1, CUSPARSE_SPMM_CSR_ALG2,
                                            CUSPARSE_SPMM_CSR_ALG3};
    const cusparseSpMMAlg_t algorithm = algorithms[job.integer("algorithm")];
    const cusparseOperation_t plain = CUSPARSE_OPERATION_NON_TRANSPOSE;
    const Scalar alpha = job.alpha, beta = job.beta;
    auto products = std::make_shared<std::vector<Product>>(job.batch);
    size_t workspace = 0;
    for (int64_t batch = 0; batch < job.batch; ++batch) {
        Product& each = (*products)[batch];
        each.describe(job, csr, batch);
        size_t bytes;
        check(cusparseSpMM_bufferSize(handle, plain, plain, &alpha, each.a, each.b, &beta, each.out, compute, algorithm,
                                      &bytes),
              "cusparseSpMM_bufferSize");
        workspace = std::max(workspace, bytes);
    }
    job.reserve_workspace(workspace);
    //: if c
    copy_c_to_out(job);
    //: end
    //: if worker
    job.algorithm.integer("workspace", workspace);
    //: end
    return [=, &job] {
        for (const Product& each : *products)
            check(cusparseSpMM(handle, plain, plain, &alpha, each.a, each.b, &beta, each.out, compute, algorithm,
                               job.workspace),
                  "cusparseSpMM");
    };
}

inline Launch prepare(Job& job) {
    if (job.out_dtype == Format::fp64) return prepare_as<double>(job, CUDA_R_64F);
    if (job.out_dtype == Format::int32) return prepare_as<int32_t>(job, CUDA_R_32I);
    return prepare_as<float>(job, CUDA_R_32F);
}

}  // namespace gemmrepro::cusparse
