#pragma once

#include <cstddef>
#include <new>

namespace popxl {

// Working memory that a kernel declares `thread_local`. It grows during the first run and is then reused.
class Scratch {
 public:
  Scratch() = default;
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() { ::operator delete(data_, kAlignment); }

  // The contents are arbitrary, and lost when a later call asks for more.
  template <class T>
  T* reserve(size_t count) {
    if (count * sizeof(T) > bytes_) {
      void* grown = ::operator new(count * sizeof(T), kAlignment);
      ::operator delete(data_, kAlignment);
      data_ = grown;
      bytes_ = count * sizeof(T);
    }
    return static_cast<T*>(data_);
  }

 private:
  static constexpr std::align_val_t kAlignment{64};
  void* data_ = nullptr;
  size_t bytes_ = 0;
};

}  // namespace popxl
