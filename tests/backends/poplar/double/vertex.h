// What a codelet includes as <poplar/Vertex.hpp>. Each access to a field is checked.
#pragma once

#include <cstddef>

namespace mock {

struct Span {
  void* data;
  std::size_t count;
};

void checkPosition(const Span& field, long long position);
// These follow the chip's modes.
float widened(unsigned short bits);
unsigned short narrowed(float value);

}  // namespace mock

// It converts only when it is told to, so no arithmetic on it compiles.
struct half {
  half() = default;
  explicit half(float value) : bits(mock::narrowed(value)) {}
  explicit operator float() const { return mock::widened(bits); }
  unsigned short bits;
};

namespace poplar {

class Vertex {};

template <class Element>
struct Vector;
template <class Field>
struct Input;
template <class Field>
struct Output;

template <class Element>
struct Output<Vector<Element>> : mock::Span {
  Element& operator[](long long position) const {
    mock::checkPosition(*this, position);
    return static_cast<Element*>(data)[position];
  }
};

template <class Element>
struct Input<Vector<Element>> : Output<Vector<const Element>> {};

}  // namespace poplar
