// FFT and SpectralFilter: their shape rules, and the choice between shared memory and cuFFT.
#include "in_shared_memory.h"
#include "through_cufft.h"

namespace edgesod {
namespace {

// Every GPU gives a block this much, so a plan within it needs no workspace wherever it will run.
constexpr size_t kCertainSharedBytes = 48 * 1024;

class Spectral : public Operator {
 public:
  explicit Spectral(const Attributes& attributes)
      : rank_(integer(attributes, "rank", 1, 2)),
        onesided_(integer(attributes, "onesided", 0, 1)),
        scale_(static_cast<float>(attributes.at("scale")[0])) {}

  size_t workspace(const Shapes& inputs) const override {
    const Layout layout = layOut(inputs);
    const BlockPlan plan(layout);
    if (plan.possible() && plan.sharedBytes() <= kCertainSharedBytes) return 0;
    return sizeof(Complex) * layout.planes * layout.height * layout.width;
  }

  Launch prepare(const Shapes& inputs, bool isHalf) const override {
    return isHalf ? prepareFor<Half>(inputs) : prepareFor<float>(inputs);
  }

 protected:
  virtual Layout layOut(const Shapes& inputs) const = 0;

  int64_t spectrumColumns(int64_t length) const { return onesided_ ? length / 2 + 1 : length; }

  Layout planesOf(const Shape& input, const Shape& filter, const Shape& output, int64_t width) const {
    Layout layout{};
    layout.height = rank_ == 2 ? static_cast<int>(output.end()[-2]) : 1;
    layout.width = static_cast<int>(width);
    layout.inputColumns = static_cast<int>(input.back());
    layout.filterColumns = static_cast<int>(filter.back());
    layout.outputColumns = static_cast<int>(output.back());
    layout.planes = elements(output) / layout.height / layout.outputColumns;
    elements({layout.planes, layout.height, width});
    layout.scale = scale_;
    Sources step{1, 1};
    for (size_t axis = output.size() - rank_; axis--; ++layout.axes) {
      layout.sides[layout.axes] = static_cast<int>(output[axis]);
      layout.steps[layout.axes] = {input[axis] > 1 ? step.input : 0, filter[axis] > 1 ? step.filter : 0};
      step = {step.input * static_cast<int>(input[axis]), step.filter * static_cast<int>(filter[axis])};
    }
    return layout;
  }

  const size_t rank_;
  const bool onesided_;

 private:
  template <class T>
  Launch prepareFor(const Shapes& inputs) const {
    const Layout layout = layOut(inputs);
    // The inputs are the parts of the signal, or a real signal and then the parts of the filter.
    const int all = static_cast<int>(inputs.size()), signal = layout.forward && layout.inverse ? 1 : all;
    const auto bind = [=, outputs = outputCount()](const Buffers& buffers) {
      const auto in = [&](int i, int end) { return static_cast<const T*>(i < end ? buffers.inputs[i] : nullptr); };
      const auto out = [&](int i) { return static_cast<T*>(i < outputs ? buffers.outputs[i] : nullptr); };
      return Tensors<T>{
          layout, {in(0, signal), in(1, signal)}, {in(signal, all), in(signal + 1, all)}, {out(0), out(1)}};
    };
    if (const BlockPlan plan(layout); plan.possible() && plan.sharedBytes() <= unlockSharedMemory<PlaneKernel<T>>()) {
      return [=](const Buffers& buffers) { runInSharedMemory(plan, bind(buffers), buffers.stream); };
    }
    return [bind, plan = std::make_shared<CufftPlan>(layout)](const Buffers& buffers) {
      runThroughCufft(*plan, bind(buffers), buffers.workspace, buffers.stream);
    };
  }

  const float scale_;
};

class Fft final : public Spectral {
 public:
  explicit Fft(const Attributes& attributes)
      : Spectral(attributes),
        inverse_(integer(attributes, "inverse", 0, 1)),
        length_(integer(attributes, "length", 1, kMaxElements)) {}

  int outputCount() const override { return inverse_ && onesided_ ? 1 : 2; }

  Shape outputShape(const Shapes& inputs) const override {
    require(inputs.size() == 1 || inputs.size() == 2, "FFT takes one or two inputs");
    require(inputs.front() == inputs.back(), "the real and imaginary parts must have one shape");
    require(inputs[0].size() >= rank_, "the input has fewer axes than the transform");
    Shape shape = inputs[0];
    require(shape.back() == (inverse_ ? spectrumColumns(length_) : length_), "the last axis does not fit the length");
    shape.back() = inverse_ ? length_ : spectrumColumns(length_);
    return shape;
  }

 private:
  Layout layOut(const Shapes& inputs) const override {
    Layout layout = planesOf(inputs[0], inputs[0], outputShape(inputs), length_);
    layout.forward = !inverse_;
    layout.inverse = inverse_;
    return layout;
  }

  const bool inverse_;
  const int64_t length_;
};

class SpectralFilter final : public Spectral {
 public:
  using Spectral::Spectral;

  int outputCount() const override { return onesided_ ? 1 : 2; }

  Shape outputShape(const Shapes& inputs) const override {
    require(inputs.size() == 2 || inputs.size() == 3, "SpectralFilter takes two or three inputs");
    require(inputs[1] == inputs.back(), "the filter's real and imaginary parts must have one shape");
    const Shape& filter = inputs[1];
    Shape shape = inputs[0];
    require(shape.size() >= rank_ && filter.size() == shape.size(), "signal and filter must have the same axes");
    require(filter.back() == spectrumColumns(shape.back()) && (rank_ == 1 || filter.end()[-2] == shape.end()[-2]),
            "the filter must have the size of the spectrum");
    for (size_t axis = 0; axis < shape.size() - rank_; ++axis) {
      require(shape[axis] == filter[axis] || shape[axis] == 1 || filter[axis] == 1, "the inputs do not broadcast");
      shape[axis] = std::max(shape[axis], filter[axis]);
    }
    return shape;
  }

 private:
  Layout layOut(const Shapes& inputs) const override {
    Layout layout = planesOf(inputs[0], inputs[1], outputShape(inputs), inputs[0].back());
    layout.forward = layout.inverse = true;
    return layout;
  }
};

}  // namespace

std::unique_ptr<Operator> makeFft(const Attributes& attributes) { return std::make_unique<Fft>(attributes); }

std::unique_ptr<Operator> makeSpectralFilter(const Attributes& attributes) {
  return std::make_unique<SpectralFilter>(attributes);
}

}  // namespace edgesod
