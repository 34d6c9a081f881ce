// Runs the exported program once, with no Python: `run DATA_DIRECTORY`. README.md describes the files.
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

#include "popxl_program.h"
#include "sizes.h"

namespace {

using Bytes = std::vector<char>;

constexpr char kWeightsFormat[] = "popxl weights 2\n";

[[noreturn]] void fail(const std::string& message) {
  std::fprintf(stderr, "run: %s\n", message.c_str());
  std::exit(1);
}

void check(int status) {
  if (status) fail(popxl_last_error());
}

Bytes readFile(const std::string& path) {
  std::FILE* file = std::fopen(path.c_str(), "rb");
  if (!file) fail("cannot open " + path);
  Bytes bytes;
  char block[1 << 16];
  while (std::size_t count = std::fread(block, 1, sizeof block, file))
    bytes.insert(bytes.end(), block, block + count);
  if (std::ferror(file) || std::fclose(file)) fail("cannot read " + path);
  return bytes;
}

// Through a draft, so that a full disk leaves the last run's file as it was.
void writeFile(const std::string& path, const Bytes& bytes) {
  const std::string draft = path + ".saving";
  std::FILE* file = std::fopen(draft.c_str(), "wb");
  if (!file || std::fwrite(bytes.data(), 1, bytes.size(), file) != bytes.size() || std::fclose(file) ||
      std::rename(draft.c_str(), path.c_str())) {
    std::remove(draft.c_str());
    fail("cannot write " + path);
  }
}

void sendWeights(popxl_program* program, const std::string& path) {
  const Bytes file = readFile(path);
  std::size_t at = std::strlen(kWeightsFormat);
  if (file.size() < at || std::memcmp(file.data(), kWeightsFormat, at)) fail(path + " has another format");
  auto take = [&](std::size_t bytes) {
    if (file.size() - at < bytes) fail(path + " is cut short");
    return file.data() + (at += bytes) - bytes;
  };
  auto number = [&] {
    std::uint64_t value;
    std::memcpy(&value, take(sizeof value), sizeof value);
    return value;
  };
  for (std::size_t record = 0; record < kWeightRecords; ++record) {
    const std::uint64_t storage = number(), offset = number(), bytes = number();
    std::vector<unsigned> replicas;
    for (std::uint64_t count = number(); count; --count) replicas.push_back(number());
    const char* data = take(bytes);
    for (unsigned replica : replicas) check(popxl_write(program, storage, replica, offset, data, bytes));
  }
}

// Only Python can format a print or word a check, so this says which one was reached.
void reportHostCall(void*, unsigned call, unsigned replica, const void*) {
  std::fprintf(stderr, "run: replica %u called the host at %s\n", replica, kHostCalls[call]);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) fail("usage: run DATA_DIRECTORY");
  const std::string folder = std::string(argv[1]) + "/";
  const Bytes constants = readFile(folder + "constants.bin");
  popxl_program* program = nullptr;
  check(popxl_create(&program, constants.data(), constants.size(), kEngineOptions));
  if (!popxl_can_run(program)) {
    std::puts("The program compiles. The target is compile_only, so it was not run.");
    popxl_destroy(program);
    return 0;
  }

  std::vector<Bytes> inputs, outputs;
  for (std::size_t size : kInputBytes) {
    const std::string path = folder + "input" + std::to_string(inputs.size()) + ".bin";
    inputs.push_back(readFile(path));
    if (inputs.back().size() != size) fail(path + " must have " + std::to_string(size) + " bytes");
  }
  for (std::size_t size : kOutputBytes) outputs.emplace_back(size);
  std::vector<void*> sources, targets;
  for (Bytes& bytes : inputs) sources.push_back(bytes.data());
  for (Bytes& bytes : outputs) targets.push_back(bytes.data());

  check(popxl_attach(program));
  sendWeights(program, folder + "weights.bin");
  check(popxl_run(program, sources.data(), targets.data(), kTransfers, nullptr, reportHostCall, nullptr));
  popxl_destroy(program);
  for (std::size_t i = 0; i < outputs.size(); ++i)
    writeFile(folder + "output" + std::to_string(i) + ".bin", outputs[i]);
}
