// What a reduction does to one element. Every CPU kernel and the GPU take it from here.
//
// The same bits come out everywhere, because:
//  - 16-bit floats are widened to float32, and rounded once, to nearest even, at the finish;
//  - no product is fused with a sum (host builds need -ffp-contract=off);
//  - every NaN is stored as the positive quiet one, since processors differ in which they pass on;
//  - of two equal values, such as 0 and -0, MIN and MAX take the later.
// The templates take numbers, or on the host vectors of them.
#pragma once

#include "platform.h"

namespace sdmacoll {

enum ReduceOp : u8 {
  kSum,
  kProd,
  kMin,
  kMax,
  kLand,
  kLor,
  kLxor,
  kBand,
  kBor,
  kBxor,
  kAvg,
  kReduceOps,
  // Only the host has these. An element is then a value of the type and an int, with padding.
  kMinLoc,
  kMaxLoc,
};

enum ElementType : u8 {
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kUint8,
  kUint16,
  kUint32,
  kUint64,
  kBool,
  kFloat16,
  kBfloat16,
  kFloat32,
  kFloat64,
  kComplex64,
  kComplex128,
  kElementTypes,
};

struct Reduction {
  u8 op;
  u8 type;
};

SDMACOLL_FN u32 element_bytes(Reduction reduction) {
  const u32 bytes = 1u << (0x433211032103210ull >> 4 * reduction.type & 15);  // a digit for each
  return reduction.op < kMinLoc ? bytes : bytes < 8 ? 8 : 16;
}

// The size of a value that is not finished yet.
SDMACOLL_FN u32 partial_bytes(Reduction reduction) {
  return reduction.type == kFloat16 || reduction.type == kBfloat16 ? 4 : element_bytes(reduction);
}

SDMACOLL_FN bool is_defined(Reduction reduction) {
  const u8 op = reduction.op, type = reduction.type;
  if (op == kAvg) return type > kBool;
  if (op == kSum || op == kProd) return type != kBool;
  if (op == kMin || op == kMax) return type < kComplex64;
  return type <= kBool;
}

template <class To, class From>
SDMACOLL_FN To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From), "");
  union {
    From from;
    To to;
  } both{from};
  return both.to;
}

template <class T>
struct Complex {
  T real, imaginary;
};

// Formats: what lies in memory, and the `Value` that is computed with. A 16-bit float's bits are
// the low half of a 32-bit word.
template <class T>
struct Plain {
  using Stored = T;
  using Value = T;
};

struct Bfloat16 {
  using Stored = unsigned short;
  using Value = float;

