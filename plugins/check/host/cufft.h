// The few cuFFT calls that we make, computed on a CPU by the definition of the transform.
#pragma once

#include <device.h>

#include <complex>
#include <vector>

struct cufftPlan {
  std::vector<int> sides;
  int batch;
};
using cufftHandle = cufftPlan*;
using cufftComplex = float2;
using cudaStream_t = void*;
enum cufftResult { CUFFT_SUCCESS };
enum { CUFFT_FORWARD = -1, CUFFT_INVERSE = 1, CUFFT_C2C = 0x29 };

inline cufftResult cufftPlanMany(cufftHandle* plan, int rank, int* n, int*, int, int, int*, int, int, int, int batch) {
  *plan = new cufftPlan{{n, n + rank}, batch};
  return CUFFT_SUCCESS;
}

inline cufftResult cufftSetStream(cufftHandle, cudaStream_t) { return CUFFT_SUCCESS; }

inline cufftResult cufftDestroy(cufftHandle plan) {
  delete plan;
  return CUFFT_SUCCESS;
}

inline cufftResult cufftExecC2C(cufftHandle plan, cufftComplex* in, cufftComplex* out, int sign) {
  int total = plan->batch, stride = 1;
  for (const int side : plan->sides) total *= side;
  std::vector<std::complex<double>> values(total), roots;
  for (int i = 0; i < total; ++i) values[i] = {in[i].x, in[i].y};
  for (auto side = plan->sides.rbegin(); side != plan->sides.rend(); stride *= *side++) {
    const int n = *side;
    roots.resize(n);
    for (int k = 0; k < n; ++k) roots[k] = std::polar(1.0, sign * 2 * M_PI * k / n);
    std::vector<std::complex<double>> next(total);
    for (int i = 0; i < total; ++i) {
      const int k = i / stride % n;
      const std::complex<double>*line = &values[i - k * stride], *root = roots.data();
      for (int j = 0; j < n; ++j) next[i] += line[j * stride] * root[j * k % n];
    }
    values = next;
  }
  for (int i = 0; i < total; ++i) out[i] = {static_cast<float>(values[i].real()), static_cast<float>(values[i].imag())};
  return CUFFT_SUCCESS;
}
