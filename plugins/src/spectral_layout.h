// Where the values of an FFT or a spectral filter lie. Both ways of computing them read and write through this.
//
// Each output plane is transformed as a full complex one. The missing half of a one-sided spectrum is the mirrored
// conjugate of the other, and a real result is the real part. A 1-D transform has planes of one row.
#pragma once

#include <device.h>

#include "edgesod.h"

namespace edgesod {

using Complex = float2;

EDGESOD_DEVICE Complex plus(Complex a, Complex b) { return {a.x + b.x, a.y + b.y}; }
EDGESOD_DEVICE Complex minus(Complex a, Complex b) { return {a.x - b.x, a.y - b.y}; }
EDGESOD_DEVICE Complex times(Complex a, Complex b) { return {a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x}; }
EDGESOD_DEVICE Complex conjugate(Complex a) { return {a.x, -a.y}; }

// The planes of the input and of the filter that an output plane comes from.
struct Sources {
  int input, filter;
};

struct Layout {
  int planes, height, width;
  // The columns that each tensor stores.
  int inputColumns, filterColumns, outputColumns;
  // A filter has both.
  bool forward, inverse;
  float scale;
  // The axes ahead of the planes, innermost first. A tensor that is broadcast along one has a step of 0.
  int axes, sides[EDGESOD_MAX_RANK];
  Sources steps[EDGESOD_MAX_RANK];

  EDGESOD_DEVICE Sources sources(int plane) const {
    Sources found{0, 0};
    for (int axis = 0; axis < axes; plane /= sides[axis++]) {
      found.input += plane % sides[axis] * steps[axis].input;
      found.filter += plane % sides[axis] * steps[axis].filter;
    }
    return found;
  }
};

// Without `imag`, the tensor is real.
template <class T>
struct Pair {
  T *real, *imag;
};

template <class T>
struct Tensors : Layout {
  Pair<const T> input, filter;
  Pair<T> output;

  EDGESOD_DEVICE Complex read(Pair<const T> from, int columns, int plane, int row, int column) const {
    const bool mirrored = column >= columns;
    if (mirrored) {
      row = row ? height - row : 0;
      column = width - column;
    }
    const int index = (plane * height + row) * columns + column;
    const float imag = from.imag ? static_cast<float>(from.imag[index]) : 0.f;
    return {static_cast<float>(from.real[index]), mirrored ? -imag : imag};
  }

  EDGESOD_DEVICE Complex load(Sources from, int row, int column) const {
    return read(input, inputColumns, from.input, row, column);
  }

  EDGESOD_DEVICE Complex gain(Sources from, int row, int column) const {
    return read(filter, filterColumns, from.filter, row, column);
  }

  EDGESOD_DEVICE void store(int plane, int row, int column, Complex value) const {
    if (column >= outputColumns) return;
    const int index = (plane * height + row) * outputColumns + column;
    output.real[index] = static_cast<T>(value.x * scale);
    if (output.imag) output.imag[index] = static_cast<T>(value.y * scale);
  }
};

}  // namespace edgesod
