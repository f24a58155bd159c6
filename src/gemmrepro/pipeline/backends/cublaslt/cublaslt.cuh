// The call of cuBLASLt.
#pragma once

#include <optional>

#include "cublaslt_descriptors.cuh"
//: if heuristic or forced
#include "cublaslt_algorithm.cuh"
//: end

namespace gemmrepro::cublaslt {

inline Launch prepare(Job& job) {
    const Descriptors call = describe(job);
    std::optional<cublasLtMatmulAlgo_t> algorithm;  // without one, cublasLtMatmul chooses
    //: if forced
    if (job.has("forced")) algorithm = forced(job, call);
    //: end
    //: if heuristic
    if (job.has("heuristic")) {
        const size_t place = job.has("suggestion") ? job.integer("suggestion") : 1;
        const auto best = suggestions(job, call, job.integer("reduction_mask"), place);
        if (best.empty()) throw Unsupported("cuBLASLt's heuristic offers no algorithm for these settings");
        if (best.size() < place) throw Unsupported("cuBLASLt's heuristic offers too few algorithms for `suggestion`");
        algorithm = best.back();
    }
    //: end
    const void* c = job.c ? job.c : call.c_type == data_type(job.out_dtype) ? job.out : nullptr;
    return [=, &job] {
        check(cublasLtMatmul(call.handle, call.matmul.get(), call.types.alpha, call.a_data, call.a.get(), call.b_data,
                             call.b.get(), call.types.beta, c, call.c.get(), job.out, call.d.get(),
                             algorithm ? &*algorithm : nullptr, job.workspace, job.workspace_bytes, job.stream),
              "cublasLtMatmul");
    };
}

}  // namespace gemmrepro::cublaslt
