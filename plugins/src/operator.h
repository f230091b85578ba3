// What each operator implements. Failures are exceptions, which stop at the C interface.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace edgesod {

using Shape = std::vector<int64_t>;
using Shapes = std::vector<Shape>;
// Checked against the schema already. A double holds every int32_t and every float.
using Attributes = std::map<std::string, std::vector<double>>;

struct Buffers {
  const void* const* inputs;
  void* const* outputs;
  void* workspace;
  void* stream;
};

using Launch = std::function<void(const Buffers&)>;

class Operator {
 public:
  virtual ~Operator() = default;
  virtual int outputCount() const = 0;
  // Refuses inputs that do not fit. The other two are called only with inputs that passed.
  virtual Shape outputShape(const Shapes& inputs) const = 0;
  virtual size_t workspace(const Shapes&) const { return 0; }
  virtual Launch prepare(const Shapes& inputs, bool isHalf) const = 0;
};

std::unique_ptr<Operator> makeFft(const Attributes& attributes);
std::unique_ptr<Operator> makeSpectralFilter(const Attributes& attributes);
std::unique_ptr<Operator> makeDynamicConv(const Attributes& attributes);

inline void require(bool holds, const std::string& message) {
  if (!holds) throw std::invalid_argument(message);
}

inline int integer(const Attributes& attributes, const std::string& name, int low, int high, size_t index = 0) {
  const double value = attributes.at(name).at(index);
  require(low <= value && value <= high, name + " must be from " + std::to_string(low) + " to " + std::to_string(high));
  return static_cast<int>(value);
}

// Kernels index with int, and overshoot by up to a block.
constexpr int kMaxElements = (1 << 30) - 1;

inline int elements(const Shape& shape) {
  int64_t count = 1;
  for (const int64_t side : shape) {
    require(side > 0, "every side must be positive and known");
    require(side <= kMaxElements / count, "a tensor must have fewer than 2^30 elements");
    count *= side;
  }
  return static_cast<int>(count);
}

inline int blocksFor(int items, int perBlock) { return (items + perBlock - 1) / perBlock; }

}  // namespace edgesod
