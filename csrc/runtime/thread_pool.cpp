#include "runtime/thread_pool.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "runtime/cancellation.h"
#include "runtime/require.h"
#include "runtime/scratch.h"

namespace popxl {
namespace {

// Long enough to bridge the small kernels between two large ones, and the Python between two runs.
constexpr std::chrono::microseconds kSpinTime{500};
constexpr int kMaxThreads = 1024;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

int available_cores() {
#if defined(__linux__)
  cpu_set_t mask;
  if (sched_getaffinity(0, sizeof mask, &mask) == 0) return std::max(1, CPU_COUNT(&mask));
#endif
  return static_cast<int>(std::max(1u, std::thread::hardware_concurrency()));
}

struct Job {
  void (*task)(const void*, int64_t) = nullptr;
  const void* closure = nullptr;
  Cancellation* cancellation = nullptr;
};

class Pool {
 public:
  explicit Pool(int threads) : threads_(threads) {}

  int threads() const { return threads_.load(std::memory_order_relaxed); }

  // False if another job holds the pool.
  bool try_run(int64_t count, const Job& job) {
    if (threads() == 1 || taken_.exchange(true, std::memory_order_acquire)) return false;
    const Release release{taken_};
    if (shares_.empty()) start_workers();
    const int64_t parts = static_cast<int64_t>(shares_.size());
    for (int64_t part = 0; part < parts; ++part) {
      shares_[part].next.store((count * part + parts - 1) / parts, std::memory_order_relaxed);
      shares_[part].end = (count * (part + 1) + parts - 1) / parts;
    }
    job_ = job;
    open_job();
    work(0);
    close_job();
    if (failed_.load(std::memory_order_relaxed)) {
      failed_ = false;
      std::rethrow_exception(std::exchange(failure_, nullptr));
    }
    return true;
  }

  void resize(int threads) {
    while (taken_.exchange(true, std::memory_order_acquire)) std::this_thread::yield();
    const Release release{taken_};
    {
      const std::lock_guard lock(sleep_mutex_);
      stopping_ = true;
    }
    wake_.notify_all();
    for (std::thread& worker : workers_) worker.join();
    workers_.clear();
    shares_.clear();
    stopping_ = false;
    threads_ = threads;
  }

 private:
  struct Release {
    std::atomic<bool>& flag;
    ~Release() { flag.store(false, std::memory_order_release); }
  };

  struct alignas(64) Share {
    std::atomic<int64_t> next = 0;
    int64_t end = 0;
  };

  // `state_` holds the job's number, whether workers may still join it, and how many are inside. The caller
  // waits only for those inside, so a sleeping worker never delays a job.
  static constexpr uint64_t kOpen = 1 << 16, kInside = kOpen - 1, kJobNumber = kOpen << 1;

  void start_workers() {
    shares_ = std::vector<Share>(threads());
    try {
      for (int index = 1; index < threads(); ++index) workers_.emplace_back([this, index] { serve(index); });
    } catch (const std::system_error&) {  // the system allows no more, so the others take their shares
    }
  }

  void open_job() {
    state_.fetch_add(kJobNumber | kOpen);
    if (sleepers_.load() > 0) {
      const std::lock_guard lock(sleep_mutex_);
      wake_.notify_all();
    }
  }

  void close_job() {
    state_.fetch_and(~kOpen);
    for (int64_t spins = 1; state_.load(std::memory_order_acquire) & kInside; ++spins) {
      relax();
      if (spins % 1024 != 0) continue;
      if (job_.cancellation) job_.cancellation->requested();  // passes the host's answer on to the workers
      std::this_thread::yield();
    }
  }

  void work(int index) {
    try {
      for (size_t turn = 0; turn < shares_.size(); ++turn) {
        Share& share = shares_[(index + turn) % shares_.size()];
        while (!failed_.load(std::memory_order_relaxed)) {
          const int64_t next = share.next.fetch_add(1, std::memory_order_relaxed);
          if (next >= share.end) break;
          poll_cancellation();
          job_.task(job_.closure, next);
        }
      }
    } catch (...) {
      if (!failed_.exchange(true)) failure_ = std::current_exception();
    }
  }

  void serve(int index) {
    uint64_t served = 0;
    while (wait_for_job(served)) {
      uint64_t state = state_.load();
      while ((state & kOpen) && !state_.compare_exchange_weak(state, state + 1)) {
      }
      served = state / kJobNumber;
      if (!(state & kOpen)) continue;
      Cancellation::current() = job_.cancellation;
      Scratch::release_all();
      work(index);
      state_.fetch_sub(1, std::memory_order_release);
    }
  }

  // False once the pool is stopping.
  bool wait_for_job(uint64_t served) {
    const auto ready = [&] { return state_.load() / kJobNumber != served || stopping_.load(); };
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    for (int spins = 1; !ready(); ++spins) {
      relax();
      if (spins % 64 != 0 || std::chrono::steady_clock::now() < deadline) continue;
      std::unique_lock lock(sleep_mutex_);
      ++sleepers_;
      wake_.wait(lock, ready);
      --sleepers_;
    }
    return !stopping_;
  }

  alignas(64) std::atomic<uint64_t> state_ = 0;
  Job job_;
  alignas(64) std::atomic<bool> taken_ = false;
  alignas(64) std::atomic<int> threads_;
  std::atomic<int> sleepers_ = 0;
  std::atomic<bool> stopping_ = false;
  std::atomic<bool> failed_ = false;
  std::exception_ptr failure_;
  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  std::mutex sleep_mutex_;
  std::condition_variable wake_;
};

// Never destroyed: workers may outlive static destructors, and a forked child has no threads to join.
Pool*& pool() {
  static Pool* instance = [] {
    pthread_atfork(nullptr, nullptr, [] { pool() = new Pool(pool()->threads()); });
    return new Pool(std::min(available_cores(), kMaxThreads));
  }();
  return instance;
}

}  // namespace

int thread_count() { return pool()->threads(); }

void set_thread_count(int count) {
  require(count >= 1 && count <= kMaxThreads, "the thread count must be from 1 to 1024");
  // The pool would wait for the job that the handler interrupted.
  require(!Cancellation::current(), "a signal handler cannot change the thread count during a run");
  pool()->resize(count);
}

void run_tasks(int64_t count, void (*task)(const void*, int64_t), const void* closure) {
  if (count <= 0 || pool()->try_run(count, {task, closure, Cancellation::current()})) return;
  for (int64_t index = 0; index < count; ++index) {
    poll_cancellation();
    task(closure, index);
  }
}

}  // namespace popxl
