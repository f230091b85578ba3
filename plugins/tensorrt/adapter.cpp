// Every operator of the C interface as an IPluginV3, for TensorRT 10.3 to 11.x. It links no TensorRT library.
#include <NvInferRuntime.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstring>
#include <deque>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "edgesod.h"

using namespace nvinfer1;

namespace {

constexpr char kNamespace[] = "edgesod", kVersion[] = "1";

std::atomic<ILoggerFinder*> loggerFinder{nullptr};

// Runs `work`. If it throws, logs why and returns `failure`.
template <class Result, class Work>
Result guarded(const EdgesodSchema& schema, Result failure, Work work) noexcept {
  try {
    return work();
  } catch (const std::exception& error) {
    char message[512];
    std::snprintf(message, sizeof message, "edgesod %s: %s", schema.name, error.what());
    ILoggerFinder* finder = loggerFinder;
    if (ILogger* logger = finder ? finder->findLogger() : nullptr) {
      logger->log(ILogger::Severity::kERROR, message);
    } else {
      std::fprintf(stderr, "%s\n", message);
    }
    return failure;
  }
}

int32_t ensure(int status) {
  if (status) throw std::runtime_error(edgesod_last_error());
  return 0;
}

PluginField fieldOf(const EdgesodAttribute& attribute) {
  const auto type = attribute.is_float ? PluginFieldType::kFLOAT32 : PluginFieldType::kINT32;
  return {attribute.name, attribute.values, type, attribute.count};
}

template <class DimsAt>
std::vector<EdgesodShape> shapesOf(int32_t count, DimsAt dimsAt) {
  std::vector<EdgesodShape> shapes(count);
  for (int32_t i = 0; i < count; ++i) {
    const Dims dims = dimsAt(i);
    shapes[i].rank = dims.nbDims;
    std::copy_n(dims.d, std::clamp(dims.nbDims, 0, EDGESOD_MAX_RANK), shapes[i].sides);
  }
  return shapes;
}

class Plugin final : public IPluginV3, public IPluginV3OneCore, public IPluginV3OneBuild, public IPluginV3OneRuntime {
 public:
  // The fields come from the parser, or from `getFieldsToSerialize` of the plugin that was built.
  Plugin(const EdgesodSchema& schema, const PluginFieldCollection& given) : schema_(schema) {
    std::vector<EdgesodAttribute> attributes;
    for (int32_t i = 0; i < given.nbFields; ++i) {
      const PluginField& field = given.fields[i];
      const bool isFloat = field.type == PluginFieldType::kFLOAT32;
      if (!field.data || field.length < 1 || (!isFloat && field.type != PluginFieldType::kINT32)) continue;
      auto& [name, words] = stored_.emplace_back(field.name, std::vector<int32_t>(field.length));
      std::memcpy(words.data(), field.data, sizeof(int32_t) * words.size());
      attributes.push_back({name.c_str(), isFloat, field.length, words.data()});
      fields_.push_back(fieldOf(attributes.back()));
    }
    collection_ = {static_cast<int32_t>(fields_.size()), fields_.data()};
    op_.reset(edgesod_create(schema.name, attributes.data(), collection_.nbFields));
    ensure(!op_);
  }

  IPluginCapability* getCapabilityInterface(PluginCapabilityType type) noexcept override {
    if (type == PluginCapabilityType::kBUILD) return static_cast<IPluginV3OneBuild*>(this);
    if (type == PluginCapabilityType::kRUNTIME) return static_cast<IPluginV3OneRuntime*>(this);
    return static_cast<IPluginV3OneCore*>(this);
  }

  // A clone has its own cuFFT plan, so execution contexts share nothing.
  IPluginV3* clone() noexcept override {
    return guarded<IPluginV3*>(schema_, nullptr, [&] { return new Plugin(schema_, collection_); });
  }
  IPluginV3* attachToContext(IPluginResourceContext*) noexcept override { return clone(); }

  const char* getPluginName() const noexcept override { return schema_.name; }
  const char* getPluginVersion() const noexcept override { return kVersion; }
  const char* getPluginNamespace() const noexcept override { return kNamespace; }
  int32_t getNbOutputs() const noexcept override { return edgesod_output_count(op_.get()); }
  const PluginFieldCollection* getFieldsToSerialize() noexcept override { return &collection_; }

  int32_t getOutputDataTypes(DataType* outputs, int32_t count, const DataType* inputs,
                             int32_t) const noexcept override {
    std::fill_n(outputs, count, inputs[0]);
    return 0;
  }

  bool supportsFormatCombination(int32_t position, const DynamicPluginTensorDesc* all, int32_t,
                                 int32_t) noexcept override {
    const PluginTensorDesc& one = all[position].desc;
    return one.format == TensorFormat::kLINEAR && one.type == all[0].desc.type &&
           (one.type == DataType::kFLOAT || one.type == DataType::kHALF);
  }

