// The call of a user's CUDA file.
#pragma once

//: if worker
#if __has_include(<cutlass/version.h>) && defined(__CUDACC_RELAXED_CONSTEXPR__)
#include <cutlass/version.h>  // for the record of what was loaded
#endif

#include "request.cuh"
//: end
#include "job.cuh"

void launch(const gemmrepro::Call& call);  // comes last, so that its file's macros reach nothing of ours

namespace gemmrepro::user {

inline Launch prepare(Job& job) {
    //: if worker
    forget_inputs();  // the code may write to them
    inputs_are_checked = true;
    //: end
    return [&job] { ::launch(job); };
}

}  // namespace gemmrepro::user
