// DynamicConv. A block takes a stretch of one plane and keeps that plane's kernel in shared memory. Neighbouring
// threads read neighbouring pixels, so the cache serves all taps but the first.
#include <device.h>

#include "operator.h"

namespace edgesod {
namespace {

constexpr int kPerBlock = 256, kMaxTaps = 4096, kMaxDilation = 1 << 16;

struct Geometry {
  int height, width, rows, columns, rowStep, columnStep, blocksPerPlane;
};

// With `Side`, the kernel is that size and its loops unroll.
template <class T, int Side>
struct ConvKernel : Geometry {
  const T *x, *kernels;
  T* y;

  EDGESOD_DEVICE void operator()(int block, float2* shared) const {
    const int kernelRows = Side ? Side : rows, kernelColumns = Side ? Side : columns;
    const int plane = block / blocksPerPlane, first = block % blocksPerPlane * kPerBlock, pixels = height * width;
    float* taps = reinterpret_cast<float*>(shared);
    each(rows * columns, [&](int i) { taps[i] = static_cast<float>(kernels[plane * rows * columns + i]); });
    each(pixels - first < kPerBlock ? pixels - first : kPerBlock, [&](int i) {
      const int top = (first + i) / width - kernelRows / 2 * rowStep;
      const int left = (first + i) % width - kernelColumns / 2 * columnStep;
      float sum = 0;
      EDGESOD_UNROLL for (int r = 0; r < kernelRows; ++r) {
        EDGESOD_UNROLL for (int c = 0; c < kernelColumns; ++c) {
          const int row = top + r * rowStep, column = left + c * columnStep;
          if (0 <= row && row < height && 0 <= column && column < width) {
            sum += taps[r * kernelColumns + c] * static_cast<float>(x[plane * pixels + row * width + column]);
          }
        }
      }
      y[plane * pixels + first + i] = static_cast<T>(sum);
    });
  }
};

template <class T, int Side>
Launch launchOf(Geometry geometry, int planes) {
  return [=](const Buffers& buffers) {
    const ConvKernel<T, Side> kernel{geometry, static_cast<const T*>(buffers.inputs[0]),
                                     static_cast<const T*>(buffers.inputs[1]), static_cast<T*>(buffers.outputs[0])};
    const size_t sharedBytes = sizeof(float) * geometry.rows * geometry.columns;
    launch(kernel, planes * geometry.blocksPerPlane, kPerBlock, sharedBytes, buffers.stream);
  };
}

class DynamicConv final : public Operator {
 public:
  explicit DynamicConv(const Attributes& attributes)
      : rowStep_(integer(attributes, "dilations", 1, kMaxDilation, 0)),
        columnStep_(integer(attributes, "dilations", 1, kMaxDilation, 1)) {}

  int outputCount() const override { return 1; }

  Shape outputShape(const Shapes& inputs) const override {
    require(inputs.size() == 2 && inputs[0].size() == 4 && inputs[1].size() == 4, "DynamicConv takes two 4-D inputs");
    const Shape &x = inputs[0], &kernels = inputs[1];
    require(x[0] == kernels[0] && x[1] == kernels[1], "each plane needs its own kernel");
    require(kernels[2] % 2 && kernels[3] % 2, "a kernel's sides must be odd");
    require(kernels[2] * kernels[3] <= kMaxTaps, "a kernel must have at most 4096 taps");
    return x;
  }

  Launch prepare(const Shapes& inputs, bool isHalf) const override {
    const std::vector<int> x(inputs[0].begin(), inputs[0].end()), kernel(inputs[1].begin(), inputs[1].end());
    const Geometry geometry{x[2], x[3], kernel[2], kernel[3], rowStep_, columnStep_, blocksFor(x[2] * x[3], kPerBlock)};
    if (kernel[2] == 3 && kernel[3] == 3) {
      return (isHalf ? launchOf<Half, 3> : launchOf<float, 3>)(geometry, x[0] * x[1]);
    }
    return (isHalf ? launchOf<Half, 0> : launchOf<float, 0>)(geometry, x[0] * x[1]);
  }

 private:
  const int rowStep_, columnStep_;
};

}  // namespace

std::unique_ptr<Operator> makeDynamicConv(const Attributes& attributes) {
  return std::make_unique<DynamicConv>(attributes);
}

}  // namespace edgesod
