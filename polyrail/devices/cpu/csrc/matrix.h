#pragma once

#include <cstdint>

namespace polyrail {

// Borrowed memory, as rows that are each contiguous. `data` is null for an absent argument.
template <class T>
struct Matrix {
  T* data = nullptr;
  int64_t rows = 0, columns = 0, stride = 0;

  T* operator[](int64_t row) const { return data + row * stride; }
  explicit operator bool() const { return data != nullptr; }
};

}  // namespace polyrail
