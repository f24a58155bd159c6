// The loop of every CUDA worker. A backend supplies `prepare`, which sets a job up and returns the call to make.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <cstdio>

#include "provenance.cuh"
#include "request.cuh"

namespace gemmrepro {

using Prepare = Launch (*)(Job&);

struct DeviceFailure : std::runtime_error {
    using std::runtime_error::runtime_error;
};

inline void finish(const char* what) try {
    check(cudaGetLastError(), what);
    check(cudaDeviceSynchronize(), what);
} catch (const std::runtime_error& error) {
    throw DeviceFailure(error.what());
}

__global__ void idle(long long cycles) {
    for (long long start = clock64(); clock64() - start < cycles;) {
    }
}

// This machine cannot run the worker, which says nothing of the call.
struct NotRun : std::runtime_error {
    using std::runtime_error::runtime_error;
};

// Where a worker holds only PTX, asking after one of its kernels makes the driver compile them all.
inline void load_kernels() {
    cudaFuncAttributes unused;
    const cudaError_t status = cudaFuncGetAttributes(&unused, idle);
    if (status == cudaErrorUnsupportedPtxVersion || status == cudaErrorJitCompilerNotFound ||
        status == cudaErrorJitCompilationDisabled)
        throw NotRun(std::string("the driver cannot compile this toolkit's PTX: ") + cudaGetErrorString(status));
    check(status, "loading the kernels");
}

inline float median_ms(const Launch& launch, size_t calls) {
    static std::vector<cudaEvent_t> events;
    while (events.size() <= calls) check(cudaEventCreate(&events.emplace_back()), "creating an event");
    idle<<<1, 1>>>(50'000 * calls);  // lets the calls queue up, so that a short one is not timed by its launch
    cudaEventRecord(events[0]);
    for (size_t i = 1; i <= calls; ++i) launch(), cudaEventRecord(events[i]);
    finish("a timed call");
    std::vector<float> times(calls);
    for (size_t i = 0; i < calls; ++i) check(cudaEventElapsedTime(&times[i], events[i], events[i + 1]), "timing");
    std::sort(times.begin(), times.end());
    return (times[(calls - 1) / 2] + times[calls / 2]) / 2;
}

// How to make a job's first call, which is the one that is recorded.
using FirstCall = void (*)(Job&, const Launch&);

inline void just_launch(Job&, const Launch& launch) { launch(); }

inline void run(const std::string& line, Prepare prepare, FirstCall first_call, FILE* replies, Json& reply) {
    static Launches launches;
    load_kernels();
    Request job(line);
    Launch launch = prepare(job);
    finish("preparing the call");  // the user's code may launch on a stream that does not wait for ours
    fputc('\n', replies);          // tells the runner that the start is over, so that the job's time limit runs
    fflush(replies);

    launches.start();
    first_call(job, launch);
    reply.raw("kernels", launches.stop()).raw("algorithm", job.algorithm.str());
    finish("the call");
    size_t damaged = damage({&buffer_named("out"), &buffer_named("workspace")});
    if (inputs_are_checked) damaged += job.changed_input_bytes();
    buffer_named("out").save(job.text("out"));
    reply.integer("guard_bytes", damaged);

    if (damaged)
        forget_inputs();
    else if (size_t calls = job.integer("timed"))
        reply.raw("time_ms", std::to_string(median_ms(launch, calls)));
}

// In a hunt, an exception that is no refusal and has left the GPU usable. The worker goes on after it.
struct Raised : std::runtime_error {
    using std::runtime_error::runtime_error;
};

template <class Kind>
bool is(const std::exception& error) {
    return dynamic_cast<const Kind*>(&error);
}

// A hunt draws calls that a kernel need not take, so there an invalid argument is a refusal too.
inline void run_in_hunt(const std::function<void()>& job) {
    try {
        job();
    } catch (const std::exception& error) {
        if (is<DeviceFailure>(error) || is<NotRun>(error)) throw;
        cudaGetLastError();
        finish("the call");
        if (is<Unsupported>(error) || is<std::invalid_argument>(error) || is<OutOfMemory>(error))
            throw Unsupported(error.what());
        forget_inputs();
        throw Raised(error.what());
    }
}

inline int serve(Prepare prepare, FirstCall first_call = just_launch) {
    // The protocol keeps the original streams to itself, out of reach of libraries and the user's code.
    FILE *requests = fdopen(dup(STDIN_FILENO), "r"), *replies = fdopen(dup(STDOUT_FILENO), "w");
    dup2(open("/dev/null", O_RDONLY), STDIN_FILENO);
    dup2(STDERR_FILENO, STDOUT_FILENO);
    const std::string libraries = loaded_libraries();
    char* line = nullptr;
    for (size_t capacity = 0; getline(&line, &capacity, requests) > 0;) {
        Json reply;
        try {
            std::string text = line;
            auto job = [&] { run(text.substr(0, text.find('\n')), prepare, first_call, replies, reply); };
            if (hunting)
                run_in_hunt(job);
            else
                job();
            reply.text("status", "ok");
        } catch (const Raised& error) {
            reply.text("status", "raised").text("reason", error.what());
        } catch (const NotRun& obstacle) {
            reply.text("status", "not-run").text("reason", obstacle.what()).raw("own_words", "true");
        } catch (const Unsupported& refusal) {
            cudaGetLastError();
            reply.text("status", "unsupported").text("reason", refusal.what());
        } catch (const std::exception& error) {
            reply.text("status", "failed").text("reason", error.what());
        }
        fflush(stdout);
        fprintf(replies, "%s\n", reply.text("device", "gpu").raw("libraries", libraries).str().c_str());
        fflush(replies);
    }
    return 0;
}

}  // namespace gemmrepro
