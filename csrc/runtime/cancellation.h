// Lets the host stop a run that is under way.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <thread>

namespace popxl {

struct Cancelled {};

// While one lives, `poll_cancellation` on its thread asks `should_stop` a few times a second.
class Cancellation {
 public:
  explicit Cancellation(std::function<bool()> should_stop);
  ~Cancellation();

  // The one that governs this thread, if any. Workers adopt that of the job they join.
  static Cancellation*& current();

  // Only the creating thread consults the host; others see its last answer.
  bool requested();

 private:
  std::function<bool()> should_stop_;
  std::thread::id owner_ = std::this_thread::get_id();
  std::chrono::steady_clock::time_point next_question_;
  std::atomic<bool> requested_ = false;
  Cancellation* outer_;
};

// Throws Cancelled if the run should stop. It reads the clock, so call it at most every microsecond or so.
void poll_cancellation();

}  // namespace popxl
