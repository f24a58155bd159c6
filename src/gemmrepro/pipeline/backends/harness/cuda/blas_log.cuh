// The algorithm of a call, from cuBLASLt's log. Classic cuBLAS writes to that log as well.
#pragma once

#include "blas.cuh"

namespace gemmrepro {

// A trace reads `... algo=[algoId=21 tile=MATMUL_TILE_64x64 ... numSplitsK=4] ...`, and leaves defaults out.
inline Json parse_trace(const std::string& trace) {
    auto after = [&](const std::string& key) {
        size_t start = trace.find(key);
        if (start == std::string::npos) return std::string();
        start += key.size();
        return trace.substr(start, trace.find_first_of(" ]\n", start) - start);
    };
    Json algorithm;
    if (after("algoId=").empty()) return algorithm;
    algorithm.integer("id", std::stoll(after("algoId=")));
    if (auto tile = after("tile=MATMUL_TILE_"); !tile.empty()) algorithm.text("tile", tile);
    if (auto stages = after("stages=MATMUL_STAGES_"); !stages.empty()) algorithm.text("stages", stages);
    const std::string slices = after("numSplitsK="), scheme = after("reductionScheme=REDUCTION_SCHEME_");
    // Stream-K kernels log -1.
    if (slices[0] != '-') algorithm.integer("split_k", slices.empty() ? 1 : std::stoll(slices));
    const std::map<std::string, std::string> schemes = {
        {"", "none"}, {"INPLACE", "in-place"}, {"COMPUTE_TYPE", "compute-type"}, {"OUTPUT_TYPE", "output-type"}};
    const bool ignored = std::stoll(after("algoId=")) == nvjet && (scheme == "INPLACE" || scheme == "OUTPUT_TYPE");
    if (schemes.count(scheme) && !ignored) algorithm.text("reduction", schemes.at(scheme));
    if (auto bytes = after("workSpaceSizeInBytes="); !bytes.empty()) algorithm.integer("workspace", std::stoll(bytes));
    return algorithm;
}

inline void launch_and_note_algorithm(Job& job, const Launch& launch) {
    static std::string trace;
    static const bool listening =
        !cublasLtLoggerOpenFile("/dev/null") && !cublasLtLoggerSetCallback([](int, const char*, const char* message) {
            if (strstr(message, "algoId=")) trace = message;
        });
    struct Logging {  // for this call alone, even if it throws: logging would slow the timed ones
        Logging() { cublasLtLoggerSetLevel(listening ? 2 : 0); }
        ~Logging() { cublasLtLoggerSetLevel(0); }
    } logging;
    trace.clear();
    launch();
    job.algorithm = parse_trace(trace);
}

}  // namespace gemmrepro
