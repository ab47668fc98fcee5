// A reduction of arrays in GPU memory. It gives the same bits as the CPU's.
#pragma once

#include "reduction.h"

namespace sdmacoll {

constexpr u32 kReduceBlock = 256;  // threads

// No address need be aligned. The target may be exactly one of the sources, if their values are of
// one size; no other overlap is allowed.
struct GpuReduce {
  u64 sources;  // source i is at sources + i * stride, and they are reduced from left to right
  u64 stride;
  u64 own;  // but source `own_index`, if there is one, is here
  u64 target;
  u64 elements;
  u32 own_index;
  u32 source_count;
  u32 ranks;  // what AVG divides by
  u32 blocks;
  Reduction reduction;
  bool from_partials;
  bool to_partials;
};

// The few values that a thread takes at a time. One loop moves pieces for every op and type, and
// chooses only the arithmetic, which keeps compiling quick. All threads choose alike.
struct alignas(16) Piece {
  u64 low, high;
};

template <class T>
union Lanes {
  Piece piece;
  T of[sizeof(Piece) / sizeof(T)];
};

template <class Format>
constexpr u32 kLanes =
    sizeof(typename Format::Value) <= 4 ? 4 : sizeof(Piece) / sizeof(typename Format::Value);

SDMACOLL_FN Piece load_piece(u64 address, u32 bytes) {
  if (bytes == 16 && address % 16 == 0) return *reinterpret_cast<const Piece*>(address);
  if (bytes == 8 && address % 8 == 0) return {*reinterpret_cast<const u64*>(address), 0};
  if (bytes == 4 && address % 4 == 0) return {*reinterpret_cast<const u32*>(address), 0};
  Piece piece{0, 0};
  for (u32 i = bytes; i-- != 0;)
    piece = {piece.low << 8 | reinterpret_cast<const u8*>(address)[i],
             piece.high << 8 | piece.low >> 56};
  return piece;
}

SDMACOLL_FN void store_piece(u64 address, u32 bytes, Piece piece) {
  if (bytes == 16 && address % 16 == 0) {
    *reinterpret_cast<Piece*>(address) = piece;
  } else if (bytes == 8 && address % 8 == 0) {
    *reinterpret_cast<u64*>(address) = piece.low;
  } else if (bytes == 4 && address % 4 == 0) {
    *reinterpret_cast<u32*>(address) = static_cast<u32>(piece.low);
  } else {
    for (u32 i = 0; i < bytes; ++i)
      reinterpret_cast<u8*>(address)[i] =
          static_cast<u8>((i < 8 ? piece.low : piece.high) >> i % 8 * 8);
  }
}

struct PieceShape {
  u32 lanes, source_bytes, target_bytes, values_in_element;

  template <u8 kOp, class In, class Out>
  SDMACOLL_FN void run(u32 values) {
    *this = {kLanes<In>, sizeof(typename In::Stored), sizeof(typename Out::Stored), values};
  }
};

// Adds one source to the values so far.
struct JoinPiece {
  Piece so_far, next;
  bool is_first;

  template <u8 kOp, class In, class Out>
  SDMACOLL_FN void run(u32) {
    const Lanes<typename In::Stored> taken{next};
    Lanes<typename In::Value> values{so_far};
    for (u32 i = 0; i < kLanes<In>; ++i) {
      const auto value = Scalars<kOp, In, Out>::take(taken.of[i]);
      values.of[i] = is_first ? value : combine<kOp>(values.of[i], value);
    }
    so_far = values.piece;
  }
};

struct FinishPiece {
  Piece piece;
  u32 divisor;

  template <u8 kOp, class In, class Out>
  SDMACOLL_FN void run(u32) {
    const Lanes<typename In::Value> values{piece};
    Lanes<typename Out::Stored> given{piece};
    for (u32 i = 0; i < kLanes<In>; ++i)
      given.of[i] = Scalars<kOp, In, Out>::give(values.of[i], divisor);
    piece = given.piece;
  }
};

// One thread's share.
SDMACOLL_FN void reduce_share(const GpuReduce& work) {
  PieceShape shape{};
  dispatch(work.reduction, work.from_partials, work.to_partials, shape);
  const u64 end = work.elements * shape.values_in_element;
  const u64 step = u64{work.blocks} * kReduceBlock * shape.lanes;
  const u64 first = (u64{block_index()} * kReduceBlock + thread_index()) * shape.lanes;
  for (u64 at = first; at < end; at += step) {
    const u32 lanes = end - at < shape.lanes ? end - at : shape.lanes;
    JoinPiece join{};
    for (u32 index = 0; index < work.source_count; ++index) {
      const u64 source = index == work.own_index ? work.own : work.sources + index * work.stride;
      join.next = load_piece(source + at * shape.source_bytes, lanes * shape.source_bytes);
      join.is_first = index == 0;
      dispatch(work.reduction, work.from_partials, false, join);
    }
    FinishPiece finish{join.so_far, divisor_of(work.reduction, work.to_partials, work.ranks)};
    dispatch(work.reduction, true, work.to_partials, finish);
    store_piece(work.target + at * shape.target_bytes, lanes * shape.target_bytes, finish.piece);
  }
}

}  // namespace sdmacoll
