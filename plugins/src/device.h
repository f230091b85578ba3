// All that the kernels use of CUDA. The tests put check/host/device.h in its place, and run the same kernels on a CPU.
//
// A kernel is an object that is called once per block, with the block's number and shared memory. It does its work in
// calls of `each`, whose steps run in any order and have all ended when it returns.
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#define EDGESOD_DEVICE __device__ __forceinline__
#define EDGESOD_UNROLL _Pragma("unroll")

namespace edgesod {

using Half = __half;

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

template <class Step>
EDGESOD_DEVICE void each(int count, Step step) {
  for (int i = threadIdx.x; i < count; i += blockDim.x) step(i);
  __syncthreads();
}

// Threads come in whole warps, and no more than `entry` is compiled for.
constexpr int kMaxThreads = 512;

template <class Kernel>
__global__ void __launch_bounds__(kMaxThreads) entry(const __grid_constant__ Kernel kernel) {
  extern __shared__ float2 shared[];
  kernel(static_cast<int>(blockIdx.x), shared);
}

// Lets the kernel use all the shared memory that a block can have on this device. Returns how much that is.
template <class Kernel>
size_t unlockSharedMemory() {
  int device = 0, bytes = 0;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
  check(cudaFuncSetAttribute(entry<Kernel>, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
  return static_cast<size_t>(bytes);
}

template <class Kernel>
void launch(Kernel kernel, int blocks, int wantedThreads, size_t sharedBytes, void* stream) {
  const int threads = wantedThreads < kMaxThreads ? (wantedThreads + 31) / 32 * 32 : kMaxThreads;
  void* arguments[] = {&kernel};
  check(cudaLaunchKernel(entry<Kernel>, blocks, threads, arguments, sharedBytes, static_cast<cudaStream_t>(stream)));
}

}  // namespace edgesod
