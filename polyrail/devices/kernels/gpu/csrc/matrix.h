// How values lie in memory. All arithmetic is in float32, whatever the element type.
#pragma once

#include "platform.h"

namespace polyrail {

struct Half {
  uint16_t bits;

  Half() = default;
  DEVICE explicit Half(float value) : bits(to_half_bits(value)) {}
  DEVICE operator float() const { return from_half_bits(bits); }
};

// bfloat16 is defined here, because HIP's own type differs between its versions.
struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;
  DEVICE explicit BFloat16(float value) {
    uint32_t wide = __float_as_uint(value);
    bits = value != value ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;  // ties to even
  }
  DEVICE operator float() const { return __uint_as_float(uint32_t(bits) << 16); }
};

using Element = POLYRAIL_ELEMENT;

// The elements in the widest load. A kernel falls back to one at a time where rows do not allow it.
constexpr int kVector = 16 / sizeof(Element);

// Neighbouring elements that one instruction moves.
template <int kWidth>
struct alignas(kWidth * sizeof(Element)) Pack {
  Element values[kWidth];

  DEVICE static Pack load(const Element* from) { return *reinterpret_cast<const Pack*>(from); }
  DEVICE void store(Element* to) const { *reinterpret_cast<Pack*>(to) = *this; }
  DEVICE float operator[](int i) const { return values[i]; }
  DEVICE void set(int i, float value) { values[i] = Element(value); }
};

// As in entry_points.py. A vector is one row, and an absent argument is all zeros.
template <class T>
struct Matrix {
  T* data;
  int64_t stride;
  int rows, columns;

  DEVICE T* operator[](int64_t row) const { return data + row * stride; }
};

using Elements = Matrix<Element>;

DEVICE bool starts_vector(const Element* address) {
  return reinterpret_cast<uint64_t>(address) % sizeof(Pack<kVector>) == 0;
}

// Divides the packs of a row among the block's threads. A thread gets the same packs on every call.
template <int kWidth, class Visit>
DEVICE void for_each_pack(int columns, Visit visit) {
  for (int column = threadIdx.x * kWidth; column < columns; column += blockDim.x * kWidth)
    visit(column);
}

}  // namespace polyrail
