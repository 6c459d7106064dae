// The tile registers of Intel's matrix unit, AMX. The intrinsics need their numbers as literals.
#pragma once

#include "simd.h"

namespace polyrail {

constexpr int kAmxRows = 16, kAmxRowBytes = 64;

// A compiler barrier, because GCC's AMX intrinsics do not declare which memory they touch.
inline void publish(const void* memory) { asm volatile("" : : "r"(memory) : "memory"); }

struct TileShape {
  int64_t rows, row_bytes = kAmxRowBytes;
};

// Gives the first registers these shapes, and sets them all to zero.
inline void shape_tiles(std::initializer_list<TileShape> shapes) {
  struct alignas(kCacheLine) {
    uint8_t palette = 1, reserved[15] = {};
    uint16_t row_bytes[16] = {};
    uint8_t rows[16] = {};
  } config;
  for (int tile = 0; TileShape shape : shapes) {
    config.row_bytes[tile] = shape.row_bytes;
    config.rows[tile++] = shape.rows;
  }
  publish(&config);
  _tile_loadconfig(&config);
}

// Whoever shapes the tiles holds one of these. Until they are released, the operating system saves
// and restores the registers on every context switch of the thread.
struct TileLease {
  ~TileLease() { _tile_release(); }
};

}  // namespace polyrail
