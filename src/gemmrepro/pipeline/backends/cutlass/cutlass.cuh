// The call of a CUTLASS `device::Gemm`. `P` is a struct of the kernel's parameters, generated from the case.
#pragma once

#include <cutlass/epilogue/thread/linear_combination.h>
#include <cutlass/gemm/device/gemm.h>
//: if split_k
#include <cutlass/gemm/device/gemm_splitk_parallel.h>
//: end

#include "cutlass_common.cuh"

namespace gemmrepro::cutlass_gemm {

template <class P, int alignment, int stages>
struct Kernels {
    using In = typename P::In;
    using Out = typename P::Out;
    using Accumulator = typename P::Accumulator;
    using Scalar = typename P::Scalar;
    using Block = typename P::Block;
    using RowMajor = cutlass::layout::RowMajor;

    // The SIMT epilogue stores one element at a time.
    static constexpr bool simt = std::is_same_v<typename P::OpClass, cutlass::arch::OpClassSimt>;
    static constexpr int vector = simt ? 1 : std::min<int>(alignment, 16 / sizeof(Out));

    template <int count>
    using Epilogue = cutlass::epilogue::thread::LinearCombination<Out, count, Accumulator, Scalar, P::scale_type>;
    using Serial = cutlass::gemm::device::Gemm<
        In, typename P::LayoutA, In, typename P::LayoutB, Out, RowMajor, Accumulator, typename P::OpClass,
        typename P::Arch, Block, typename P::Warp, typename P::Instruction, Epilogue<vector>, typename P::Swizzle,
        stages, alignment, alignment, true, typename P::Operator>;
    //: if split_k
    static constexpr int partial_vector = std::min<int>(vector, 16 / sizeof(Accumulator));
    using Parallel = cutlass::gemm::device::GemmSplitKParallel<
        In, typename P::LayoutA, In, typename P::LayoutB, Out, RowMajor, Accumulator, typename P::OpClass,
        typename P::Arch, Block, typename P::Warp, typename P::Instruction, Epilogue<partial_vector>,
        cutlass::epilogue::thread::Convert<Accumulator, partial_vector, Accumulator>,
        cutlass::reduction::thread::ReduceAdd<Accumulator, Accumulator, partial_vector>,
        cutlass::gemm::threadblock::GemmSplitKHorizontalThreadblockSwizzle, stages, alignment, alignment,
        typename P::Operator>;
    //: end

    static bool fit(const Job& job) { return inputs_are_aligned<In>(job, alignment) && job.n % vector == 0; }

    template <class Gemm>
    static typename Gemm::Arguments arguments(const Job& job, int64_t batch, int slices) {
        Out* out = static_cast<Out*>(job.out) + batch * job.m * job.n;
        cutlass::TensorRef<const Out, RowMajor> source(out, job.n);
        //: if c
        if (job.c) source.reset(static_cast<const Out*>(job.c) + batch * job.m * job.n);
        //: end
        //: if bias
        if (job.bias) source.reset(static_cast<const Out*>(job.bias), RowMajor(0));  // a c whose rows lie in one place
        //: end
        return {{int(job.m), int(job.n), int(job.k)},
                {static_cast<const In*>(job.a.data) + batch * job.a.batch_stride, leading(job.a)},
                {static_cast<const In*>(job.b.data) + batch * job.b.batch_stride, leading(job.b)},
                source,
                {out, job.n},
                {Scalar(job.alpha * job.scale_a * job.scale_b), Scalar(job.bias ? 1 : job.beta)},
                slices};
    }

    template <class Gemm>
    static Launch prepare_as(Job& job, int slices) {
        require_shared_memory(sizeof(typename Gemm::GemmKernel::SharedStorage));
        job.reserve_workspace(Gemm::get_workspace_size(arguments<Gemm>(job, 0, slices)));
        //: if worker
        job.algorithm.text("tile", std::to_string(Block::kM) + "x" + std::to_string(Block::kN))
            .text("stages", std::to_string(Block::kK) + "x" + std::to_string(stages))
            .integer("split_k", slices)
            .text("reduction", slices == 1 ? "none" : std::is_same_v<Gemm, Serial> ? "in-place" : "compute-type")
            .integer("workspace", job.workspace_bytes);
        //: end
        return [&job, slices] {
            for (int64_t batch = 0; batch < job.batch; ++batch) {
                Gemm gemm;
                check(gemm.initialize(arguments<Gemm>(job, batch, slices), job.workspace));
                check(gemm.run(job.stream));
            }
        };
    }

    static Launch prepare(Job& job) {
        //: if split_k
        if (const int slices = job.integer("split_k")) {  // chosen at run time, so its variants share an executable
            const int steps = (job.k + Block::kK - 1) / Block::kK;
            const bool serial = job.text("reduction") == "serial";
            if (slices > steps || (serial && (slices - 1) * ((steps + slices - 1) / slices) >= steps))
                throw Unsupported("K is too short for " + std::to_string(slices) + " slices: one would be empty");
            return serial ? prepare_as<Serial>(job, slices) : prepare_as<Parallel>(job, slices);
        }
        //: end
        return prepare_as<Serial>(job, 1);
    }
};

template <class P>
Launch prepare(Job& job) {
    if (gpu_architecture() < P::Arch::kMinComputeCapability)
        throw Unsupported("the GPU is older than the kernel's `arch`");
    //: if e4m3 or e5m2
    if ((job.dtype == Format::e4m3 || job.dtype == Format::e5m2) && CUDART_VERSION < 12040)
        throw Unsupported("CUTLASS's fp8 kernels need CUDA 12.4 or later");
    //: end
    using Preferred = Kernels<P, P::preferred_alignment, P::preferred_stages>;
    using Fallback = Kernels<P, P::fallback_alignment, P::fallback_stages>;
    if (Preferred::fit(job)) return Preferred::prepare(job);
    if (Fallback::fit(job)) return Fallback::prepare(job);
    throw Unsupported("sizes, strides and offsets must be multiples of the alignment, " +
                      std::to_string(P::fallback_alignment));
}

}  // namespace gemmrepro::cutlass_gemm
