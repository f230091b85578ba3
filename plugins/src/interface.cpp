// The C interface: schemas, attribute parsing, and the end of every exception.
#include <algorithm>
#include <cmath>
#include <cstdio>

#include "edgesod.h"
#include "operator.h"

using namespace edgesod;

struct EdgesodOperator {
  std::unique_ptr<Operator> op;
  Shapes shapes;
  bool isHalf = false;
  bool needsWorkspace = false;
  Launch launch;
};

namespace {

constexpr EdgesodAttribute kRank{"rank", 0, 1, nullptr}, kOnesided{"onesided", 0, 1, nullptr},
    kScale{"scale", 1, 1, nullptr};
constexpr EdgesodAttribute kFft[] = {kRank, {"inverse", 0, 1, nullptr}, kOnesided, {"length", 0, 1, nullptr}, kScale};
constexpr EdgesodAttribute kFilter[] = {kRank, kOnesided, kScale};
constexpr EdgesodAttribute kConv[] = {{"dilations", 0, 2, nullptr}};

constexpr struct {
  EdgesodSchema schema;
  std::unique_ptr<Operator> (*make)(const Attributes&);
} kOperators[] = {
    {{"FFT", std::size(kFft), kFft}, makeFft},
    {{"SpectralFilter", std::size(kFilter), kFilter}, makeSpectralFilter},
    {{"DynamicConv", std::size(kConv), kConv}, makeDynamicConv},
};

thread_local char lastError[256];

template <class Work>
int guarded(Work work) noexcept {
  try {
    work();
    return 0;
  } catch (const std::exception& error) {
    std::snprintf(lastError, sizeof lastError, "%s", error.what());
    return 1;
  }
}

Attributes parse(const EdgesodSchema& schema, const EdgesodAttribute* given, int count) {
  Attributes attributes;
  for (int i = 0; i < schema.attribute_count; ++i) {
    const EdgesodAttribute& wanted = schema.attributes[i];
    const std::string name = wanted.name;
    const auto* found = std::find_if(given, given + count, [&](auto& one) { return one.values && name == one.name; });
    require(found != given + count, "the attribute " + name + " is missing");
    require(!found->is_float == !wanted.is_float && found->count == wanted.count,
            name + " must be " + std::to_string(wanted.count) + (wanted.is_float ? " float" : " int32"));
    for (int j = 0; j < wanted.count; ++j) {
      const double value = wanted.is_float ? double{static_cast<const float*>(found->values)[j]}
                                           : static_cast<const int32_t*>(found->values)[j];
      require(std::isfinite(value), name + " must be finite");
      attributes[name].push_back(value);
    }
  }
  return attributes;
}

Shapes checked(const Operator& op, const EdgesodShape* inputs, int count) {
  Shapes shapes;
  for (int i = 0; i < count; ++i) {
    require(0 < inputs[i].rank && inputs[i].rank <= EDGESOD_MAX_RANK, "an input must have 1 to 8 axes");
    elements(shapes.emplace_back(inputs[i].sides, inputs[i].sides + inputs[i].rank));
  }
  elements(op.outputShape(shapes));
  return shapes;
}

}  // namespace

const EdgesodSchema* edgesod_schema(int32_t index) {
  return static_cast<size_t>(index) < std::size(kOperators) ? &kOperators[index].schema : nullptr;
}

const char* edgesod_last_error() { return lastError; }

EdgesodOperator* edgesod_create(const char* name, const EdgesodAttribute* attributes, int32_t count) {
  std::unique_ptr<EdgesodOperator> made;
  const int failed = guarded([&] {
    made = std::make_unique<EdgesodOperator>();
    for (const auto& [schema, make] : kOperators) {
      if (std::string(name) == schema.name) made->op = make(parse(schema, attributes, count));
    }
    require(made->op != nullptr, std::string("there is no operator ") + name);
  });
  return failed ? nullptr : made.release();
}

int32_t edgesod_output_count(const EdgesodOperator* op) { return op->op->outputCount(); }

int edgesod_output_shape(const EdgesodOperator* op, const EdgesodShape* inputs, int32_t count, EdgesodShape* output) {
  return guarded([&] {
    const Shape shape = op->op->outputShape(checked(*op->op, inputs, count));
    output->rank = static_cast<int32_t>(shape.size());
    std::copy(shape.begin(), shape.end(), output->sides);
  });
}

int edgesod_workspace(const EdgesodOperator* op, const EdgesodShape* inputs, int32_t count, size_t* bytes) {
  return guarded([&] { *bytes = op->op->workspace(checked(*op->op, inputs, count)); });
}

int edgesod_prepare(EdgesodOperator* op, const EdgesodShape* inputs, int32_t count, int32_t is_half) {
  const int failed = guarded([&] {
    Shapes shapes = checked(*op->op, inputs, count);
    if (op->launch && shapes == op->shapes && op->isHalf == (is_half != 0)) return;
    op->launch = op->op->prepare(shapes, is_half != 0);
    op->needsWorkspace = op->op->workspace(shapes) > 0;
    op->shapes = std::move(shapes);
    op->isHalf = is_half != 0;
  });
  if (failed) op->launch = nullptr;
  return failed;
}

int edgesod_enqueue(EdgesodOperator* op, const void* const* inputs, void* const* outputs, void* workspace,
                    void* stream) {
  return guarded([&] {
    if (!op->launch) throw std::logic_error("the operator is not prepared");
    if (op->needsWorkspace && !workspace) throw std::logic_error("the workspace is missing");
    op->launch({inputs, outputs, workspace, stream});
  });
}

void edgesod_destroy(EdgesodOperator* op) { delete op; }
