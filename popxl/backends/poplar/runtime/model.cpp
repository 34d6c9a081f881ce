// What the generated code builds its graph with.
#include "model.h"

#include <algorithm>
#include <gcl/TileAllocation.hpp>
#include <poplin/codelets.hpp>
#include <popnn/codelets.hpp>
#include <popops/codelets.hpp>
#include <stdexcept>
#include <utility>

#include "tensors.h"

namespace popxl {

Tensor linear(Graph& graph, const Type& type, Shape shape, const char* name, unsigned firstTile) {
  Tensor t = graph.addVariable(type, std::vector<std::size_t>(shape), name);
  poputil::mapTensorLinearlyWithOffset(graph, t, firstTile % graph.getTarget().getNumTiles());
  return t;
}

Tensor fresh(Graph& graph, const Tensor& t, Sequence& prog, const char* name) {
  Tensor copy = linear(graph, t.elementType(), {t.numElements()}, name).reshape(t.shape());
  prog.add(Copy(t, copy, false, name));
  return copy;
}

Tensor repeated(Tensor t, Shape shape) {
  unsigned axis = 0;
  for (std::size_t size : shape) {
    if (t.dim(axis) != size) t = t.broadcast(size, axis);
    ++axis;
  }
  return t;
}

namespace {

// Splits the last axis of `t` into `count` windows of `length` elements that start `step` apart.
Tensor windows(const Tensor& t, std::size_t count, std::size_t step, std::size_t length) {
  const unsigned last = t.rank() - 1;
  auto window = [&](std::size_t i) { return t.slice(i * step, i * step + length, last).expand({last}); };
  if (count == 1) return window(0);
  std::vector<Tensor> parts;
  if (length <= step) {  // all but the last are the starts of whole rows
    std::vector<std::size_t> shape = t.shape();
    shape.back() = count - 1;
    shape.push_back(step);
    parts = {t.slice(0, (count - 1) * step, last).reshape(shape).slice(0, length, last + 1),
             window(count - 1)};
  } else {
    for (std::size_t i = 0; i < count; ++i) parts.push_back(window(i));
  }
  return poplar::concat(parts, last);
}

}  // namespace

Tensor strided(const Tensor& t, std::size_t offset, Shape shape,
               std::initializer_list<std::ptrdiff_t> strides) {
  const std::size_t* sizes = shape.begin();
  std::vector<std::ptrdiff_t> steps;
  std::size_t length = 1;
  for (std::ptrdiff_t stride : strides) {
    const std::size_t step = stride < 0 ? -stride : stride, reach = (sizes[steps.size()] - 1) * step;
    if (stride < 0) offset -= reach;
    length += reach;
    steps.push_back(step);
  }
  // Split the axes off from the one with the longest step, and then put them in their order.
  std::vector<unsigned> places(steps.size());
  Tensor view = t.flatten().slice(offset, offset + length, 0);
  for (unsigned place = 0; place < steps.size(); ++place) {
    const std::size_t axis = std::max_element(steps.begin(), steps.end()) - steps.begin();
    length -= (sizes[axis] - 1) * steps[axis];
    view = windows(view, sizes[axis], steps[axis], length);
    if (strides.begin()[axis] < 0) view = view.reverse(place);
    places[axis] = place;
    steps[axis] = -1;
  }
  return view.squeeze({steps.size()}).dimShuffle(places);
}

Tensor replicaIndex(Graph& graph) {
  Tensor index = graph.addReplicationIndexConstant();
  graph.setTileMapping(index, 0);
  return index.reshape({});
}

poplin::ConvParams windowed(poplin::ConvParams params, std::vector<unsigned> stride, std::vector<int> padding,
                            std::vector<unsigned> dilation) {
  auto amounts = [&](std::size_t first, int sign) {
    std::vector<unsigned> result;
    for (std::size_t i = 0; i < stride.size(); ++i) result.push_back(std::max(sign * padding[first + i], 0));
    return result;
  };
  params.inputTransform.paddingLower = amounts(0, 1);
  params.inputTransform.paddingUpper = amounts(stride.size(), 1);
  params.inputTransform.truncationLower = amounts(0, -1);
  params.inputTransform.truncationUpper = amounts(stride.size(), -1);
  params.outputTransform.stride = stride;
  params.kernelTransform.dilation = dilation;
  return params;
}

Sequence only(const Call& call) {
  Sequence sequence;
  sequence.add(call);
  return sequence;
}

OptionFlags flagsOf(const Options& options) {
  OptionFlags flags;
  for (const auto& [key, value] : options) flags.set(key, value);
  return flags;
}

namespace {

constexpr std::size_t kSmallBytes = 64, kPackBytes = 16 << 20;

// A block of another size would overrun the host's array.
void checkSize(std::size_t bytes, std::size_t expected, const char* name) {
  if (bytes == expected) return;
  throw std::runtime_error(std::string(name) + ": the tensor has " + std::to_string(bytes) +
                           " bytes, but the host has " + std::to_string(expected));
}

void fill(Graph& graph, Sequence& prog, const Tensor& t, unsigned value) {
  const Tensor all = constant(graph, t.elementType(), {t.numElements()}, value);
  prog.add(Copy(all, t.flatten(), false, "fill"));
}

}  // namespace

Model::Model(const poplar::Target& target, const Description& description)
    : stored(description.storage.size()),
      description_(description),
      target_(target),
      top_(target, poplar::replication_factor(description.replicas)),
      bodies_(description.graphs) {
  popops::addCodelets(top_);
  poplin::addCodelets(top_);
  popnn::addCodelets(top_);
  const unsigned tiles = target.getTilesPerIPU(), io = tiles > 1 ? description.ioTiles : 0;
  if (io >= tiles) throw std::runtime_error("numIOTiles must be below " + std::to_string(tiles));
  ipus_.reserve(description.ipusPerReplica);
  for (unsigned ipu = 0; ipu < description.ipusPerReplica; ++ipu) {
    (io ? ipus_ : compute_).push_back(top_.createVirtualGraph(ipu * tiles, (ipu + 1) * tiles));
    if (!io) continue;
    Graph& whole = ipus_.back();
    io_.push_back(whole.createVirtualGraph(gcl::perIPUTiles(top_, 0, io, true, true)));
    compute_.push_back(whole.createVirtualGraph(gcl::perIPUTiles(top_, io, tiles - io, true, true)));
  }
}

void Model::keep(std::size_t slot, const Tensor& t) {
  if (kept_.size() <= slot) kept_.resize(slot + 1);
  kept_[slot] = t;
}

std::size_t Model::bytesOf(const Tensor& t) const {
  return t.numElements() * target_.getTypeSize(t.elementType());
}

Span Model::packed(const Tensor& t, Pack::Use use) {
  const std::size_t bytes = bytesOf(t);
  const bool isSmall = use != Pack::kConstant && bytes <= kSmallBytes;
  auto pack = std::find_if(packs.begin(), packs.end(), [&](const Pack& p) {
    return p.type == t.elementType() && p.use == use && p.isSmall == isSmall && p.bytes + bytes <= kPackBytes;
  });
  if (pack == packs.end()) pack = packs.insert(pack, {t.elementType(), use, isSmall});
  if (bytes) pack->tensors.push_back(t.flatten());
  pack->bytes += bytes;
  return {std::size_t(pack - packs.begin()), pack->bytes - bytes, bytes};
}

Tensor Model::variable(unsigned storage, const Tensor& t) {
  const Storage& known = description_.storage.at(storage);
  checkSize(bytesOf(t), known.rowBytes, "a variable");
  stored[storage].span = packed(t, known.isWritten ? Pack::kWritten : Pack::kReadOnly);
  return t;
}

Tensor Model::nextConstant(const Tensor& t) {
  constants.push_back(packed(t, Pack::kConstant));
  return t;
}

void Model::load(Sequence& prog, unsigned input, const Tensor& t, const char* name) {
  transfer(prog, Fifo::kInput, input, 0, t, name);
}

void Model::store(Sequence& prog, unsigned output, const Tensor& t, const char* name) {
  transfer(prog, Fifo::kOutput, output, 0, t, name);
}

std::size_t Model::transfer(Sequence& prog, Fifo::Role role, unsigned number, std::size_t offset,
                            const Tensor& t, const char* name) {
  static const char* const kRoles[] = {"input",    "upload", "broadcast", "reply",   "output",
                                       "download", "call",   "failure",   "evidence"};
  const bool toDevice = role < Fifo::kOutput, isUsers = role == Fifo::kInput || role == Fifo::kOutput;
  if (isUsers)
    checkSize(bytesOf(t), (toDevice ? description_.inputBytes : description_.outputBytes).at(number), name);
  const Type type = t.elementType();
  const std::size_t size = target_.getTypeSize(type), total = t.numElements();
  for (std::size_t start = 0, count = 0; start < total; start += count, offset += count * size) {
    count = std::min(total - start, description_.streamLimit / size);
    auto fifo = isUsers ? fifos.begin() : fifos.end();  // only the user's streams are used more than once
    while (fifo != fifos.end() && (fifo->role != role || fifo->number != number || fifo->offset != offset))
      ++fifo;
    if (fifo == fifos.end()) {
      using Mode = poplar::ReplicatedStreamMode;
      const Mode mode = role == Fifo::kBroadcast ? Mode::BROADCAST : Mode::REPLICATE;
      OptionFlags options;
      if (role == Fifo::kInput && description_.prefetchDepths.at(number))
        options.set("bufferingDepth", std::to_string(description_.prefetchDepths[number]));
      const std::string handle = kRoles[role] + std::to_string(number) + "+" + std::to_string(offset);
      const poplar::DataStream stream = toDevice
                                            ? top_.addHostToDeviceFIFO(handle, type, count, mode, options)
                                            : top_.addDeviceToHostFIFO(handle, type, count);
      fifo = fifos.insert(fifo, {role, number, offset, count * size, handle, stream});
    }
    const Tensor piece = t.flatten().slice(start, start + count, 0);
    // Rearranging on the host spares the device a second copy of what moves only between runs.
    const bool onHost = role == Fifo::kUpload || role == Fifo::kBroadcast || role == Fifo::kDownload ||
                        role == Fifo::kEvidence;
    prog.add(toDevice ? Copy(fifo->stream, piece, onHost, name) : Copy(piece, fifo->stream, onHost, name));
  }
  return offset;
}

HostCall& Model::newCall(unsigned call, const Tensors& ts, std::size_t bytes, const char* name) {
  if (hostCalls.size() <= call) hostCalls.resize(call + 1);
  for (const Tensor& t : ts) hostCalls[call].bytes += bytesOf(t);
  checkSize(hostCalls[call].bytes, bytes, name);
  return hostCalls[call];
}

Sequence Model::hostCall(unsigned call, const Tensor& when, const Tensors& ts, std::size_t bytes,
                         const char* name) {
  // What follows a failed check is computed from bad values, so the host does not see it.
  const Tensor gates = poplar::concat({when.flatten(), checks().isClean.flatten()}, 0);
  newCall(call, ts, bytes, name).gates = bytesOf(gates);
  Sequence prog;
  std::size_t offset = 0;
  for (const Tensor& t : ts) offset = transfer(prog, Fifo::kHostCall, call, offset, t, name);
  transfer(prog, Fifo::kHostCall, call, offset, gates, name);
  // The next input may be the host's answer, so Poplar must not merge its copy with these.
  prog.add(poplar::program::Sync(poplar::SyncType::INTERNAL));
  return prog;
}

void Model::reply(Sequence& prog, std::size_t offset, const Tensor& t, const char* name) {
  transfer(prog, Fifo::kReply, replies_++, offset, t, name);
}

Sequence Model::deferCall(Graph& graph, unsigned call, const Tensor& when, const Tensors& ts,
                          std::size_t bytes, const char* name) {
  auto& [before, after] = aroundBranch_[call];
  Sequence prog;
  Tensors copies;
  for (const Tensor& t : ts) copies.push_back(fresh(graph, t, prog, name));
  const Tensor isDue = fresh(graph, when, prog, name);
  for (const Tensor& t : copies) fill(graph, before, t, 0);
  fill(graph, before, isDue, 0);
  after = hostCall(call, isDue, copies, bytes, name);
  return prog;
}

Sequence Model::deferred(const poplar::program::Program& branch, const std::vector<unsigned>& calls) {
  Sequence prog;
  for (unsigned call : calls) prog.add(aroundBranch_.at(call).first);
  prog.add(branch);
  for (unsigned call : calls) prog.add(aroundBranch_.at(call).second);
  return prog;
}

const Model::Checks& Model::checks() {
  if (!checks_) {
    Graph& graph = compute(0);
    checks_ = Checks{linear(graph, BOOL, {1}, "checks").reshape({}),
                     linear(graph, UNSIGNED_INT, {2}, "checks"), Sequence()};
    if (description_.replicas > 1) {
      Sequence count;
      popops::mapInPlace(graph, Add(_1, Const(1u)), {checks_->failure.slice(1, 2, 0)}, count, "checks",
                         kStepwise);
      checks_->count = only(Call(top_.addFunction(count), "checks"));
    }
  }
  return *checks_;
}

Sequence Model::check(Graph& graph, bool isCounted, unsigned call, const Tensor& fails, const Tensors& ts,
                      std::size_t bytes, const char* name) {
  HostCall& known = newCall(call, ts, bytes, name);
  const Checks& state = checks();
  const Sequence count = isCounted ? state.count : Sequence();  // twice, to order those in between too
  Sequence keep, test = count, prog;
  std::map<std::size_t, std::size_t> taken;  // elements, by pool
  for (const Tensor& t : ts) {
    const Type type = t.elementType();
    auto pool = std::find_if(pools_.begin(), pools_.end(), [&](const Pool& p) {
      return p.graph == &graph && p.room.elementType() == type;
    });
    if (pool == pools_.end()) pool = pools_.insert(pool, {&graph, linear(graph, type, {1}, "evidence")});
    const std::size_t number = pool - pools_.begin(), size = pool->room.numElements();
    const std::size_t start = taken[number], end = taken[number] += t.numElements();
    if (end > size)
      pool->room = poplar::concat({pool->room, linear(graph, type, {end - size}, "evidence")}, 0);
    keep.add(Copy(t.flatten(), pool->room.slice(start, end, 0), false, name));
    known.evidence.push_back({number, start * target_.getTypeSize(type), bytesOf(t)});
  }
  fill(graph, keep, state.failure.slice(0, 1, 0), call + 1);
  fill(graph, keep, state.isClean, 0);
  test.add(If(fails.reshape({}), keep, count, name));
  prog.add(If(state.isClean, test, Sequence(), name));
  return prog;
}

const Model::Remote& Model::remote(Graph& graph, unsigned storage, const Tensor& t, const char* name) {
  const Storage& known = description_.storage.at(storage);
  checkSize(bytesOf(t), known.rowBytes, name);
  for (const Remote& made : remotes_) {
    if (made.storage == storage) return made;
  }
  const std::string& handle = stored[storage].remoteHandle = "remote" + std::to_string(storage);
  const std::size_t size = t.numElements(), rows = known.rows + known.hasSpareRow;
  remotes_.push_back({storage, top_.addRemoteBuffer(handle, t.elementType(), size, rows, true, false),
                      linear(graph, t.elementType(), {size}, handle.c_str(), storage),
                      linear(graph, UNSIGNED_INT, {1}, handle.c_str(), storage)});
  return remotes_.back();
}

void Model::remoteLoad(Graph& graph, Sequence& prog, unsigned storage, const Tensor& row, const Tensor& t,
                       const char* name) {
  const Remote& r = remote(graph, storage, t, name);
  prog.add(Copy(row, r.row, false, name));
  exchange_.add(Copy(r.buffer, r.staging, r.row, name));
  afterExchange_.add(Copy(r.staging, t.flatten(), false, name));
}

void Model::remoteStore(Graph& graph, Sequence& prog, unsigned storage, const Tensor& row, const Tensor& t,
                        const char* name) {
  const Remote& r = remote(graph, storage, t, name);
  prog.add(Copy(row, r.row, false, name));
  prog.add(Copy(t.flatten(), r.staging, false, name));
  exchange_.add(Copy(r.staging, r.buffer, r.row, name));
}

void Model::exchange(Sequence& prog) {
  prog.add(std::exchange(exchange_, Sequence()));
  prog.add(std::exchange(afterExchange_, Sequence()));
}

std::vector<poplar::program::Program> Model::finish() {
  Sequence main, setUp, evidence;
  if (checks_) {
    fill(compute(0), main, checks_->isClean, 1);
    fill(compute(0), main, checks_->failure, 0);
  }
  main.add(bodies_.back());
  if (checks_) transfer(main, Fifo::kFailure, 0, 0, checks_->failure, "checks");
  for (const Pool& pool : pools_) {
    fill(*pool.graph, setUp, pool.room, 0);
    poolBytes.push_back(transfer(evidence, Fifo::kEvidence, poolBytes.size(), 0, pool.room, "evidence"));
  }
  std::vector<poplar::program::Program> all = {main, setUp, evidence};
  for (unsigned number = 0; number < packs.size(); ++number) {
    Pack& pack = packs[number];
    if (!pack.bytes) continue;
    auto program = [&](Fifo::Role role) {
      Sequence prog;
      transfer(prog, role, number, 0, poplar::concat(pack.tensors, 0), "weights");
      all.push_back(prog);
      return all.size() - 1;
    };
    pack.broadcast = program(Fifo::kBroadcast);
    if (pack.use != Pack::kConstant && description_.replicas > 1) pack.upload = program(Fifo::kUpload);
    if (pack.use == Pack::kWritten) pack.download = program(Fifo::kDownload);
  }
  for (std::size_t i = 0; i < stored.size(); ++i) {  // what no op uses stays on the host
    if (stored[i].span || !stored[i].remoteHandle.empty()) continue;
    const std::size_t bytes = description_.storage[i].rows * description_.storage[i].rowBytes;
    stored[i].span = Span{packs.size(), 0, bytes};
    packs.push_back({BOOL, Pack::kReadOnly, false, bytes});
  }
  return all;
}

}  // namespace popxl
