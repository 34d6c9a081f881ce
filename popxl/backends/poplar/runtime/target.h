// What the program is compiled for and runs on, as POPXL_POPLAR_TARGET chooses: KIND[:ARCHITECTURE[:TILES]].
#pragma once

#include <cstdlib>
#include <poplar/Device.hpp>
#include <poplar/DeviceManager.hpp>
#include <poplar/IPUModel.hpp>
#include <poplar/OptionFlags.hpp>
#include <poplar/Target.hpp>
#include <stdexcept>
#include <string>
#include <vector>

namespace popxl {

class Machine {
 public:
  explicit Machine(unsigned ipus) : ipus_(std::to_string(ipus) + " IPUs"), target(choose(ipus)) {}

  bool canRun() const { return !devices_.empty(); }

  // Tells apart the targets that need other executables. It is empty where Poplar cannot serialise one.
  std::string identity() const {
    if (target.getTargetType() != poplar::TargetType::IPU) return "";
    const std::string architecture = target.getTargetArchString();
    return (canRun() ? "attached " : "offline ") + architecture + ", " + ipus_ + " of " +
           std::to_string(target.getTilesPerIPU()) + " tiles";
  }

  poplar::Device& attach() {
    if (!canRun()) {
      throw std::runtime_error("the program compiled for " + ipus_ +
                               ", but POPXL_POPLAR_TARGET=compile_only has no device to run it on");
    }
    for (poplar::Device& device : devices_) {
      if (device.attach()) return device;
    }
    throw std::runtime_error("every device of " + ipus_ + " is in use");
  }

 private:
  poplar::Target choose(unsigned ipus) {
    const char* given = std::getenv("POPXL_POPLAR_TARGET");
    const std::string choice = given && *given ? given : "ipu";
    std::vector<std::string> words(1);
    for (char c : choice) c == ':' ? words.push_back("") : words.back().push_back(c);
    const std::string architecture = words.size() > 1 ? words[1] : "ipu2";
    const std::string tiles = words.size() > 2 ? words[2] : "1472";
    const bool isCount = tiles.size() < 5 && std::to_string(std::atoi(tiles.c_str())) == tiles;
    if (words[0] == "compile_only" && words.size() <= 2)
      return poplar::Target::createIPUTarget(ipus, architecture);
    if (words[0] == "ipu_model" && words.size() <= 3 && isCount && std::atoi(tiles.c_str()) > 0) {
      poplar::IPUModel model(architecture.c_str());
      model.numIPUs = ipus, model.tilesPerIPU = std::atoi(tiles.c_str()), model.compileIPUCode = false;
      devices_.push_back(model.createDevice());
    } else if (choice == "cpu") {
      if (ipus > 1) {
        throw std::runtime_error("Poplar's CPU device is one IPU, but the program needs " + ipus_ +
                                 ". Set POPXL_POPLAR_TARGET=ipu_model");
      }
      devices_.push_back(poplar::Device::createCPUDevice());
    } else if (choice == "ipu") {
      managers_.push_back(poplar::DeviceManager::createDeviceManager());
      devices_ = managers_.back().getDevices(poplar::TargetType::IPU, ipus, poplar::OptionFlags());
      if (devices_.empty()) {
        throw std::runtime_error("there is no device of " + ipus_ +
                                 ". POPXL_POPLAR_TARGET=ipu_model, cpu or compile_only needs none");
      }
    } else {
      throw std::runtime_error(
          "POPXL_POPLAR_TARGET must be ipu, ipu_model[:ARCHITECTURE[:TILES]], cpu or "
          "compile_only[:ARCHITECTURE], not " +
          choice);
    }
    return devices_.front().getTarget();
  }

  const std::string ipus_;
  std::vector<poplar::DeviceManager> managers_;  // one, and only for hardware
  std::vector<poplar::Device> devices_;

 public:
  const poplar::Target target;
};

}  // namespace popxl
