// Device buffers that outlive a job, so that a sweep allocates only when it grows.
#pragma once

#include <filesystem>
#include <fstream>

#include "job.cuh"

namespace gemmrepro {

constexpr size_t guard_size = 1 << 20;
constexpr int nan_byte = 0xFF;  // NaN in every floating-point format
constexpr int guard_byte = 0xA5;

// Memory between two guard bands.
class Buffer {
  public:
    explicit Buffer(int guard = guard_byte) : guard_(guard) {}

    char* data() const { return base_ + guard_size; }
    size_t size() const { return size_; }

    // Also renews the guard bands.
    char* resize(size_t size) {
        const bool far_too_large = capacity_ > (size_t(1) << 30) && size < capacity_ / 16;  // others share the GPU
        if (!base_ || size > capacity_ || far_too_large) {
            check(cudaFree(base_), "freeing GPU memory");
            base_ = nullptr;
            capacity_ = size + std::min<size_t>(size, 64 << 20);
            check(cudaMalloc(&base_, capacity_ + 2 * guard_size), "allocating " + std::to_string(size) + " bytes");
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

__global__ void count_damage(const char* data, size_t size, unsigned* count) {
    size_t place = blockIdx.x * blockDim.x + threadIdx.x;
    unsigned damaged = ((data - guard_size)[place] != char(guard_byte)) + (data[size + place] != char(guard_byte));
    if (damaged) atomicAdd(count, damaged);
}

// How many guard bytes of these buffers were overwritten.
inline unsigned damage(std::initializer_list<const Buffer*> buffers) {
    static unsigned* count;
    if (!count) check(cudaMalloc(&count, sizeof *count), "allocating a counter");
    check(cudaMemsetAsync(count, 0, sizeof *count), "checking the guard bands");
    for (const Buffer* each : buffers) count_damage<<<guard_size / 1024, 1024>>>(each->data(), each->size(), count);
    check(cudaGetLastError(), "checking the guard bands");
    unsigned host;
    check(cudaMemcpy(&host, count, sizeof host, cudaMemcpyDeviceToHost), "checking the guard bands");
    return host;
}

// The file last read for one operand. NaN surrounds it, so a stray read never sees an earlier job's data.
struct Input {
    std::string path;
    Buffer device{nan_byte};

    // `spread` is the request's field of that name, if the file holds only the lines of a matrix with a huge stride.
    const char* load(const std::string& wanted, const std::vector<int64_t>& spread = {}) {
        if (wanted != path) {
            path.clear();
            std::vector<char> host(std::filesystem::file_size(wanted));
            if (!std::ifstream(wanted, std::ios::binary).read(host.data(), host.size()))
                throw std::runtime_error("cannot read " + wanted);
            if (spread.empty())
                copy(device.resize(host.size()), host.data(), host.size());
            else
                spread_lines(host, spread[0], spread[1], spread[2], spread[3]);
            path = wanted;
        }
        return device.data();
    }

  private:
    static void copy(char* to, const char* from, size_t bytes) {
        check(cudaMemcpy(to, from, bytes, cudaMemcpyHostToDevice), "copying to the GPU");
    }

    void spread_lines(const std::vector<char>& host, size_t offset, size_t length, size_t stride, int gap_byte) {
        const size_t lines = host.size() / length;
        char* first = device.fill(offset + lines * stride, gap_byte) + offset;
        for (size_t line = 0; line < lines; ++line) copy(first + line * stride, &host[line * length], length);
    }
};

}  // namespace gemmrepro
