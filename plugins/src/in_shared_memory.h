// Small planes: a block reads a few of them once, transforms and filters them in shared memory, and writes them once.
#pragma once

#include <algorithm>

#include "butterflies.h"
#include "operator.h"

namespace edgesod {

struct BlockPlan {
  // Index 0 is the axis along a row, and 1 the axis along a column.
  Factors factors[2];
  Divisor width, height;
  // Rows are an odd number of values apart, which spreads a column over all banks.
  int pitch, planes;
  Lines lines[2];

  explicit BlockPlan(const Layout& layout)
      : factors{Factors(layout.width), Factors(layout.height)},
        width(layout.width),
        height(layout.height),
        pitch(layout.width | 1),
        // Enough planes to keep a block's threads busy, if there are enough blocks left for the device.
        planes(std::max(1, std::min(1024 / (layout.width * layout.height), layout.planes / 32))),
        lines{{planes * layout.height, 1, pitch, 1}, {planes * layout.width, width, layout.height * pitch, pitch}} {}

  bool possible() const { return factors[0].complete && factors[1].complete; }

  size_t sharedBytes() const {
    const size_t tables = (sizeof(Complex) + sizeof(int)) * static_cast<size_t>(width.value + height.value);
    return sizeof(Complex) * planes * height.value * pitch + sizeof(Sources) * planes + tables;
  }
};

template <class T>
struct PlaneKernel {
  BlockPlan plan;
  Tensors<T> tensors;

  EDGESOD_DEVICE void operator()(int block, Complex* data) const {
    const int width = tensors.width, height = tensors.height, first = block * plan.planes;
    Complex* roots = data + plan.planes * height * plan.pitch;
    Sources* sources = reinterpret_cast<Sources*>(roots + width + height);
    int* places = reinterpret_cast<int*>(sources + plan.planes);

    each(width + height + plan.planes, [&](int i) {
      if (const int plane = i - width - height; plane >= 0) {
        // The last block repeats a plane where it has none left.
        sources[plane] = tensors.sources(first + plane < tensors.planes ? first + plane : first);
        return;
      }
      const Factors& factors = plan.factors[i >= width];
      const int k = i < width ? i : i - width;
      sincospif(-2.f * static_cast<float>(k) / static_cast<float>(factors.length), &roots[i].y, &roots[i].x);
      places[i] = factors.place(k);
    });

    // Calls visit(plane, row, column, value) for each position or, in a `spectrum`, for each frequency.
    const auto eachValue = [&](bool spectrum, auto visit) {
      each(plan.planes * height * width, [&](int plane) {
        const int column = plan.width.take(plane), row = plan.height.take(plane);
        const int y = spectrum ? places[width + row] : row, x = spectrum ? places[column] : column;
        visit(plane, row, column, data[(plane * height + y) * plan.pitch + x]);
      });
    };

    eachValue(!tensors.forward, [&](int plane, int row, int column, Complex& value) {
      const Complex loaded = tensors.load(sources[plane], row, column);
      value = tensors.forward ? loaded : conjugate(loaded);
    });
    for (int axis = 0; tensors.forward && axis < 2; ++axis) {
      transformLines<false>(data, plan.lines[axis], plan.factors[axis], roots + axis * width);
    }
    if (tensors.forward && tensors.inverse) {
      eachValue(true, [&](int plane, int row, int column, Complex& value) {
        value = conjugate(times(value, tensors.gain(sources[plane], row, column)));
      });
    }
    for (int axis = 0; tensors.inverse && axis < 2; ++axis) {
      transformLines<true>(data, plan.lines[axis], plan.factors[axis], roots + axis * width);
    }
    eachValue(!tensors.inverse, [&](int plane, int row, int column, Complex& value) {
      if (first + plane >= tensors.planes) return;
      tensors.store(first + plane, row, column, tensors.inverse ? conjugate(value) : value);
    });
  }
};

template <class T>
void runInSharedMemory(const BlockPlan& plan, const Tensors<T>& tensors, void* stream) {
  const int threads = blocksFor(plan.planes * tensors.height * tensors.width, 2);
  launch(PlaneKernel<T>{plan, tensors}, blocksFor(tensors.planes, plan.planes), threads, plan.sharedBytes(), stream);
}

}  // namespace edgesod