  // Shapes must be static, as they are in every bundle.
  int32_t getOutputShapes(const DimsExprs* inputs, int32_t count, const DimsExprs*, int32_t, DimsExprs* outputs,
                          int32_t outputCount, IExprBuilder& builder) noexcept override {
    return guarded(schema_, -1, [&] {
      const auto shapes = shapesOf(count, [&](int32_t i) {
        Dims dims{inputs[i].nbDims, {}};
        std::transform(inputs[i].d, inputs[i].d + dims.nbDims, dims.d,
                       [](auto* side) { return side->isConstant() ? side->getConstantValue() : -1; });
        return dims;
      });
      EdgesodShape shape;
      ensure(edgesod_output_shape(op_.get(), shapes.data(), count, &shape));
      for (int32_t i = 0; i < outputCount; ++i) {
        outputs[i].nbDims = shape.rank;
        std::transform(shape.sides, shape.sides + shape.rank, outputs[i].d,
                       [&](int64_t side) { return builder.constant(side); });
      }
      return 0;
    });
  }

  int32_t configurePlugin(const DynamicPluginTensorDesc*, int32_t, const DynamicPluginTensorDesc*,
                          int32_t) noexcept override {
    return 0;
  }

  size_t getWorkspaceSize(const DynamicPluginTensorDesc* inputs, int32_t count, const DynamicPluginTensorDesc*,
                          int32_t) const noexcept override {
    return guarded<size_t>(schema_, 0, [&] {
      size_t bytes = 0;
      const auto shapes = shapesOf(count, [&](int32_t i) { return inputs[i].desc.dims; });
      ensure(edgesod_workspace(op_.get(), shapes.data(), count, &bytes));
      return bytes;
    });
  }

  int32_t onShapeChange(const PluginTensorDesc* inputs, int32_t count, const PluginTensorDesc*,
                        int32_t) noexcept override {
    return guarded(schema_, -1, [&] {
      const auto shapes = shapesOf(count, [&](int32_t i) { return inputs[i].dims; });
      return ensure(edgesod_prepare(op_.get(), shapes.data(), count, inputs[0].type == DataType::kHALF));
    });
  }

  int32_t enqueue(const PluginTensorDesc*, const PluginTensorDesc*, const void* const* inputs, void* const* outputs,
                  void* workspace, cudaStream_t stream) noexcept override {
    return guarded(schema_, -1, [&] { return ensure(edgesod_enqueue(op_.get(), inputs, outputs, workspace, stream)); });
  }

 private:
  const EdgesodSchema& schema_;
  std::deque<std::pair<std::string, std::vector<int32_t>>> stored_;  // growing it moves no element
  std::vector<PluginField> fields_;
  PluginFieldCollection collection_{};
  std::unique_ptr<EdgesodOperator, void (*)(EdgesodOperator*)> op_{nullptr, edgesod_destroy};
};

class Creator final : public IPluginCreatorV3One {
 public:
  explicit Creator(const EdgesodSchema& schema) : schema_(schema), fields_(schema.attribute_count) {
    std::transform(schema.attributes, schema.attributes + schema.attribute_count, fields_.begin(), fieldOf);
    collection_ = {schema.attribute_count, fields_.data()};
  }

  IPluginV3* createPlugin(const char*, const PluginFieldCollection* fields, TensorRTPhase) noexcept override {
    const PluginFieldCollection none{0, nullptr};
    return guarded<IPluginV3*>(schema_, nullptr, [&] { return new Plugin(schema_, fields ? *fields : none); });
  }

  const PluginFieldCollection* getFieldNames() noexcept override { return &collection_; }
  const char* getPluginName() const noexcept override { return schema_.name; }
  const char* getPluginVersion() const noexcept override { return kVersion; }
  const char* getPluginNamespace() const noexcept override { return kNamespace; }

 private:
  const EdgesodSchema& schema_;
  std::vector<PluginField> fields_;
  PluginFieldCollection collection_{};
};

}  // namespace

extern "C" EDGESOD_API void setLoggerFinder(ILoggerFinder* finder) { loggerFinder = finder; }

extern "C" EDGESOD_API IPluginCreatorInterface* const* getCreators(int32_t& count) {
  // They are never destroyed, since TensorRT's registry may outlive this library's statics.
  static const auto* const creators = [] {
    auto* all = new std::vector<IPluginCreatorInterface*>;
    for (int32_t i = 0; edgesod_schema(i); ++i) all->push_back(new Creator(*edgesod_schema(i)));
    return all;
  }();
  count = static_cast<int32_t>(creators->size());
  return creators->data();
}
