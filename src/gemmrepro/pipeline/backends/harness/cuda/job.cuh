// What a backend's call gets.
//: if worker
// The worker and the reproducer are both built from this file and the backend's own. The worker compiles every line.
// A reproducer leaves out each part like this one whose names its calls do not use (see backends/cuda_source.py),
// so a part must do nothing unless one of its names is used.
//: end
#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <stdexcept>
#include <vector>

#include "call.cuh"
//: if worker
#include "json.cuh"
//: end

namespace gemmrepro {

// The library declined the call. Any other exception is a failure.
struct Unsupported : std::runtime_error {
    using std::runtime_error::runtime_error;
};

inline void check(cudaError_t status, const std::string& what) {
    if (status != cudaSuccess)
        throw std::runtime_error(what + ": " + cudaGetErrorString(status) + " (" + cudaGetErrorName(status) + ")");
}

// Device memory, which lasts until the same name is asked for again.
char* allocate(const std::string& name, size_t bytes);

template <class T>
T* upload(const std::string& name, const std::vector<T>& host) {
    char* device = allocate(name, host.size() * sizeof(T));
    check(cudaMemcpy(device, host.data(), host.size() * sizeof(T), cudaMemcpyHostToDevice), "copying to the GPU");
    return reinterpret_cast<T*>(device);
}

template <class T>
std::vector<T> download(const void* device, size_t count) {
    std::vector<T> host(count);
    check(cudaMemcpy(host.data(), device, count * sizeof(T), cudaMemcpyDeviceToHost), "copying from the GPU");
    return host;
}

//: if cusparse or tiled-sparse or e2m1
// How many elements lie from an operand's first to its last.
inline int64_t span(const Operand& x, int64_t batch, int64_t rows, int64_t columns) {
    if (rows == 0 || columns == 0) return 0;
    return (batch - 1) * x.batch_stride + (rows - 1) * x.row_stride + (columns - 1) * x.column_stride + 1;
}

//: end
inline int leading(const Operand& x) { return std::max<int64_t>(1, x.row_major ? x.row_stride : x.column_stride); }

//: if named
// A dense, row-major tensor of up to three dimensions, each of whose values serves a block of rows and columns.
inline NamedTensor dense_tensor(const void* data, Format dtype, std::vector<int64_t> shape,
                                std::vector<int64_t> block) {
    shape.insert(shape.begin(), 3 - shape.size(), 1);
    auto stride = [&](int axis, int64_t elements) { return shape[axis] == 1 ? 0 : elements; };
    return {data, dtype, stride(0, shape[1] * shape[2]), stride(1, shape[2]), stride(2, 1), block[0], block[1]};
}

//: end
//: if c or cusparse or named
inline int size_of(Format format) {
    if (format == Format::complex128) return 16;
    if (format == Format::fp64 || format == Format::int64 || format == Format::complex64) return 8;
    if (format == Format::fp32 || format == Format::int32) return 4;
    return format == Format::fp16 || format == Format::bf16 || format == Format::int16 ? 2 : 1;
}

//: end
struct Job : Call {
    std::map<std::string, std::string> options;
    //: if worker
    Json algorithm;             // what the row records of it
    std::string identity_of_a;  // differs whenever `a` does, for backends that keep it in a form of their own
    //: end

    bool has(const std::string& option) const { return options.count(option); }
    std::string text(const std::string& option) const { return has(option) ? options.at(option) : ""; }
    int64_t integer(const std::string& option) const { return has(option) ? std::stoll(text(option)) : 0; }

    void reserve_workspace(size_t bytes) {
        char* memory = allocate("workspace", bytes);
        check(cudaMemset(memory, integer("dirty_workspace") ? 0xFF : 0, bytes), "filling the workspace");
        workspace = bytes ? memory : nullptr;
        workspace_bytes = bytes;
    }
};

//: if c
// For libraries that update c in place.
inline void copy_c_to_out(const Job& job) {
    const size_t bytes = job.batch * job.m * job.n * size_of(job.out_dtype);
    if (job.c) check(cudaMemcpy(job.out, job.c, bytes, cudaMemcpyDeviceToDevice), "copying c");
}

//: end
// A backend's `prepare` sets a job up and returns this, which makes the call and nothing else.
using Launch = std::function<void()>;

}  // namespace gemmrepro
