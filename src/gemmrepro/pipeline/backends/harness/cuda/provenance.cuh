// What really ran: the kernels launched and the libraries loaded.
#pragma once

#include <cupti_callbacks.h>
#include <cupti_driver_cbid.h>
#include <cxxabi.h>
#include <dlfcn.h>

#include <filesystem>
#include <fstream>
#include <memory>
#include <vector>

#include "job.cuh"

namespace gemmrepro {

// Empty if the symbol is not a valid C++ one.
inline std::string demangle(const std::string& symbol) {
    std::unique_ptr<char, void (*)(void*)> name(abi::__cxa_demangle(symbol.c_str(), nullptr, nullptr, nullptr), free);
    return name && symbol.rfind("_Z", 0) == 0 ? name.get() : "";
}

// The start of a kernel's name. The demangler refuses symbols as long as CUTLASS's, so those are cut short, well past
// the part that is kept, and their template argument lists closed.
inline std::string readable(const std::string& symbol) {
    constexpr size_t kept = 240, demangler_limit = 1024;
    std::string name = demangle(symbol);
    for (size_t cut = 2 * kept; name.empty() && symbol.size() > demangler_limit && cut < 3 * kept; ++cut)
        for (size_t open = 1; name.empty() && open < 24; ++open)
            name = demangle(symbol.substr(0, cut) + std::string(open, 'E') + "vv");
    return (name.empty() ? symbol : name).substr(0, kept);
}

// Kernel names from CUPTI. There are none if it refuses, as it does under a profiler.
class Launches {
  public:
    Launches() {
        if (cuptiSubscribe(&subscriber_, note, this) != CUPTI_SUCCESS) subscriber_ = nullptr;
    }

    void start() {
        symbols_.clear();
        enable(true);
    }

    // The distinct names in order of launch, as a JSON list.
    std::string stop() {
        enable(false);
        std::string list;
        for (const std::string& symbol : symbols_) {
            if (!names_.count(symbol)) names_[symbol] = quote(readable(symbol));
            list += (list.empty() ? "" : ", ") + names_[symbol];
        }
        return "[" + list + "]";
    }

  private:
    void enable(bool on) {
        if (!subscriber_) return;
        for (auto id : {CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel, CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel_ptsz,
                        CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx, CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx_ptsz,
                        CUPTI_DRIVER_TRACE_CBID_cuLaunchCooperativeKernel,
                        CUPTI_DRIVER_TRACE_CBID_cuLaunchCooperativeKernel_ptsz})
            cuptiEnableCallback(on, subscriber_, CUPTI_CB_DOMAIN_DRIVER_API, id);
    }

    static void CUPTIAPI note(void* self, CUpti_CallbackDomain domain, CUpti_CallbackId id, const void* data) {
        auto launch = static_cast<const CUpti_CallbackData*>(data);
        if (domain != CUPTI_CB_DOMAIN_DRIVER_API || launch->callbackSite != CUPTI_API_ENTER) return;
        const char* symbol = launch->symbolName ? launch->symbolName : ask_driver(id, launch->functionParams);
        auto& symbols = static_cast<Launches*>(self)->symbols_;
        if (symbol && std::find(symbols.begin(), symbols.end(), symbol) == symbols.end()) symbols.push_back(symbol);
    }

    // CUDA 12.0's CUPTI gives no name for cuLaunchKernelEx, which starts Hopper's kernels. Drivers know it from 12.3.
    static const char* ask_driver(CUpti_CallbackId id, const void* parameters) {
        if (id != CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx && id != CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx_ptsz)
            return nullptr;
        static void* driver = dlopen("libcuda.so.1", RTLD_LAZY);
        static auto get_name = (int (*)(const char**, void*))dlsym(driver, "cuFuncGetName");
        void* function = static_cast<void* const*>(parameters)[1];  // after the launch's configuration
        const char* name = nullptr;
        return get_name && get_name(&name, function) == 0 ? name : nullptr;
    }

    CUpti_SubscriberHandle subscriber_ = nullptr;
    std::vector<std::string> symbols_;
    std::map<std::string, std::string> names_;
};

inline std::string version(std::initializer_list<int> parts) {
    std::string text;
    for (int part : parts) text += (text.empty() ? "" : ".") + std::to_string(part);
    return text;
}

// No function of libcuda gives its release, but its file is named after that. A container may show the file as plain
// libcuda.so.1, and the release is then read from the path of the application profiles, which the file holds.
inline std::string driver_release(const std::filesystem::path& library) {
    const std::string name = library.filename(), stem = "libcuda.so.", profiles = "nvidia-application-profiles-";
    if (name.size() >= (stem + "999.99").size()) return name.substr(stem.size());
    std::ifstream file(library, std::ios::binary);
    for (std::string part; std::getline(file, part, '/');) {
        if (part.rfind(profiles, 0) != 0 || !isdigit(static_cast<unsigned char>(part[profiles.size()]))) continue;
        return part.substr(profiles.size(), part.find("-rc") - profiles.size());
    }
    return "";
}

// The libcuda that the CUDA runtime loads. harness/python/libcuda.py is the twin of this.
inline void loaded_driver(Json& libraries) {
    int unused;
    cudaDriverGetVersion(&unused);  // makes the runtime load it
    void* driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    Dl_info place;
    if (!driver || !dladdr(dlsym(driver, "cuInit"), &place)) return;
    const auto path = std::filesystem::canonical(place.dli_fname);
    libraries.raw("libcuda", Json().text("version", driver_release(path)).text("path", path).str());
}

// Each shared library is asked for its own version, since the headers may be of another release.
inline std::string loaded_libraries() {
    Json libraries;
    loaded_driver(libraries);
    for (std::string name : {"cublas", "cublasLt", "cusparse"}) {
        void* symbol = dlsym(RTLD_DEFAULT, (name + "GetProperty").c_str());
        Dl_info place;
        if (!symbol || !dladdr(symbol, &place)) continue;
        auto get = [symbol](libraryPropertyType property) {
            int value = 0;
            reinterpret_cast<int (*)(libraryPropertyType, int*)>(symbol)(property, &value);
            return value;
        };
        Json library;
        library.text("version", version({get(MAJOR_VERSION), get(MINOR_VERSION), get(PATCH_LEVEL)}));
        libraries.raw(name, library.text("path", std::filesystem::canonical(place.dli_fname)).str());
    }
    auto built_in = [&](const char* name, std::initializer_list<int> parts) {
        libraries.raw(name, Json().text("version", version(parts)).str());
    };
    built_in("cudart", {CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10});
    built_in("nvcc", {__CUDACC_VER_MAJOR__, __CUDACC_VER_MINOR__, __CUDACC_VER_BUILD__});
#ifdef CUTLASS_MAJOR
    built_in("cutlass", {CUTLASS_MAJOR, CUTLASS_MINOR, CUTLASS_PATCH});
#endif
    return libraries.str();
}

}  // namespace gemmrepro
