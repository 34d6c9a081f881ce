#include "runtime/cancellation.h"

#include <utility>

namespace popxl {
namespace {

constexpr std::chrono::milliseconds kPollInterval{100};

}  // namespace

Cancellation::Cancellation(std::function<bool()> should_stop)
    : should_stop_(std::move(should_stop)),
      next_poll_(std::chrono::steady_clock::now() + kPollInterval),
      outer_(std::exchange(current(), this)) {}

Cancellation::~Cancellation() { current() = outer_; }

Cancellation*& Cancellation::current() {
  thread_local Cancellation* active = nullptr;
  return active;
}

bool Cancellation::requested() {
  if (!requested_.load(std::memory_order_relaxed) && std::this_thread::get_id() == owner_) {
    const auto now = std::chrono::steady_clock::now();
    if (now >= next_poll_) {
      next_poll_ = now + kPollInterval;
      requested_.store(should_stop_(), std::memory_order_relaxed);
    }
  }
  return requested_.load(std::memory_order_relaxed);
}

void poll_cancellation() {
  Cancellation* cancellation = Cancellation::current();
  if (cancellation && cancellation->requested()) throw Cancelled{};
}

}  // namespace popxl
