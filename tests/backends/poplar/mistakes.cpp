// Small Poplar programs with one mistake each: `mistakes NAME` makes it, and `mistakes NAME mended` does not.
#include <cstdio>
#include <cstring>
#include <gcl/Collectives.hpp>
#include <poplar/Engine.hpp>
#include <popops/ElementWise.hpp>
#include <sstream>

using namespace poplar;
using namespace poplar::program;
using namespace popops::expr;

static void attempt(const char* name, bool errs) {
  auto is = [&](const char* other) { return !std::strcmp(name, other); };
  std::vector<Device> devices = DeviceManager::createDeviceManager().getDevices(TargetType::IPU, 2, {});
  Graph top(devices[0].getTarget(), replication_factor(1));
  if (!(errs && is("missing codelets"))) popops::addCodelets(top);
  if (!(errs && is("another library's codelets"))) poplin::addCodelets(top);
  Graph g = top.createVirtualGraph(0, 1472), other = top.createVirtualGraph(1472, 2944);
  auto variable = [&](Type type, Sizes shape) {
    return g.addVariable(type, shape, VariableMappingMethod::LINEAR, "v");
  };
  auto constant = [&](Type type, int value) {
    const Tensor t = g.addConstant(type, {1}, value, "c");
    g.setTileMapping(t, 0);
    return t;
  };
  Sequence prog, unused;  // the second is compiled, but never run
  const Tensor x = variable(FLOAT, {4}), y = variable(FLOAT, {4}), one = constant(FLOAT, 1);
  const Tensor target = errs ? y.slice(0, 1, 0).broadcast(4, 0) : y;
  if (!(errs && is("unwritten operand"))) prog.add(Copy(one.broadcast(4, 0), x, false, "fill"));
  popops::map(errs && is("operand on another IPU") ? other : g, Neg(_1), {x}, prog);
  const Tensor cube = x.reshape({1, 2, 2});
  poplin::matMulGrouped(g, cube, cube, prog, FLOAT, "",
                        {{"partialsType", errs && is("bad option") ? "double" : "float"}});

  if (is("unmapped operand") || is("unmapped variable")) {
    const Tensor t = g.addVariable(FLOAT, {4}, "loose");
    if (!errs) g.setTileMapping(t, 3);
    prog.add(Copy(x, t, false, "copy"));
    if (is("unmapped operand")) popops::map(g, Neg(_1), {t}, prog);
  }
  if (is("mixed types")) popops::map(g, Add(_1, _2), {x, constant(errs ? HALF : FLOAT, 1)}, prog);
  if (is("only constants")) popops::map(g, Add(_1, Cast(errs ? Any(Const(1)) : Any(_1), FLOAT)), {x}, prog);
  if (is("unsupported type")) popops::map(g, Exp(_1), {constant(errs ? INT : HALF, 1)}, prog);
  // The same call in the other form, or without the optimiser, is right.
  const OptionFlags fused = {{"forceGenerateCodelet", "true"}},
                    stepwise = {{"enableGenerateCodelet", "false"}};
  const OptionFlags &onlySteps = errs ? fused : stepwise, &onlyFused = errs ? stepwise : fused;
  const OptionFlags asWritten = {{"enableExpressionOptimizations", errs ? "true" : "false"}};
  const Tensor wide = constant(LONGLONG, 7), column = x.reshape({4, 1});
  if (is("misprinted constant")) popops::map(g, Neg(Mul(_1, Const(errs ? -1e9 : -1.5e9))), {x}, prog);
  if (is("misprinted for scalars")) popops::map(g, Neg(Mul(_1, Const(1e-30))), {one}, prog, "", onlySteps);
  if (is("fused predicate")) popops::map(g, Not(IsNaN(_1)), {errs ? x : one.broadcast(4, 0)}, prog);
  if (is("fused power")) popops::map(g, Pow(_1, _1), {constant(INT, 3)}, prog, "", onlySteps);
  if (is("lost update")) {
    const Tensor other = errs ? column.slice(0, 2, 0) : x.reshape({2, 2});
    const Any half = Cast(_1, HALF);
    popops::mapInPlace(g, Add(Cast(half, FLOAT), _2), {y.reshape({2, 2}), other}, unused);
  }
  if (is("update by nothing")) popops::mapInPlace(g, Add(_1, Const(0)), {x}, prog, "", asWritten);
  if (is("narrowed long")) popops::map(g, Cast(_1, INT), {wide}, prog, "", onlyFused);
  if (is("selected long")) popops::map(g, Select(_1, _1, Lt(_1, _1)), {wide}, prog, "", onlyFused);
  if (is("remainder of long")) popops::map(g, Rem(_1, _1), {wide}, prog, "", onlyFused);
  if (is("shifted long")) popops::map(g, errs ? Any(Shr(_1, _1)) : Any(ShrSE(_1, _1)), {wide}, prog);
  if (is("long constant")) popops::map(g, Min(_1, Const(INT64_MAX)), {wide}, prog, "", asWritten);
  if (is("nested to the right")) {
    Any sum = _1;
    for (int i = 0; i < 23; ++i) sum = Add(_1, sum);
    popops::map(g, sum, {x}, prog, "", asWritten);
  }
  if (is("forced on a broadcast")) popops::map(g, Add(_1, _2), {x, column}, prog, "", onlySteps);
  if (is("bad option of a map"))
    popops::map(g, Neg(_1), {x}, prog, "", {{"forceGenerateCodelet", errs ? "on" : "true"}});
  if (is("maximum of halves")) {  // of -inf it is finite, so the cast back does not fail
    const Tensor halves = popops::map(g, Log(_1), {constant(HALF, 0)}, prog);
    const Tensor most = popops::reduce(g, halves, HALF, {0}, popops::Operation::MAX, prog);
    popops::cast(g, errs ? halves : most, INT, prog);
  }
  if (is("copy between types")) prog.add(Copy(x, variable(errs ? INT : FLOAT, {4}), false, "copy"));
  if (is("copy to a broadcast")) prog.add(Copy(x, target, false, "copy"));
  if (is("map to a broadcast")) popops::mapWithOutput(g, Neg(_1), {x}, target, prog);
  if (is("write to a constant")) popops::mapInPlace(g, Neg(_1), {errs ? one : x}, prog);
  if (is("overlapping output")) popops::mapWithOutput(g, Neg(_1), {x.reverse(0)}, errs ? x : y, prog);
  if (is("division by zero")) popops::map(g, Divide(Const(1), _1), {constant(INT, !errs)}, prog);
  if (is("offset out of range")) {
    popops::dynamicSlice(g, x.reshape({2, 2}), constant(UNSIGNED_INT, errs ? 2 : 1), {0}, {1}, prog);
  }
  if (is("narrow plain table")) {
    const Tensor rows = constant(UNSIGNED_INT, 0).reshape({1, 1}).broadcast(8, 0);
    const Tensor table = variable(FLOAT, {170'000, 1});
    const popops::SlicePlan plan = popops::embedding::plan(g, FLOAT, 170'000, 1, {8}, {});
    popops::multiSlice(g, table, rows, {0}, {1}, unused, errs ? popops::SlicePlan() : plan, {}, "lookup");
  }
  if (is("linear table")) {
    const Sizes shape = {20000, 16};
    const Tensor table =
        errs ? variable(FLOAT, shape) : popops::createSliceableTensor(g, FLOAT, shape, {0}, {1});
    popops::dynamicSlice(g, table, constant(UNSIGNED_INT, 0), {0}, {1}, unused);
  }
  if (is("two live temporaries") || is("written in pieces")) {
    Tensor halves[2];
    for (Tensor& t : halves) {
      g.setTileMapping(t = g.addVariable(FLOAT, {100'000}, "large"), 7);
      const std::size_t size = errs && is("written in pieces") ? 1 : t.dim(0);
      unused.add(Copy(one.broadcast(size, 0), t.slice(0, size, 0), false, "fill"));
      if (is("two live temporaries") && errs) continue;
      unused.add(Copy(t.slice(0, 4, 0), y, false, "use"));
    }
    if (errs) unused.add(Copy(halves[0].slice(0, 4, 0), y, false, "use"));
  }
  if (is("lookup of shorts") || is("plan for sums") || is("plan for nothing")) {
    const Type type = errs && is("lookup of shorts") ? SHORT : SIGNED_CHAR;
    const OptionFlags options = {{"operationForUpdate", errs && is("plan for sums") ? "add" : "none"},
                                 {"usedForSlice", "false"},
                                 {"usedForUpdate", errs && is("plan for nothing") ? "false" : "true"}};
    popops::multiUpdate(g, variable(type, {4, 2}), variable(type, {1, 1, 2}), variable(UNSIGNED_INT, {1, 1}),
                        {0}, {1}, unused, popops::embedding::plan(g, type, 4, 2, {1}, options), options,
                        "update");
  }
  if (is("bad pass"))
    poplin::matMulGrouped(g, cube, cube, prog, FLOAT, "",
                          {{errs ? "pass" : "fullyConnectedPass", "TRAINING_WU"}});

  Engine engine(top, {prog, unused}, {});
  devices[0].attach();
  engine.load(devices[0]);
  engine.run(0);
}

// Those whose names start with "replicas:".
static void attemptReplicated(const char* name, bool errs) {
  auto is = [&](const char* other) { return !std::strcmp(name, other); };
  Device device = errs && is("serialised model")
                      ? [] {
                          IPUModel model("ipu2");
                          model.numIPUs = 2;
                          return model.createDevice();
                        }()
                      : std::move(DeviceManager::createDeviceManager().getDevices(TargetType::IPU, 2, {})[0]);
  Graph g(device.getTarget(), replication_factor(2));
  popops::addCodelets(g);
  Sequence prog, branch, loop;
  const Tensor index = g.addReplicationIndexConstant().reshape({1});
  g.setTileMapping(index, 0);
  const Tensor row = popops::map(g, Mul(_1, Const(0u)), {index}, prog);
  const Tensor source = errs && is("false declaration") ? index : row;
  const Tensor condition = popops::map(g, Equal(_1, _2), {source, row}, prog).reshape({});
  const DataStream stream = g.addHostToDeviceFIFO("in", UNSIGNED_INT, 1, ReplicatedStreamMode::BROADCAST);
  if (is("remote copy in a branch")) {
    branch.add(Copy(row, g.addRemoteBuffer("far", UNSIGNED_INT, 1, 1, true, false), row, "store"));
  } else if (is("collective in a branch")) {
    gcl::allGatherCrossReplica(g, row, branch, {gcl::CommGroupType::CONSECUTIVE, 2, 1}, "gather", {});
  } else {
    branch.add(Repeat(2, Call(g.addFunction(Copy(stream, row, false, "load")), "call"), "loop"));
  }
  if (!(errs && std::strstr(name, "in a branch"))) prog.add(AssumeEqualAcrossReplicas(condition));
  loop.add(If(condition, branch, Sequence(), "branch"));
  if (errs && is("stale declaration")) popops::mapInPlace(g, Not(_1), {condition}, loop);
  prog.add(Repeat(2, loop, "loop"));

  Executable executable = compileGraph(g, {prog}, {});
  std::stringstream saved;
  executable.serialize(saved);
  Engine engine(std::move(executable), {});
  device.attach();
  engine.load(device);
  const std::size_t bytes = errs && is("overrun") ? 8 : 4;
  engine.connectStreamToCallback("in", errs && is("second callback"),
                                 [=](void* data) { std::memset(data, 0, bytes); });
  engine.run(0);
}

// The mistakes in a compute set. They share a process, which compiles the codelet once.
static void attemptVertices(const std::string& name) {
  IPUModel model("ipu2");
  Device device = model.createDevice();
  Graph g(device.getTarget(), replication_factor(1));
  std::stringstream codelet(
      "#include <poplar/Vertex.hpp>\nusing namespace poplar;\nclass Last : public Vertex {\n public:\n"
      "  Input<Vector<float>> x;\n  Output<Vector<float>> y;\n"
      "  bool compute() { return y[0] = x[1], true; }\n};\n");
  if (name != "no codelet") g.addCodelets(codelet, "-O2");
  const Tensor x = g.addConstant(name == "wrong type" ? INT : FLOAT, {2}, 1, "x");
  const Tensor y = g.addVariable(FLOAT, {4}, "y");
  g.setTileMapping(x, 5);
  g.setTileMapping(y.slice(0, 1, 0), 5);
  if (name != "half mapped") g.setTileMapping(y.slice(1, 4, 0), 5);
  const ComputeSet set = g.addComputeSet("set");
  for (unsigned i = 0; i < 2; ++i) {
    const VertexRef v = g.addVertex(set, "Last");
    const unsigned first = name == "overlapping outputs" ? 0 : 2 * i;
    g.connect(v[name == "unknown field" ? "z" : "x"], name == "short field"         ? x.slice(0, 1, 0)
                                                      : name == "reading an output" ? y.slice(0, 2, 0)
                                                                                    : x);
    if (name != "loose field")
      g.connect(v["y"], name == "constant output" ? x : y.slice(first, first + 2, 0));
    if (name != "no tile") g.setTileMapping(v, name == "another tile" ? 6 : 5);
    if (name != "no estimate") g.setPerfEstimate(v, 1);
  }
  Sequence prog;
  prog.add(Execute(set, "set"));
  const unsigned read = name == "unwritten output";
  popops::addCodelets(g);
  popops::map(g, Neg(_1), {y.slice(read, read + 1, 0)}, prog);
  Engine engine(g, {prog}, {});
  device.attach();
  engine.load(device);
  engine.run(0);
}

int main(int argc, char** argv) {
  if (!std::strcmp(argv[1], "vertices")) {
    for (int i = 2; i < argc; ++i) {
      try {
        attemptVertices(argv[i]);
        std::puts("it runs");
      } catch (const std::exception& error) {
        std::puts(error.what());
      }
    }
    return 0;
  }
  try {
    std::strncmp(argv[1], "replicas: ", 10) ? attempt(argv[1], argc == 2)
                                            : attemptReplicated(argv[1] + 10, argc == 2);
  } catch (const std::exception& error) {
    std::puts(error.what());
    return 1;
  }
}
