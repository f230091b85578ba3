// Planes of any size: packed into interleaved FP32 in the workspace, transformed there by cuFFT, and unpacked.
#pragma once

#include <cufft.h>

#include "operator.h"
#include "spectral_layout.h"

namespace edgesod {

// Planning allocates cuFFT's own work area, so executing allocates nothing.
class CufftPlan {
 public:
  explicit CufftPlan(const Layout& layout) {
    int sides[] = {layout.height, layout.width};
    const int rank = layout.height > 1 ? 2 : 1, points = layout.height * layout.width;
    ensure(cufftPlanMany(&handle_, rank, sides + 2 - rank, nullptr, 1, points, nullptr, 1, points, CUFFT_C2C,
                         layout.planes));
  }
  CufftPlan(const CufftPlan&) = delete;
  CufftPlan& operator=(const CufftPlan&) = delete;
  // Its status is dropped: this can run after CUDA has shut down, and nothing could be done.
  ~CufftPlan() { cufftDestroy(handle_); }

  void run(Complex* data, int direction, void* stream) const {
    ensure(cufftSetStream(handle_, static_cast<cudaStream_t>(stream)));
    ensure(cufftExecC2C(handle_, data, data, direction));
  }

 private:
  static void ensure(cufftResult status) {
    if (status != CUFFT_SUCCESS) throw std::runtime_error("cuFFT failed with status " + std::to_string(status));
  }

  cufftHandle handle_{};
};

enum class Pass { kPack, kFilter, kUnpack };

template <class T>
struct PassKernel {
  static constexpr int kPerBlock = 1024;
  Tensors<T> tensors;
  Complex* data;
  Pass pass;

  EDGESOD_DEVICE void operator()(int block, Complex*) const {
    each(kPerBlock, [&](int i) {
      const int index = block * kPerBlock + i, column = index % tensors.width, line = index / tensors.width;
      const int row = line % tensors.height, plane = line / tensors.height;
      if (plane >= tensors.planes) return;
      if (pass == Pass::kPack) {
        data[index] = tensors.load(tensors.sources(plane), row, column);
      } else if (pass == Pass::kFilter) {
        data[index] = times(data[index], tensors.gain(tensors.sources(plane), row, column));
      } else {
        tensors.store(plane, row, column, data[index]);
      }
    });
  }
};

template <class T>
void runThroughCufft(const CufftPlan& plan, const Tensors<T>& tensors, void* workspace, void* stream) {
  auto* data = static_cast<Complex*>(workspace);
  const int blocks = blocksFor(tensors.planes * tensors.height * tensors.width, PassKernel<T>::kPerBlock);
  const auto run = [&](Pass pass) { launch(PassKernel<T>{tensors, data, pass}, blocks, 256, 0, stream); };
  run(Pass::kPack);
  if (tensors.forward) plan.run(data, CUFFT_FORWARD, stream);
  if (tensors.forward && tensors.inverse) run(Pass::kFilter);
  if (tensors.inverse) plan.run(data, CUFFT_INVERSE, stream);
  run(Pass::kUnpack);
}

}  // namespace edgesod
