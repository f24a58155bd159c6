"""Host memory stands in for the GPU's, so that a C++ compiler can run a reproducer whose `launch` is plain C++."""

import subprocess

RUNTIME = """
#include <cstring>
typedef struct CUstream_st* cudaStream_t;
#define __host__
#define __device__
#define cudaError_t int
#define cudaSuccess 0
#define cudaGetErrorString(status) "error"
#define cudaGetErrorName(status) "error"
#define cudaMemcpy(to, from, bytes, kind) (memcpy(to, from, bytes), 0)
#define cudaMemset(to, byte, bytes) (memset(to, byte, bytes), 0)
#define cudaMalloc(to, bytes) (*(void**)to = malloc(bytes), 0)
#define cudaFree(memory) (free(memory), 0)
#define cudaDeviceSynchronize() 0
#define cudaGetLastError() 0
"""


def compile_for_the_cpu(source, includes=()):
    """To `repro`, in the working folder."""
    text = source.read_text().replace("#include <cuda_runtime.h>", "")
    text = text.replace("\nnamespace gemmrepro {", RUNTIME + "namespace gemmrepro {", 1)
    command = ["c++", "-std=c++17", "-O1", "-w", *(f"-I{folder}" for folder in includes), "-xc++", "-", "-o", "repro"]
    subprocess.run(command, input=text, text=True, check=True)