  template <class Float, class Word>
  static SDMACOLL_FN Float widen(Word bits) {
    return bits_as<Float>(bits << 16);
  }
  template <class Word, class Float>
  static SDMACOLL_FN Word narrow(Float value) {
    const Word bits = bits_as<Word>(value);
    return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

// Subnormal numbers are shifted into place, and rounded, by a floating-point addition.
struct Float16 {
  using Stored = unsigned short;
  using Value = float;
  static constexpr u32 kRebias = (127 - 15) << 23;

  template <class Float, class Word>
  static SDMACOLL_FN Float widen(Word bits) {
    const Word normal = ((bits & 0x7fff) << 13) + kRebias, exponent = bits & 0x7c00;
    const Word tiny = bits_as<Word>(bits_as<Float>(normal + (1 << 23)) - 0x1p-14f);
    const Word size = exponent == 0 ? tiny : exponent == 0x7c00 ? normal + kRebias : normal;
    return bits_as<Float>(size | (bits & 0x8000) << 16);
  }
  template <class Word, class Float>
  static SDMACOLL_FN Word narrow(Float value) {
    const Word bits = bits_as<Word>(value), size = bits & 0x7fffffff;
    const Float magnitude = bits_as<Float>(size);
    const Word normal = (size - kRebias + 0xfff + (size >> 13 & 1)) >> 13;
    const Word tiny = bits_as<Word>(magnitude + 0.5f) - 0x3f000000;
    const Word beyond = magnitude == magnitude ? Word{} + 0x7c00 : Word{} + 0x7e00;
    const Word rounded = magnitude < 0x1p-14f ? tiny : magnitude < 0x1p16f ? normal : beyond;
    return rounded | (bits >> 16 & 0x8000);
  }
};

template <class T>
constexpr bool kIsFloat = false;
template <>
inline constexpr bool kIsFloat<float> = true;
template <>
inline constexpr bool kIsFloat<double> = true;
template <class T>
constexpr bool kIsFloat<Complex<T>> = true;

// A product that the compiler cannot fuse with a sum.
#if defined(SDMACOLL_CUDA)
SDMACOLL_FN float lone_product(float a, float b) {
  asm("mul.rn.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
SDMACOLL_FN double lone_product(double a, double b) {
  asm("mul.rn.f64 %0, %0, %1;" : "+d"(a) : "d"(b));
  return a;
}
#else
template <class T>
SDMACOLL_FN T lone_product(T a, T b) {
  T product = a * b;
#if defined(__HIP_DEVICE_COMPILE__)
  __asm__("" : "+v"(product));
#endif
  return product;
}
#endif

// What an operand counts as.
template <u8 kOp, class V>
SDMACOLL_FN V operand(V value) {
  if constexpr (kOp == kLand || kOp == kLor || kOp == kLxor) {
    return value != 0 ? V(V{} + 1) : V{};
  } else {
    return value;
  }
}

template <u8 kOp, class V>
SDMACOLL_FN V combine(V a, V b) {
  if constexpr (kOp == kSum) {
    return a + b;
  } else if constexpr (kOp == kProd && sizeof(V) < sizeof(u32)) {
    return u32{a} * b;  // as an int it could overflow
  } else if constexpr (kOp == kProd) {
    return a * b;
  } else if constexpr (kOp == kMin) {
    return a != a ? a : a < b ? a : b;
  } else if constexpr (kOp == kMax) {
    return a != a ? a : a > b ? a : b;
  } else if constexpr (kOp == kLand || kOp == kBand) {
    return a & b;
  } else if constexpr (kOp == kLor || kOp == kBor) {
    return a | b;
  } else {
    return a ^ b;
  }
}

template <u8 kOp, class T>
SDMACOLL_FN Complex<T> combine(Complex<T> a, Complex<T> b) {
  static_assert(kOp == kProd, "other ops treat the parts as numbers of their own");
  return {lone_product(a.real, b.real) - lone_product(a.imaginary, b.imaginary),
          lone_product(a.imaginary, b.real) + lone_product(a.real, b.imaginary)};
}

// `V` is `T`, or a vector of it.
template <class T, class V>
SDMACOLL_FN V with_one_nan(V value) {
  if constexpr (sizeof(T) == sizeof(u32)) {
    return value == value ? value : bits_as<T>(0x7fc00000u);
  } else {
    return value == value ? value : bits_as<T>(0x7ff8ull << 48);
  }
}

// How to reduce one value at a time. A `divisor` of 0 is none.
template <u8 kOp, class In, class Out>
struct Scalars {
  using Value = typename In::Value;

  static SDMACOLL_FN Value take(typename In::Stored stored) {
    if constexpr (sizeof(stored) == sizeof(Value)) {
      return operand<kOp>(stored);
    } else {
      return In::template widen<float>(u32{stored});
    }
  }

  static SDMACOLL_FN typename Out::Stored give(Value value, u32 divisor) {
    if constexpr (kIsFloat<Value>) {
      if constexpr (kOp == kSum) {
        if (divisor) value /= static_cast<Value>(divisor);
      }
      value = settled(value);
    }
    if constexpr (sizeof(typename Out::Stored) == sizeof(Value)) {
      return value;
    } else {
      return Out::template narrow<u32>(value);
    }
  }

 private:
  template <class T>
  static SDMACOLL_FN T settled(T value) {
    return with_one_nan<T>(value);
  }
  template <class T>
  static SDMACOLL_FN Complex<T> settled(Complex<T> value) {
    return {settled(value.real), settled(value.imaginary)};
  }
};

// Many reductions are the same work: a signed sum is an unsigned one, and a complex sum is twice as
// many real ones. This calls `work.run<op, In, Out>(values in an element)` for a defined reduction.
template <class Work>
struct Chooser {
  Work& work;
  u8 op;
  bool from_partials;
  bool to_partials;

  SDMACOLL_FN void choose(u8 type) const {
    switch (type) {
      case kInt8:
      case kUint8:
        return integers<signed char, u8>(type == kInt8);
      case kInt16:
      case kUint16:
        return integers<short, unsigned short>(type == kInt16);
      case kInt32:
      case kUint32:
        return integers<int, u32>(type == kInt32);
      case kInt64:
      case kUint64:
        return integers<long long, u64>(type == kInt64);
      case kBool:
        if (op == kMin || op == kLand || op == kBand) return plain<kLand, u8>();
        if (op == kMax || op == kLor || op == kBor) return plain<kLor, u8>();
        return plain<kLxor, u8>();
      case kFloat16:
        return halves<Float16>();
      case kBfloat16:
        return halves<Bfloat16>();
      case kFloat32:
        return floats<Plain<float>, Plain<float>>();
      case kFloat64:
        return floats<Plain<double>, Plain<double>>();
      case kComplex64:
        return op == kProd ? plain<kProd, Complex<float>>() : plain<kSum, float>(2);
      default:
        return op == kProd ? plain<kProd, Complex<double>>() : plain<kSum, double>(2);
    }
  }

  template <u8 kOp, class T>
  SDMACOLL_FN void plain(u32 values = 1) const {
    work.template run<kOp, Plain<T>, Plain<T>>(values);
  }

  template <class Signed, class Unsigned>
  SDMACOLL_FN void integers(bool is_signed) const {
    switch (op) {
      case kSum:
        return plain<kSum, Unsigned>();
      case kProd:
        return plain<kProd, Unsigned>();
      case kMin:
        return is_signed ? plain<kMin, Signed>() : plain<kMin, Unsigned>();
      case kMax:
        return is_signed ? plain<kMax, Signed>() : plain<kMax, Unsigned>();
      case kLand:
        return plain<kLand, Unsigned>();
      case kLor:
        return plain<kLor, Unsigned>();
      case kLxor:
        return plain<kLxor, Unsigned>();
      case kBand:
        return plain<kBand, u8>(sizeof(Unsigned));
      case kBor:
        return plain<kBor, u8>(sizeof(Unsigned));
      default:
        return plain<kBxor, u8>(sizeof(Unsigned));
    }
  }

  template <class In, class Out>
  SDMACOLL_FN void floats() const {
    if (op == kSum || op == kAvg) return work.template run<kSum, In, Out>(1);
    if (op == kProd) return work.template run<kProd, In, Out>(1);
    if (op == kMin) return work.template run<kMin, In, Out>(1);
    work.template run<kMax, In, Out>(1);
  }

  template <class Half>
  SDMACOLL_FN void halves() const {
    using Partial = Plain<float>;
    if (from_partials) return to_partials ? floats<Partial, Partial>() : floats<Partial, Half>();
    to_partials ? floats<Half, Partial>() : floats<Half, Half>();
  }
};

template <class Work>
SDMACOLL_FN void dispatch(Reduction reduction, bool from_partials, bool to_partials, Work& work) {
  Chooser<Work>{work, reduction.op, from_partials, to_partials}.choose(reduction.type);
}

SDMACOLL_FN u32 divisor_of(Reduction reduction, bool to_partials, u32 ranks) {
  return reduction.op == kAvg && !to_partials ? ranks : 0;
}

}  // namespace sdmacoll
