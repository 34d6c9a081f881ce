// The process's one thread pool.
#pragma once

#include <cstdint>

namespace popxl {

// The caller and the workers. By default, the size of the affinity mask.
int thread_count();

// Waits until the pool is idle, then resizes it.
void set_thread_count(int count);

void run_tasks(int64_t count, void (*task)(const void* closure, int64_t index), const void* closure);

// Runs task(0) to task(count - 1) and waits for them. Each thread starts on its own run of neighbouring
// indices, so equal splits keep data in the same core's cache, and then helps the others. With one task, or
// when the pool is taken, the caller runs them all. Cancellation is polled between tasks.
template <class Task>
void parallel_for(int64_t count, const Task& task) {
  if (count == 1) return task(int64_t{0});
  run_tasks(
      count, [](const void* closure, int64_t index) { (*static_cast<const Task*>(closure))(index); }, &task);
}

}  // namespace popxl
