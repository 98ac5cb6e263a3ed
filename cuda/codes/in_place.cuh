// The flat codec for narrow rows, which are read where they are kept. A row's residual is
// row * factor - origin. Its code is only that factor, and the books are its list's origin, in
// float. codes.cuh describes the interface.
#pragma once

#include "codes/layout.cuh"

namespace gpuknn {

constexpr unsigned kNarrowTypes = 1u << int(Element::float16) | 1u << int(Element::bfloat16) |
                                  1u << int(Element::int8) | 1u << int(Element::uint8);

// As a rule a float. For a row that needs care, the upper half of a double, with the sign set.
struct Factor {
  uint32_t code;

  // `square` is that of the residual's length.
  __device__ static Factor of(double factor, float square) {
    if (square < kMaxResidual * kMaxResidual && factor > 0x1p-126 && factor < 0x1p100)
      return {__float_as_uint(static_cast<float>(factor))};
    return {static_cast<uint32_t>(__double_as_longlong(-factor) >> 32)};
  }

  __device__ bool needs_care() const { return code >> 31; }

  __device__ float usual() const { return __uint_as_float(code); }
  __device__ double careful() const { return -__longlong_as_double(uint64_t{code} << 32); }
};

// The rows that lists read.
struct KeptRows {
  const char* data;
  int width;
  uint32_t count;
  Element type;
  uint32_t size;    // of a row, in bytes
  bool is_aligned;  // whether every row begins at a multiple of 16 bytes

  __host__ __device__ KeptRows(const Matrix& rows)
      : data(static_cast<const char*>(rows.data)),
        width(rows.width),
        count(rows.count),
        type(rows.type),
        size(width * stored_size(type)),
        is_aligned((reinterpret_cast<uintptr_t>(data) | size) % 16 == 0) {}

  // Row 0 stands in for padding.
  __device__ const char* operator[](int id) const {
    return data + uint64_t{size} * unsigned(max(id, 0));
  }
};

// A row as its decoder takes it, in global memory or in a copy of some of its values.
struct KeptRow {
  const char* values;
  int width;
  Factor factor;
  float stored_norm;

  __device__ float norm(const Coding&) const { return stored_norm; }
};

template <class Stored>
struct InPlaceDecoder {
  static constexpr int kChunkBytes = 8 * sizeof(Stored);
  using Chunk = Vector<uint32_t, kChunkBytes / 4>;
  using Origin = Vector<float, 8>;

  // Regular chunks are whole, begin at a multiple of 16 bytes, and are of a row that needs no care.
  template <bool Regular>
  __device__ __forceinline__ static uint4 decode(const Coding&, const KeptRow& row, int chunk,
                                                 int i, const char* books) {
    float values[8];
    residuals<Regular>(Regular ? load_regular(row, chunk, i) : load(row, chunk + i), row.factor,
                       reinterpret_cast<const Origin*>(books)[i], values);
    const auto pair = [&](int j) {
      return chunk_of(__float2half_rn(values[2 * j]), __float2half_rn(values[2 * j + 1])).x;
    };
    return make_uint4(pair(0), pair(1), pair(2), pair(3));
  }

  // Past the width it has zeros.
  __device__ __forceinline__ static Chunk load(const KeptRow& row, int chunk) {
    const char* const from = row.values + chunk * kChunkBytes;
    const int count = row.width - 8 * chunk, skew = reinterpret_cast<uintptr_t>(from) % kChunkBytes;
    if (count >= 8 && skew == 0) return *reinterpret_cast<const Chunk*>(from);
    Chunk result{};
    if (count >= 8 && skew % 4 == 0) {
#pragma unroll
      for (int i = 0; i < Chunk::kSize; ++i)
        result.at[i] = reinterpret_cast<const uint32_t*>(from)[i];
      return result;
    }
    using Unsigned = std::conditional_t<sizeof(Stored) == 2, uint16_t, uint8_t>;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t bits = i < count ? reinterpret_cast<const Unsigned*>(from)[i] : 0;
      result.at[i * sizeof(Stored) / 4] |= bits << i * sizeof(Stored) % 4 * 8;
    }
    return result;
  }

