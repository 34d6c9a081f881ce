// Lets the host stop a run that is under way.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <thread>

namespace popxl {

struct Cancelled {};

// While one lives, `poll_cancellation` on its thread asks `should_stop` a few times a second.
class Cancellation {
 public:
  explicit Cancellation(std::function<bool()> should_stop);
  ~Cancellation();

  // The one that applies to this thread, if any. Workers adopt that of the job they join.
  static Cancellation*& current();

  // Only the creating thread consults the host; others see its last answer.
  bool requested();

 private:
  std::function<bool()> should_stop_;
  std::thread::id owner_ = std::this_thread::get_id();
  std::chrono::steady_clock::time_point next_poll_;
  std::atomic<bool> requested_ = false;
  Cancellation* outer_;
};

// Throws Cancelled if the run should stop. It reads the clock, so call it at most every microsecond or so.
void poll_cancellation();

// A loop that cannot be split into tasks polls after this many elements, or this many of a product's terms.
inline constexpr int64_t kPollElements = 1 << 20, kPollMultiplyAdds = 1 << 24;

// Calls visit(0) to visit(length - 1), polling if they are many.
template <class Visit>
inline void for_each_polling(int64_t length, Visit visit) {
  for (int64_t begin = 0; begin < length; begin += kPollElements) {
    if (length >= kPollElements) poll_cancellation();
    const int64_t end = std::min(begin + kPollElements, length);
    for (int64_t i = begin; i < end; ++i) visit(i);
  }
}

// Polls whenever the work that it is told of adds up to `interval`.
class WorkMeter {
 public:
  explicit WorkMeter(int64_t interval) : interval_(interval) {}

  void add(int64_t work) {
    unpolled_ += work;
    if (unpolled_ < interval_) return;
    unpolled_ = 0;
    poll_cancellation();
  }

 private:
  int64_t interval_;
  int64_t unpolled_ = 0;
};

}  // namespace popxl
