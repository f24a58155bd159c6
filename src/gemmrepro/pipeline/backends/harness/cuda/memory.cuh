// Device buffers that outlive a job, so that a sweep allocates only when it grows.
#pragma once

#include <filesystem>
#include <fstream>

#include "job.cuh"

namespace gemmrepro {

constexpr size_t guard_size = 1 << 20;
constexpr int nan_byte = 0xFF;  // NaN in every floating-point format
constexpr int guard_byte = 0xA5;

// The GPU has no room for one of the job's own buffers.
struct OutOfMemory : std::runtime_error {
    using std::runtime_error::runtime_error;
};

// Memory between two guard bands.
class Buffer {
  public:
    explicit Buffer(int guard = guard_byte) : guard_(guard) {}

    char* data() const { return base_ + guard_size; }
    size_t size() const { return size_; }
    char guard() const { return char(guard_); }

    // Also renews the guard bands.
    char* resize(size_t size) {
        const bool far_too_large = capacity_ > (size_t(1) << 30) && size < capacity_ / 16;  // others share the GPU
        if (!base_ || size > capacity_ || far_too_large) {
            check(cudaFree(base_), "freeing GPU memory");
            base_ = nullptr;
            capacity_ = size + std::min<size_t>(size, 64 << 20);
            const std::string what = "allocating " + std::to_string(size) + " bytes";
            const cudaError_t status = cudaMalloc(&base_, capacity_ + 2 * guard_size);
            if (status == cudaErrorMemoryAllocation) throw OutOfMemory(what + ": " + cudaGetErrorString(status));
            check(status, what);
        }
        size_ = size;
        for (char* band : {base_, data() + size}) check(cudaMemsetAsync(band, guard_, guard_size), "filling a guard");
        return data();
    }

    char* fill(size_t size, int byte) {
        check(cudaMemsetAsync(resize(size), byte, size), "filling a buffer");
        return data();
    }

    void save(const std::string& path) const {
        std::ofstream file(path, std::ios::binary);
        std::vector<char> chunk(std::min<size_t>(size_, 8 << 20));
        for (size_t done = 0; done < size_; done += chunk.size()) {
            size_t count = std::min(chunk.size(), size_ - done);
            check(cudaMemcpy(chunk.data(), data() + done, count, cudaMemcpyDeviceToHost), "copying from the GPU");
            file.write(chunk.data(), count);
        }
        file.close();
        if (!file) throw std::runtime_error("cannot write the output; is the disk full?");
    }

  private:
    char* base_ = nullptr;
    size_t size_ = 0, capacity_ = 0;
    int guard_;
};

inline Buffer& buffer_named(const std::string& name) {
    static std::map<std::string, Buffer> buffers;
    return buffers[name];
}

char* allocate(const std::string& name, size_t bytes) { return buffer_named(name).resize(bytes); }

__global__ void count_damage(const char* data, size_t size, char guard, unsigned* count) {
    size_t place = blockIdx.x * blockDim.x + threadIdx.x;
    unsigned damaged = ((data - guard_size)[place] != guard) + (data[size + place] != guard);
    if (damaged) atomicAdd(count, damaged);
}

// How many guard bytes of these buffers were overwritten.
inline unsigned damage(std::initializer_list<const Buffer*> buffers) {
    static unsigned* count;
    if (!count) check(cudaMalloc(&count, sizeof *count), "allocating a counter");
    check(cudaMemsetAsync(count, 0, sizeof *count), "checking the guard bands");
    for (const Buffer* each : buffers)
        count_damage<<<guard_size / 1024, 1024>>>(each->data(), each->size(), each->guard(), count);
    check(cudaGetLastError(), "checking the guard bands");
    unsigned host;
    check(cudaMemcpy(&host, count, sizeof host, cudaMemcpyDeviceToHost), "checking the guard bands");
    return host;
}

// The file last read for one operand. NaN surrounds it, so a stray read never sees an earlier job's data.
class Input {
  public:
    // `spread` is the request's field of that name, if the file holds only the lines of a matrix with a huge stride.
    const char* load(const std::string& path, const std::vector<int64_t>& spread = {}) {
        if (is_trusted_ && path == path_) return device_.data();
        is_trusted_ = false, path_ = path;
        const std::vector<char> host = read();
        if (spread.empty()) {
            offset_ = 0, length_ = stride_ = host.size();
            device_.resize(host.size());
        } else {
            offset_ = spread[0], length_ = spread[1], stride_ = spread[2];
            device_.fill(offset_ + host.size() / length_ * stride_, spread[3]);
        }
        for (size_t at = 0; at < host.size(); at += length_)
            check(cudaMemcpy(on_device(at), &host[at], length_, cudaMemcpyHostToDevice), "copying to the GPU");
        is_trusted_ = true;
        return device_.data();
    }

    // The next job reads the file again.
    void forget() { is_trusted_ = false; }

    // How many bytes of its values and of its guard bands are not as they were loaded.
    size_t changed_bytes() const {
        const std::vector<char> host = read();
        size_t changed = damage({&device_});
        for (size_t at = 0; at < host.size(); at += length_) {
            const std::vector<char> line = download<char>(on_device(at), length_);
            for (size_t i = 0; i < length_; ++i) changed += line[i] != host[at + i];
        }
        return changed;
    }

  private:
    std::vector<char> read() const {
        std::vector<char> host(std::filesystem::file_size(path_));
        if (!std::ifstream(path_, std::ios::binary).read(host.data(), host.size()))
            throw std::runtime_error("cannot read " + path_);
        return host;
    }

    // Where the line lies that starts at this byte of the file. A file that is not spread is one line.
    char* on_device(size_t at) const { return device_.data() + offset_ + at / length_ * stride_; }

    std::string path_;
    bool is_trusted_ = false;
    size_t offset_ = 0, length_ = 0, stride_ = 0;  // of the lines, in bytes
    Buffer device_{nan_byte};
};

}  // namespace gemmrepro
