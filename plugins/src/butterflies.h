// A mixed-radix FFT, in place, on many lines of a block's shared memory at once.
//
// Decimation in frequency takes a line in order and leaves frequency k at `place(k)`. Its transpose, decimation in
// time, takes a line in that order and leaves it in order. So a filter between them needs no reordering at all.
// Both compute the forward transform; an inverse one is the conjugate of the transform of the conjugate.
#pragma once

#include "spectral_layout.h"

namespace edgesod {

// Division as a multiplication. It is exact while the product of both numbers is under 2^32.
struct Divisor {
  int value;
  uint32_t magic;

  Divisor(int divisor = 1) : value(divisor), magic(UINT32_MAX / static_cast<uint32_t>(divisor) + 1) {}

  // Returns the remainder, and leaves the quotient in `number`.
  EDGESOD_DEVICE int take(int& number) const {
    const int quotient = value == 1 ? number : static_cast<int>(__umulhi(static_cast<uint32_t>(number), magic));
    const int remainder = number - quotient * value;
    number = quotient;
    return remainder;
  }
};

constexpr int kMaxSide = 512, kMaxStages = 6;

// A length as a product of radices. Stage s combines values that lie `gaps[s]` apart.
struct Factors {
  int length, stages = 0, radices[kMaxStages] = {};
  Divisor gaps[kMaxStages];
  bool complete;

  explicit Factors(int side) : length(side) {
    for (const int radix : {4, 2, 3, 5, 7, 11}) {
      for (; length <= kMaxSide && side % radix == 0; ++stages) {
        radices[stages] = radix;
        gaps[stages] = side /= radix;
      }
    }
    complete = side == 1;
  }

  EDGESOD_DEVICE int place(int frequency) const {
    int found = 0;
    for (int s = 0; s < stages; frequency /= radices[s++]) found += frequency % radices[s] * gaps[s].value;
    return found;
  }
};

// Line l starts at (l / run) · runStep + l % run, and its values lie `step` apart.
struct Lines {
  Divisor count, run;
  int runStep, step;
};

// The transform of R values. roots[k · step] is exp(−2πi·k/R).
template <int R>
EDGESOD_DEVICE void butterfly(Complex (&v)[R], [[maybe_unused]] const Complex* roots, [[maybe_unused]] int step) {
  if constexpr (R == 2) {
    const Complex sum = plus(v[0], v[1]);
    v[1] = minus(v[0], v[1]);
    v[0] = sum;
  } else if constexpr (R == 4) {
    const Complex a = plus(v[0], v[2]), b = minus(v[0], v[2]), c = plus(v[1], v[3]), d = minus(v[1], v[3]);
    v[0] = plus(a, c);
    v[1] = {b.x + d.y, b.y - d.x};
    v[2] = minus(a, c);
    v[3] = {b.x - d.y, b.y + d.x};
  } else {  // values j and R − j meet conjugate roots, so their sum takes the cosine and their difference the sine
    Complex sums[R / 2], differences[R / 2];
    const Complex first = v[0];
    EDGESOD_UNROLL for (int j = 1; j <= R / 2; ++j) {
      sums[j - 1] = plus(v[j], v[R - j]);
      differences[j - 1] = minus(v[j], v[R - j]);
      v[0] = plus(v[0], sums[j - 1]);
    }
    EDGESOD_UNROLL for (int k = 1; k <= R / 2; ++k) {
      Complex even = first, odd{0, 0};
      EDGESOD_UNROLL for (int j = 1; j <= R / 2; ++j) {
        const Complex root = roots[j * k % R * step];
        even = plus(even, {sums[j - 1].x * root.x, sums[j - 1].y * root.x});
        odd = plus(odd, {-differences[j - 1].y * root.y, differences[j - 1].x * root.y});
      }
      v[k] = plus(even, odd);
      v[R - k] = minus(even, odd);
    }
  }
}

// Neighbouring threads take neighbouring lines, so they share their roots and hit different banks.
template <int R, bool InTime>
EDGESOD_DEVICE void stage(Complex* data, const Lines& lines, int length, Divisor gap, const Complex* roots) {
  const int perLine = length / R, rootStep = perLine / gap.value, spacing = gap.value * lines.step;
  each(lines.count.value * perLine, [&](int item) {
    int line = lines.count.take(item);
    const int inRun = lines.run.take(line), offset = gap.take(item);
    Complex* at = data + line * lines.runStep + inRun + (item * gap.value * R + offset) * lines.step;
    Complex v[R];
    EDGESOD_UNROLL for (int q = 0; q < R; ++q) {
      v[q] = InTime && q ? times(at[q * spacing], roots[q * offset * rootStep]) : at[q * spacing];
    }
    butterfly(v, roots, perLine);
    EDGESOD_UNROLL for (int q = 0; q < R; ++q) {
      at[q * spacing] = !InTime && q ? times(v[q], roots[q * offset * rootStep]) : v[q];
    }
  });
}

// roots[k] is exp(−2πi·k/length).
template <bool InTime>
EDGESOD_DEVICE void transformLines(Complex* data, const Lines& lines, const Factors& factors, const Complex* roots) {
  for (int i = 0; i < factors.stages; ++i) {
    const int s = InTime ? factors.stages - 1 - i : i, length = factors.length;
    const Divisor gap = factors.gaps[s];
    switch (factors.radices[s]) {
      case 2: stage<2, InTime>(data, lines, length, gap, roots); break;
      case 3: stage<3, InTime>(data, lines, length, gap, roots); break;
      case 4: stage<4, InTime>(data, lines, length, gap, roots); break;
      case 5: stage<5, InTime>(data, lines, length, gap, roots); break;
      case 7: stage<7, InTime>(data, lines, length, gap, roots); break;
      default: stage<11, InTime>(data, lines, length, gap, roots);
    }
  }
}

}  // namespace edgesod
