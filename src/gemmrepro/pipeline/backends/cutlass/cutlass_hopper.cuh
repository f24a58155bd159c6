// The call of a CUTLASS 3 kernel for Hopper, which loads by TMA and has specialised warps. It is made by the
// collective builders. `P` is a struct of the kernel's parameters, generated from the case.
#pragma once

#include <cute/tensor.hpp>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/device/gemm_universal_adapter.h>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

#include "cutlass_common.cuh"

// Without this the kernel compiles, but only prints an error and leaves its output untouched.
#if __CUDA_ARCH__ == 900 && !defined(__CUDA_ARCH_FEAT_SM90_ALL)
#error "this kernel needs -gencode=arch=compute_90a,code=sm_90a"
#endif

namespace gemmrepro::cutlass_hopper {

template <class P>
struct Kernel {
    using In = typename P::In;
    using Out = typename P::Out;
    using RowMajor = cutlass::layout::RowMajor;
    static constexpr int in_alignment = 16 / sizeof(In), out_alignment = 16 / sizeof(Out);  // TMA moves 16 bytes

    using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
        cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, typename P::Block, typename P::Cluster,
        cutlass::epilogue::collective::EpilogueTileAuto, typename P::Accumulator, typename P::Scalar, Out, RowMajor,
        out_alignment, Out, RowMajor, out_alignment, typename P::EpilogueSchedule, typename P::Fusion>::CollectiveOp;
    // By default, as many stages as fit in the shared memory that the epilogue leaves.
    static constexpr int epilogue_bytes = sizeof(typename Epilogue::SharedStorage);
    using Stages = std::conditional_t<P::stages == 0, cutlass::gemm::collective::StageCountAutoCarveout<epilogue_bytes>,
                                      cutlass::gemm::collective::StageCount<P::stages>>;
    using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
        cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, In, typename P::LayoutA, in_alignment, In,
        typename P::LayoutB, in_alignment, typename P::Accumulator, typename P::Block, typename P::Cluster, Stages,
        typename P::Schedule>::CollectiveOp;
    using Universal = cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, Mainloop, Epilogue>;
    using Gemm = cutlass::gemm::device::GemmUniversalAdapter<Universal>;

    // Of a matrix's three strides, the first or the second is a constant 1 in its type.
    template <class Stride>
    static Stride strides(int64_t leading) {
        Stride stride{};  // batches are launched one by one, so the third stays 0
        constexpr bool first_is_one = cute::is_static_v<std::decay_t<decltype(cute::get<0>(stride))>>;
        cute::get<first_is_one ? 1 : 0>(stride) = leading;
        return stride;
    }

    static typename Gemm::Arguments arguments(const Job& job, int64_t batch) {
        const int64_t size = job.m * job.n;
        const auto dense = strides<typename Universal::StrideD>(job.n);
        const Out* c = job.c ? static_cast<const Out*>(job.c) + batch * size : nullptr;
        typename Gemm::Arguments arguments{cutlass::gemm::GemmUniversalMode::kGemm,
                                           {int(job.m), int(job.n), int(job.k), 1},
                                           {static_cast<const In*>(job.a.data) + batch * job.a.batch_stride,
                                            strides<typename Universal::StrideA>(leading(job.a)),
                                            static_cast<const In*>(job.b.data) + batch * job.b.batch_stride,
                                            strides<typename Universal::StrideB>(leading(job.b))},
                                           {{}, c, dense, static_cast<Out*>(job.out) + batch * size, dense}};
        arguments.epilogue.thread.alpha = job.alpha * job.scale_a * job.scale_b;
        arguments.epilogue.thread.beta = job.beta;
        //: if bias
        if constexpr (P::Fusion::IsPerColBiasSupported)
            arguments.epilogue.thread.bias_ptr = static_cast<const Out*>(job.bias);
        //: end
        arguments.hw_info.sm_count = ask_gpu(cudaDevAttrMultiProcessorCount);
        return arguments;
    }
};

template <class P>
Launch prepare(Job& job) {
    using K = Kernel<P>;
    if (gpu_architecture() != 90) throw Unsupported("`arch: sm90` runs on Hopper alone");
    if (job.k == 0) throw Unsupported("TMA cannot describe a matrix with no elements");
    if (!inputs_are_aligned<typename K::In>(job, K::in_alignment) || job.n % K::out_alignment)
        throw Unsupported("TMA needs sizes, strides and offsets that are multiples of 16 bytes");
    require_shared_memory(K::Universal::SharedStorageSize);
    if (K::Gemm::can_implement(K::arguments(job, 0)) != cutlass::Status::kSuccess)
        throw Unsupported("CUTLASS's can_implement refuses this problem");
    job.reserve_workspace(K::Gemm::get_workspace_size(K::arguments(job, 0)));
    //: if worker
    const typename P::Block block;
    const int rows = cute::get<0>(block), columns = cute::get<1>(block), depth = cute::get<2>(block);
    job.algorithm.text("tile", std::to_string(rows) + "x" + std::to_string(columns))
        .text("stages", std::to_string(depth) + "x" + std::to_string(K::Mainloop::DispatchPolicy::Stages))
        .integer("split_k", 1)
        .text("reduction", "none")
        .integer("workspace", job.workspace_bytes);
    //: end
    return [&job] {
        for (int64_t batch = 0; batch < job.batch; ++batch) {
            typename K::Gemm gemm;
            check(gemm.initialize(K::arguments(job, batch), job.workspace, job.stream));
            check(gemm.run(job.stream));
        }
    };
}

}  // namespace gemmrepro::cutlass_hopper