  template <bool Regular = false>
  __device__ __forceinline__ static void residuals(Chunk chunk, Factor factor, Origin origin,
                                                   float (&values)[8]) {
    if (Regular || !factor.needs_care()) {
#pragma unroll
      for (int i = 0; i < 8; ++i)
        values[i] = fmaf(value(chunk, i), factor.usual() / kUnit, -origin.at[i]);
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i)
        values[i] = clamped(
            static_cast<float>(value(chunk, i) * (factor.careful() / kUnit) - origin.at[i]));
    }
  }

 private:
  static constexpr float kUnit = sizeof(Stored) == 1 ? 0x1p-22f : 1;

  // Two chunks of bytes share a load.
  __device__ __forceinline__ static Chunk load_regular(const KeptRow& row, int chunk, int i) {
    const auto* const from =
        reinterpret_cast<const Vector<Chunk>*>(row.values + chunk * kChunkBytes);
    const Vector<Chunk> both = from[i / Vector<Chunk>::kSize];
    return both.at[i % Vector<Chunk>::kSize];
  }

  // Times kUnit. Converting an integer is slow, so a byte is read as a subnormal float.
  __device__ __forceinline__ static float value(const Chunk& chunk, int i) {
    if constexpr (sizeof(Stored) == 1) {
      constexpr uint32_t kBias = std::is_signed_v<Stored> ? 128 : 0;
      const uint32_t word = chunk.at[i / 4] ^ kBias * 0x01010101;
      const int shift = i % 4 % 3 * 8;
      const float byte = __uint_as_float(i % 4 == 3 ? word >> 24 : word & 255 << shift);
      return fmaf(byte, 0x1p127f / (1 << shift), kBias * -kUnit);
    } else if constexpr (std::is_same_v<Stored, __half>) {
      return __half2float(__ushort_as_half(chunk.at[i / 2] >> i % 2 * 16));
    } else {
      return __uint_as_float(i % 2 ? chunk.at[i / 2] & 0xffff0000 : chunk.at[i / 2] << 16);
    }
  }
};

class InPlaceCodec {
 public:
  static constexpr bool kBuildsTables = false;

  static Coding layout(const Quantiser& quantiser) {
    return {quantiser.space.columns / 8, 0, 1, 0, 0, 4, 2, 8 * sizeof(float)};
  }

  static void encode(const Quantiser& quantiser, Matrix rows, const float* points,
                     const int64_t* nearest, Codes out, Stream stream);

  // Calls body(decoder).
  template <class Body>
  __device__ __forceinline__ static void with_decoder(Element type, Body body) {
    with_element<kNarrowTypes>(
        type, [&](auto stored, auto) { body(InPlaceDecoder<decltype(stored)>{}); });
  }

  __device__ static const char* books_of(const void* books, const Coding& coding, int list) {
    return static_cast<const char*>(books) + int64_t{list} * coding.chunks * coding.book_bytes;
  }

  // A team of lanes shares its rows, so that neighbouring lanes read neighbouring bytes. It needs
  // no table.
  template <class Query>
  __device__ static float dot(const Quantiser& quantiser, const Coding& coding, const Query& query,
                              const ListedRow& row, bool stored, float*) {
    const int id = stored ? *row.id : -1, lane = threadIdx.x % kTeam;
    const uint32_t code = id >= 0 ? row[0] : 0;
    if (__all_sync(kAllLanes, id < 0)) return 0;
    KeptRow rows[kTeam];
#pragma unroll
    for (int i = 0; i < kTeam; ++i) {
      rows[i] = {KeptRows(row.vectors)[__shfl_sync(kAllLanes, id, i, kTeam)],
                 row.vectors.width,
                 {__shfl_sync(kAllLanes, code, i, kTeam)}};
    }
    float sums[kTeam] = {}, mine = 0;
    with_decoder(row.vectors.type, [&](auto decoder) {
      using Decoder = decltype(decoder);
      const auto* const origins = reinterpret_cast<const typename Decoder::Origin*>(
          books_of(quantiser.books, coding, row.list));
      for (int chunk = lane; chunk < coding.chunks; chunk += kTeam) {
        typename Decoder::Chunk chunks[kTeam];
#pragma unroll
        for (int i = 0; i < kTeam; ++i) chunks[i] = Decoder::load(rows[i], chunk);
        float asked[8], centre[8], values[8];
        query.load(8 * chunk, asked, centre);
        const auto origin = origins[chunk];
#pragma unroll
        for (int i = 0; i < kTeam; ++i) {
          Decoder::residuals(chunks[i], rows[i].factor, origin, values);
#pragma unroll
          for (int j = 0; j < 8; ++j) sums[i] = fmaf(asked[j], values[j], sums[i]);
        }
      }
    });
#pragma unroll
    for (int i = 0; i < kTeam; ++i) {
      const float sum = team_sum(sums[i], kTeam);
      if (i == lane && id >= 0) mine = sum;
    }
    return mine;
  }

 private:
  static constexpr int kTeam = 4;
};

}  // namespace gpuknn
