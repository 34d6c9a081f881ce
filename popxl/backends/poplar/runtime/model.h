// One replica's Poplar graph, with its connections to the host. The generated `build` fills it.
#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <poplar/Graph.hpp>
#include <poplar/OptionFlags.hpp>
#include <poplar/Program.hpp>
#include <poplar/Target.hpp>
#include <poplin/Convolution.hpp>
#include <string>
#include <vector>

namespace popxl {

using Options = std::map<std::string, std::string>;
poplar::OptionFlags flagsOf(const Options& options);

// A variable, which has one row, or a remote buffer.
struct Storage {
  std::size_t rows, rowBytes;
  bool isWritten;    // whether a run may change a variable
  bool hasSpareRow;  // after the others, for a store whose offset is out of range
};

struct Description {
  unsigned ipusPerReplica, replicas, ioTiles, graphs;
  std::size_t streamLimit;  // the most bytes that one Poplar stream may carry at once
  std::vector<std::size_t> inputBytes, outputBytes;
  std::vector<unsigned> prefetchDepths;  // of the inputs. With 0, each transfer waits until it is due
  std::vector<Storage> storage;
  Options engineOptions;  // those that `popxl_create` is given replace these
  Options gclOptions;
};

// A Poplar stream, which carries part of what the host sees as one block of bytes.
struct Fifo {
  enum Role { kInput, kUpload, kBroadcast, kReply, kOutput, kDownload, kHostCall, kFailure, kEvidence };
  Role role;
  unsigned number;  // of the stream, the pack, the host call or the pool
  std::size_t offset, bytes;
  std::string handle;
  poplar::DataStream stream;
};

// Variables or constants of one type that move together, since each program and stream costs code on the
// chip.
struct Pack {
  enum Use { kConstant, kReadOnly, kWritten };
  poplar::Type type;
  Use use;
  bool isSmall;  // such as a learning rate, which the host may write before every run
  std::size_t bytes = 0;
  std::vector<poplar::Tensor> tensors;
  unsigned broadcast = 0, upload = 0, download = 0;  // the numbers of its programs, where it has them
};

// Some bytes of a pack or of a pool.
struct Span {
  std::size_t block, offset, bytes;
};

// A host call sends its tensors and then its gates. The host ignores it unless all of those are true.
struct HostCall {
  std::size_t bytes = 0, gates = 0;
  std::vector<Span> evidence;  // where a check that fails leaves its tensors instead
};

class Model {
 public:
  using Graph = poplar::Graph;
  using Sequence = poplar::program::Sequence;
  using Tensor = poplar::Tensor;

  using Tensors = std::vector<Tensor>;

  // What the graph has for a Storage: a remote buffer, or else a place in a pack.
  struct Stored {
    std::optional<Span> span;
    std::string remoteHandle;
  };
  enum ProgramNumber : unsigned { kMain, kSetUp, kEvidence };

  Model(const poplar::Target& target, const Description& description);

  Graph& top() { return top_; }
  Graph& compute(unsigned ipu) { return compute_.at(ipu); }
  Graph& io(unsigned ipu) { return (io_.empty() ? compute_ : io_).at(ipu); }
  Sequence& body(unsigned graph) { return bodies_.at(graph); }
  poplin::PlanningCache* plans() { return &plans_; }
  poplar::OptionFlags gclOptions() const { return flagsOf(description_.gclOptions); }
  // False on Poplar's IPU Model and CPU device, which have no modes of arithmetic.
  bool isChip() const { return target_.getTargetType() == poplar::TargetType::IPU; }

  // Hand tensors from one part of the generated code to later ones.
  void keep(std::size_t slot, const Tensor& t);
  Tensor kept(std::size_t slot) const { return kept_.at(slot); }

  // Let the host write and read `t`, and return it.
  Tensor variable(unsigned storage, const Tensor& t);
  // Fill `t` with the next bytes of the constants when the program is loaded, and return it.
  Tensor nextConstant(const Tensor& t);

  void load(Sequence& prog, unsigned input, const Tensor& t, const char* name);
  void store(Sequence& prog, unsigned output, const Tensor& t, const char* name);

  // Calls the host with `ts`, which have `bytes`, on the replicas where `when` holds.
  Sequence hostCall(unsigned call, const Tensor& when, const Tensors& ts, std::size_t bytes,
                    const char* name);
  // Fills `t` from what the host answered to the last call.
  void reply(Sequence& prog, std::size_t offset, const Tensor& t, const char* name);
  // As `hostCall` in a branch that only some replicas take. `deferred` goes round the branch, and makes the
  // calls.
  Sequence deferCall(Graph& graph, unsigned call, const Tensor& when, const Tensors& ts, std::size_t bytes,
                     const char* name);
  Sequence deferred(const poplar::program::Program& branch, const std::vector<unsigned>& calls);
  // Keeps `ts` for the host if this is the run's first check whose `fails` holds. It needs no stream.
  // The checks that all replicas reach are counted, which shows whose failure came first.
  Sequence check(Graph& graph, bool isCounted, unsigned call, const Tensor& fails, const Tensors& ts,
                 std::size_t bytes, const char* name);

  // Remote transfers wait for `exchange`, which puts them side by side so that Poplar makes them as one.
  void remoteLoad(Graph& graph, Sequence& prog, unsigned storage, const Tensor& row, const Tensor& t,
                  const char* name);
  void remoteStore(Graph& graph, Sequence& prog, unsigned storage, const Tensor& row, const Tensor& t,
                   const char* name);
  void exchange(Sequence& prog);

  // Completes the graph, and returns the engine's programs.
  std::vector<poplar::program::Program> finish();
  std::vector<Fifo> fifos;
  std::vector<Pack> packs;
  std::vector<Stored> stored;
  std::vector<Span> constants;
  std::vector<HostCall> hostCalls;
  std::vector<std::size_t> poolBytes;

 private:
  // All transfers of a remote buffer pass through one tensor.
  struct Remote {
    unsigned storage;
    poplar::RemoteBuffer buffer;
    Tensor staging, row;
  };
  // The checks on some tiles share the room for their tensors of one type, since only the first failure is
  // kept.
  struct Pool {
    Graph* graph;
    Tensor room;
  };
  // `failure` is the number of the failed call plus one, and how many checks were reached until then.
  struct Checks {
    Tensor isClean, failure;
    Sequence count;
  };

  // Copies `t` to or from the bytes at `offset` of the host's block, and returns where they end.
  std::size_t transfer(Sequence& prog, Fifo::Role role, unsigned number, std::size_t offset, const Tensor& t,
                       const char* name);
  std::size_t bytesOf(const Tensor& t) const;
  Span packed(const Tensor& t, Pack::Use use);
  HostCall& newCall(unsigned call, const Tensors& ts, std::size_t bytes, const char* name);
  const Checks& checks();
  const Remote& remote(Graph& graph, unsigned storage, const Tensor& t, const char* name);

  const Description& description_;
  const poplar::Target& target_;
  Graph top_;
  std::vector<Graph> ipus_, compute_, io_;
  std::vector<Sequence> bodies_;
  Sequence exchange_, afterExchange_;
  std::map<unsigned, std::pair<Sequence, Sequence>> aroundBranch_;  // by deferred call
  std::optional<Checks> checks_;
  std::vector<Pool> pools_;
  unsigned replies_ = 0;
  std::vector<Tensor> kept_;
  std::vector<Remote> remotes_;
  poplin::PlanningCache plans_;
};

// The generated code defines these two.
Description describe();
void build(Model& m);

}  // namespace popxl
