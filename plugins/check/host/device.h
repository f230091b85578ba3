// src/device.h for a CPU. A block's shared memory is a heap allocation of its exact size, full of NaN, so that
// AddressSanitizer sees an overrun and the result shows a read before a write.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <stdexcept>

#define EDGESOD_DEVICE inline
#define EDGESOD_UNROLL

struct float2 {
  float x, y;
};

inline uint32_t __umulhi(uint32_t a, uint32_t b) { return static_cast<uint32_t>(uint64_t{a} * b >> 32); }

inline void sincospif(float x, float* sine, float* cosine) {
  *sine = static_cast<float>(std::sin(M_PI * x));
  *cosine = static_cast<float>(std::cos(M_PI * x));
}

namespace edgesod {

using Half = _Float16;

// Steps that depend on each other would race on a GPU. Here they give another result backwards.
template <class Step>
void each(int count, Step step) {
  const bool backwards = std::getenv("EDGESOD_BACKWARDS");
  for (int i = 0; i < count; ++i) step(backwards ? count - 1 - i : i);
}

constexpr size_t kOrinSharedBytes = 163 * 1024;

template <class Kernel>
size_t unlockSharedMemory() {
  return kOrinSharedBytes;
}

template <class Kernel>
void launch(Kernel kernel, int blocks, int wantedThreads, size_t sharedBytes, void*) {
  if (blocks < 1 || wantedThreads < 1 || sharedBytes > kOrinSharedBytes) throw std::runtime_error("an invalid launch");
  each(blocks, [&](int block) {
    const std::unique_ptr<char[]> shared(new char[sharedBytes]);
    std::memset(shared.get(), 0xff, sharedBytes);
    kernel(block, reinterpret_cast<float2*>(shared.get()));
  });
}

}  // namespace edgesod
