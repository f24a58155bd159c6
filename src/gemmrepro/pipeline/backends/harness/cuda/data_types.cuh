// Our formats in the terms of NVIDIA's libraries.
#pragma once

#include "job.cuh"

namespace gemmrepro {

inline cudaDataType data_type(Format format) {
    static const std::map<Format, cudaDataType> types = {
        {Format::fp64, CUDA_R_64F}, {Format::fp32, CUDA_R_32F}, {Format::fp16, CUDA_R_16F}, {Format::bf16, CUDA_R_16BF},
        //: if int8
        {Format::int8, CUDA_R_8I}, {Format::int32, CUDA_R_32I},
        //: end
        //: if e4m3 or e5m2 or e2m1
        {Format::e4m3, CUDA_R_8F_E4M3}, {Format::e5m2, CUDA_R_8F_E5M2},
        {Format::e2m1, cudaDataType(33)},  // CUDA_R_4F_E2M1, which headers before CUDA 12.8 lack
        //: end
        //: if complex64 or complex128
        {Format::complex64, CUDA_C_32F}, {Format::complex128, CUDA_C_64F},
        //: end
    };
    return types.at(format);
}

}  // namespace gemmrepro
