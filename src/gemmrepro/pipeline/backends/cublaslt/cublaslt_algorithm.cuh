// Choosing cuBLASLt's algorithm: by its heuristic, or as the case forces it.
#pragma once

#include "cublaslt_descriptors.cuh"

namespace gemmrepro::cublaslt {

inline std::vector<cublasLtMatmulAlgo_t> suggestions(const Job& job, const Descriptors& call, uint32_t schemes,
                                                     int count) {
    cublasLtMatmulPreference_t preference;
    check(cublasLtMatmulPreferenceCreate(&preference), "cublasLtMatmulPreferenceCreate");
    const std::shared_ptr<void> owner(preference, cublasLtMatmulPreferenceDestroy);
    auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
        check(cublasLtMatmulPreferenceSetAttribute(preference, attribute, &value, sizeof value),
              "setting a preference");
    };
    auto alignment = [](const void* data) { return uint32_t(1) << __builtin_ctzll(uintptr_t(data) | 256); };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t(job.workspace_bytes));
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, schemes);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment(call.a_data));
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment(call.b_data));
    std::vector<cublasLtMatmulHeuristicResult_t> results(count);
    check(cublasLtMatmulAlgoGetHeuristic(call.handle, call.matmul.get(), call.a.get(), call.b.get(), call.c.get(),
                                         call.d.get(), preference, count, results.data(), &count),
          "cublasLtMatmulAlgoGetHeuristic");
    std::vector<cublasLtMatmulAlgo_t> algorithms;
    for (int i = 0; i < count; ++i) algorithms.push_back(results[i].algo);
    return algorithms;
}

//: if forced
inline bool may_use(const Job& job, int id) { return !job.has("algorithm") || job.integer("algorithm") == id; }

inline bool configure(cublasLtMatmulAlgo_t& algorithm, cublasLtMatmulAlgoConfigAttributes_t attribute, uint32_t value) {
    return !cublasLtMatmulAlgoConfigSetAttribute(&algorithm, attribute, &value, sizeof value);
}

// An algorithm's tiles or stages; {0}, which is "undefined", if it has none.
inline std::vector<uint32_t> capability(const cublasLtMatmulAlgo_t& algorithm,
                                        cublasLtMatmulAlgoCapAttributes_t which) {
    size_t bytes = 0;
    cublasLtMatmulAlgoCapGetAttribute(&algorithm, which, nullptr, 0, &bytes);
    std::vector<uint32_t> values(std::max<size_t>(1, bytes / sizeof(uint32_t)));
    if (bytes) cublasLtMatmulAlgoCapGetAttribute(&algorithm, which, values.data(), bytes, &bytes);
    return values;
}

// Applies what the case forces, and says whether cuBLASLt accepts the result.
inline bool force(const Job& job, const Descriptors& call, cublasLtMatmulAlgo_t& algorithm) {
    int id;
    size_t bytes;
    cublasLtMatmulAlgoConfigGetAttribute(&algorithm, CUBLASLT_ALGO_CONFIG_ID, &id, sizeof id, &bytes);
    if (!may_use(job, id)) return false;
    const bool narrow = job.integer("reduction") & ~CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
    if (narrow && id == nvjet && !job.has("algorithm")) return false;
    const std::map<std::string, cublasLtMatmulAlgoConfigAttributes_t> attributes = {
        {"tile", CUBLASLT_ALGO_CONFIG_TILE_ID},
        {"stages", CUBLASLT_ALGO_CONFIG_STAGES_ID},
        {"split_k", CUBLASLT_ALGO_CONFIG_SPLITK_NUM},
        {"reduction", CUBLASLT_ALGO_CONFIG_REDUCTION_SCHEME}};
    for (const auto& [key, attribute] : attributes)
        if (job.has(key) && !configure(algorithm, attribute, job.integer(key))) return false;
    uint32_t scheme;
    cublasLtMatmulAlgoConfigGetAttribute(&algorithm, CUBLASLT_ALGO_CONFIG_REDUCTION_SCHEME, &scheme, sizeof scheme,
                                         &bytes);
    cublasLtMatmulHeuristicResult_t result;
    return !(scheme & ~job.integer("reduction_mask")) &&
           !cublasLtMatmulAlgoCheck(call.handle, call.matmul.get(), call.a.get(), call.b.get(), call.c.get(),
                                    call.d.get(), &algorithm, &result) &&
           result.workspaceSize <= job.workspace_bytes;
}

// What is not forced comes from the best suggestion that fits, or else from the algorithms' own lists.
inline cublasLtMatmulAlgo_t forced(const Job& job, const Descriptors& call) {
    for (cublasLtMatmulAlgo_t algorithm : suggestions(job, call, CUBLASLT_REDUCTION_SCHEME_MASK, 32))
        if (force(job, call, algorithm)) return algorithm;
    const cudaDataType out = data_type(job.out_dtype);
    int ids[256], count = 0;
    cublasLtMatmulAlgoGetIds(call.handle, call.types.compute, call.types.scale, call.a_type, call.b_type, call.c_type,
                             out, std::size(ids), ids, &count);
    for (int i = 0; i < count; ++i) {
        cublasLtMatmulAlgo_t algorithm;
        if (!may_use(job, ids[i]) ||
            cublasLtMatmulAlgoInit(call.handle, call.types.compute, call.types.scale, call.a_type, call.b_type,
                                   call.c_type, out, ids[i], &algorithm))
            continue;
        for (uint32_t tile : capability(algorithm, CUBLASLT_ALGO_CAP_TILE_IDS))
            for (uint32_t stages : capability(algorithm, CUBLASLT_ALGO_CAP_STAGES_IDS))
                if (configure(algorithm, CUBLASLT_ALGO_CONFIG_TILE_ID, tile) &&
                    configure(algorithm, CUBLASLT_ALGO_CONFIG_STAGES_ID, stages) && force(job, call, algorithm))
                    return algorithm;
    }
    throw Unsupported(
        "this cuBLASLt has no algorithm with the forced settings that fits the problem and the workspace");
}

//: end
}  // namespace gemmrepro::cublaslt
