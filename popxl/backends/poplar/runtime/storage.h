// The host's way to the variables, the constants and the remote buffers of a loaded program.
#pragma once

#include <algorithm>
#include <cstring>
#include <poplar/Engine.hpp>
#include <stdexcept>
#include <utility>

#include "model.h"
#include "popxl_program.h"

namespace popxl {

using Bytes = std::vector<char>;

class Memory {
 public:
  Memory(const Description& description, const Model& model, poplar::Engine& engine, const Bytes& constants)
      : description_(description),
        model_(model),
        engine_(engine),
        mirrors_(model.packs.size()),
        rowIsSet_(model.stored.size()) {
    for (std::size_t i = 0; i < rowIsSet_.size(); ++i) {
      if (!model.stored[i].span) rowIsSet_[i].resize(description.storage[i].rows * description.replicas);
    }
    const char* next = constants.data();
    for (const Span& span : model.constants) {
      std::copy_n(next, span.bytes, onHost(span.block).front().data() + span.offset);
      next += span.bytes;
    }
  }

  // Moves bytes from `source` into storage, or else from storage to `target`.
  void access(unsigned storage, unsigned replica, std::size_t offset, std::size_t bytes, const char* source,
              char* target) {
    const std::size_t size = description_.storage.at(storage).rows * description_.storage[storage].rowBytes;
    const bool isShared = source && replica == POPXL_ALL_REPLICAS;
    if (!bytes) return;
    if ((replica >= description_.replicas && !isShared) || offset > size || bytes > size - offset)
      throw std::runtime_error("the bytes lie outside the storage");
    if (const std::optional<Span>& span = model_.stored[storage].span) {
      if (source) return write(span->block, replica, span->offset + offset, bytes, source);
      onHost(span->block);
      std::memcpy(target, row(span->block, replica) + span->offset + offset, bytes);
      return;
    }
    for (unsigned r = isShared ? 0 : replica; r < (isShared ? description_.replicas : replica + 1); ++r)
      accessRemote(storage, r, offset, bytes, source, target);
  }

  // Sends what the host has changed, before a run.
  void toDevice() {
    for (std::size_t number = 0; number < mirrors_.size(); ++number) {
      const Pack& pack = model_.packs[number];
      Mirror& mirror = mirrors_[number];
      if (pack.broadcast && mirror.current == Mirror::kHost) {
        merge(onHost(number));
        engine_.run(mirror.rows.size() == 1 ? pack.broadcast : pack.upload);
      }
      mirror.current = pack.download ? Mirror::kDevice : Mirror::kBoth;
      if (pack.download || pack.use == Pack::kConstant) mirror.rows.clear();
    }
    for (std::size_t storage = 0; !hasRun_ && storage < rowIsSet_.size(); ++storage) {
      const Storage& known = description_.storage[storage];
      Bytes zeros(rowIsSet_[storage].empty() ? 0 : known.rowBytes);
      for (std::size_t i = 0; i < rowIsSet_[storage].size(); ++i) {
        if (std::exchange(rowIsSet_[storage][i], true)) continue;
        const std::string& handle = model_.stored[storage].remoteHandle;
        engine_.copyToRemoteBuffer(zeros.data(), handle, i % known.rows, i / known.rows);
      }
    }
    hasRun_ = true;
  }

  // The host's bytes of a pack, for its streams.
  char* row(std::size_t pack, unsigned replica) {
    std::vector<Bytes>& rows = mirrors_[pack].rows;
    return rows[rows.size() == 1 ? 0 : replica].data();
  }

 private:
  struct Mirror {
    std::vector<Bytes> rows;  // one for each replica, or just one while they are equal
    enum { kHost, kBoth, kDevice } current = kHost;
  };

  static void merge(std::vector<Bytes>& rows) {
    if (std::equal(rows.begin() + 1, rows.end(), rows.begin())) rows.resize(1);
  }

  std::vector<Bytes>& onHost(std::size_t pack) {
    Mirror& mirror = mirrors_[pack];
    if (mirror.current == Mirror::kDevice) {
      mirror.rows.assign(description_.replicas, Bytes(model_.packs[pack].bytes));
      engine_.run(model_.packs[pack].download);
      merge(mirror.rows);
      mirror.current = Mirror::kBoth;
    }
    if (mirror.rows.empty()) mirror.rows.emplace_back(model_.packs[pack].bytes);
    return mirror.rows;
  }

  void write(std::size_t pack, unsigned replica, std::size_t offset, std::size_t bytes, const char* source) {
    const bool isShared = replica == POPXL_ALL_REPLICAS || description_.replicas == 1;
    if (isShared && bytes == model_.packs[pack].bytes) mirrors_[pack] = {};  // nothing needs downloading
    std::vector<Bytes>& rows = onHost(pack);
    if (isShared) {
      for (Bytes& each : rows) std::memcpy(&each[offset], source, bytes);
    } else if (std::memcmp(row(pack, replica) + offset, source, bytes)) {
      if (rows.size() == 1) rows.resize(description_.replicas, Bytes(rows.front()));
      std::memcpy(&rows[replica][offset], source, bytes);
    }
    mirrors_[pack].current = Mirror::kHost;
  }

  void accessRemote(unsigned storage, unsigned replica, std::size_t offset, std::size_t bytes,
                    const char* source, char* target) {
    const std::size_t rows = description_.storage[storage].rows;
    const std::string& handle = model_.stored[storage].remoteHandle;
    for (std::size_t done = 0, count = 0; done < bytes; done += count) {
      Bytes whole(description_.storage[storage].rowBytes);
      const std::size_t entry = (offset + done) / whole.size(), start = (offset + done) % whole.size();
      count = std::min(bytes - done, whole.size() - start);
      char& isSet = rowIsSet_[storage][replica * rows + entry];
      if (isSet && (!source || count < whole.size()))
        engine_.copyFromRemoteBuffer(handle, whole.data(), entry, replica);
      source ? std::memcpy(&whole[start], source + done, count)
             : std::memcpy(target + done, &whole[start], count);
      if (!source) continue;
      engine_.copyToRemoteBuffer(whole.data(), handle, entry, replica);
      isSet = true;
    }
  }

  const Description& description_;
  const Model& model_;
  poplar::Engine& engine_;
  std::vector<Mirror> mirrors_;              // by pack
  std::vector<std::vector<char>> rowIsSet_;  // by remote buffer, for each replica in turn
  bool hasRun_ = false;
};

}  // namespace popxl
