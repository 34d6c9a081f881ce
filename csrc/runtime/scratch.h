#pragma once

#include <cstddef>

namespace popxl {

// Working memory that a kernel declares `thread_local`. A thread's are all cut from one block, which its next
// kernel uses again. So they take what the hungriest kernel needs, and only the first run allocates.
class Scratch {
 public:
  Scratch() = default;
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  // The contents are arbitrary, and lost when a later call asks for more.
  template <class T>
  T* reserve(size_t count) {
    if (count * sizeof(T) > bytes_) grow(count * sizeof(T));
    return static_cast<T*>(data_);
  }

  // Takes back all of this thread's, before it starts on a kernel.
  static void release_all();

 private:
  void grow(size_t bytes);

  void* data_ = nullptr;
  size_t bytes_ = 0;
  Scratch* earlier_ = nullptr;  // the one that this thread reserved before
};

}  // namespace popxl
