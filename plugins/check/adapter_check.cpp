// Takes each plugin of a built library through what TensorRT does with it, short of enqueue, and without a GPU.
#include <NvInferRuntime.h>
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <memory>
#include <string>
#include <vector>

using namespace nvinfer1;
using Sides = std::vector<int64_t>;

#define EXPECT(holds) \
  if (!(holds)) std::exit(std::printf("line %d: %s\n", __LINE__, #holds) != 0)

namespace {

// TensorRT's expression classes forward to an implementation, which for us knows only constants.
struct Side final : IDimensionExpr, apiv::VDimensionExpr {
  explicit Side(int64_t side) : value(side) { mImpl = this; }
  ~Side() noexcept override = default;
  bool isConstant() const override { return value >= 0; }
  int64_t getConstantValue() const override { return value; }
  bool isSizeTensor() const override { return false; }
  int64_t value;
};

struct Builder final : IExprBuilder, apiv::VExprBuilder {
  Builder() { mImpl = this; }
  ~Builder() noexcept override = default;
  const IDimensionExpr* constant(int64_t value) override { return &sides.emplace_back(value); }
  const IDimensionExpr* operation(DimensionOperation, const IDimensionExpr&, const IDimensionExpr&) override {
    return nullptr;
  }
  const IDimensionExpr* declareSizeTensor(int32_t, const IDimensionExpr&, const IDimensionExpr&) override {
    return nullptr;
  }
  std::deque<Side> sides;
};

struct Case {
  std::string name;
  std::vector<PluginField> fields;
  std::vector<Sides> inputs;
  int32_t outputs;
  Sides output;
  size_t workspace;
};

template <class Capability>
Capability& as(IPluginV3& plugin, PluginCapabilityType type) {
  return *static_cast<Capability*>(plugin.getCapabilityInterface(type));
}

void checkBuild(IPluginV3& plugin, const Case& test) {
  auto& build = as<IPluginV3OneBuild>(plugin, PluginCapabilityType::kBUILD);
  const auto count = static_cast<int32_t>(test.inputs.size());
  Builder builder;
  std::vector<DimsExprs> in(count), out(test.outputs);
  std::vector<DynamicPluginTensorDesc> all(count + test.outputs);
  for (int32_t i = 0; i < count; ++i) {
    for (const int64_t side : test.inputs[i]) {
      in[i].d[in[i].nbDims++] = builder.constant(side);
      all[i].desc.dims.d[all[i].desc.dims.nbDims++] = side;
    }
  }
  EXPECT(build.getNbOutputs() == test.outputs);
  EXPECT(!build.getOutputShapes(in.data(), count, nullptr, 0, out.data(), test.outputs, builder));
  Sides found;
  for (int32_t i = 0; i < out.back().nbDims; ++i) found.push_back(out.back().d[i]->getConstantValue());
  EXPECT(found == test.output);
  EXPECT(build.getWorkspaceSize(all.data(), count, &all[count], test.outputs) == test.workspace);
  in[0].d[0] = builder.constant(-1);
  EXPECT(build.getOutputShapes(in.data(), count, nullptr, 0, out.data(), test.outputs, builder));

  const auto lastIsSupported = [&] {
    return build.supportsFormatCombination(count + test.outputs - 1, all.data(), count, test.outputs);
  };
  for (const DataType type : {DataType::kINT8, DataType::kFLOAT, DataType::kHALF}) {
    for (auto& one : all) one.desc.type = type;
    std::vector<DataType> inputs(count, type), outputs(test.outputs, DataType::kBOOL);
    EXPECT(!build.getOutputDataTypes(outputs.data(), test.outputs, inputs.data(), count) && outputs.back() == type);
    EXPECT(lastIsSupported() == (type != DataType::kINT8));
  }
  all.back().desc.format = TensorFormat::kHWC8;
  EXPECT(!lastIsSupported());
  all.back().desc = {{}, DataType::kFLOAT, TensorFormat::kLINEAR, 0};
  EXPECT(!lastIsSupported());
}

void check(IPluginCreatorV3One& creator, const Case& test) {
  const PluginFieldCollection given{static_cast<int32_t>(test.fields.size()), test.fields.data()}, none{0, nullptr};
  EXPECT(test.name == creator.getPluginName() && creator.getFieldNames()->nbFields == given.nbFields);
  EXPECT(!creator.createPlugin("", &none, TensorRTPhase::kBUILD));
  std::unique_ptr<IPluginV3> plugin(creator.createPlugin("", &given, TensorRTPhase::kBUILD));
  EXPECT(plugin);
  plugin.reset(plugin->clone());
  checkBuild(*plugin, test);

  const auto serialised = [&] {
    const auto* fields = as<IPluginV3OneRuntime>(*plugin, PluginCapabilityType::kRUNTIME).getFieldsToSerialize();
    EXPECT(fields->nbFields == given.nbFields);
    for (int32_t i = 0; i < given.nbFields; ++i) {
      const PluginField &a = fields->fields[i], &b = given.fields[i];
      EXPECT(!std::strcmp(a.name, b.name) && a.type == b.type && a.length == b.length);
      EXPECT(!std::memcmp(a.data, b.data, 4 * a.length));
    }
    return fields;
  };
  plugin.reset(creator.createPlugin("", serialised(), TensorRTPhase::kRUNTIME));
  EXPECT(plugin);
  plugin.reset(as<IPluginV3OneRuntime>(*plugin, PluginCapabilityType::kRUNTIME).attachToContext(nullptr));
  serialised();
  checkBuild(*plugin, test);
  EXPECT(as<IPluginV3OneCore>(*plugin, PluginCapabilityType::kCORE).getPluginNamespace() == std::string("edgesod"));
}

}  // namespace

int main(int, char** arguments) {
  void* library = dlopen(arguments[1], RTLD_NOW);
  EXPECT(library && dlsym(library, "setLoggerFinder") && dlsym(library, "getCreators"));
  int32_t count = 0;
  auto* creators = reinterpret_cast<IPluginCreatorInterface* const* (*)(int32_t&)>(dlsym(library, "getCreators"))(count);

  const int32_t zero = 0, one = 1, two = 2, length = 13, dilations[] = {2, 3};
  const float half = 0.5f;
  const auto whole = [](const char* name, const int32_t* values, int32_t size = 1) {
    return PluginField(name, values, PluginFieldType::kINT32, size);
  };
  const PluginField rank = whole("rank", &two), scale("scale", &half, PluginFieldType::kFLOAT32, 1);
  const Case cases[] = {
      {"FFT", {rank, whole("inverse", &one), whole("onesided", &one), whole("length", &length), scale},
       {{3, 4, 7}, {3, 4, 7}}, 1, {3, 4, 13}, 3 * 4 * 13 * 8},
      {"SpectralFilter", {rank, whole("onesided", &zero), scale}, {{8, 1, 28, 28}, {1, 6, 28, 28}}, 2, {8, 6, 28, 28}, 0},
      {"DynamicConv", {whole("dilations", dilations, 2)}, {{2, 1, 9, 8}, {2, 1, 3, 3}}, 1, {2, 1, 9, 8}, 0},
  };
  EXPECT(static_cast<size_t>(count) == std::size(cases));
  for (int32_t i = 0; i < count; ++i) check(*static_cast<IPluginCreatorV3One*>(creators[i]), cases[i]);
  std::printf("%d plugins pass against the headers of TensorRT %d.%d\n", count, NV_TENSORRT_MAJOR, NV_TENSORRT_MINOR);
}
