// Products of 8-bit integers, and of bits, for both tile loops.
//
// A step is 32 bytes of each vector under every operand type, so tiles, stages and registers are
// those of fp16. The sums are exact integers. What fp16 carries in extra columns is applied to them
// afterwards, from a factor for each query and a few terms for each row, so that an epilogue gets
// the same kind of scores.
//
// Rows that are bytes already need no packed copy: the loop can gather them where they are.
#pragma once

#include "core/matrix.cuh"
#include "core/tile.cuh"

namespace gpuknn {

// The terms of a tile's rows. A lane loads eight of each array, and hands them round: those of one
// group of eight scores, for the lanes that have the same rows as it does.
struct RowTerms {
  static constexpr int kEach = kRowTile / kWarp;
  using Held = Vector<float, kEach>;

  Held lower_biases[kWarp];  // less the row's share of the error bound
  Held biases[kWarp];
  Held scales[kWarp];

  __device__ static int group_of(int row) { return row / kWarp * 4 + row % 8 / 2; }
  __device__ static int row_of(int group, int i) {
    return group / 4 * kWarp + group % 4 * 2 + Scores::row_offset(i);
  }

  template <class Array>
  __device__ static auto& at(Array& array, int row) {
    return array[group_of(row)].at[row % kWarp / 8 * 2 + row % 2];
  }
};

// How a sum becomes a score, with the query's factor.
enum class Scoring : int {
  biased,  // bias + factor * sum
  scaled,  // bias + factor * scale * sum
  ratio,   // (bias + factor - 2 * sum) / (bias + factor), where both are counts of bits
};

__host__ __device__ inline Scoring scoring_of(const Screen& screen) {
  if (screen.metric == Metric::jaccard) return Scoring::ratio;
  return screen.operand == OperandType::rounded || screen.metric == Metric::cosine
             ? Scoring::scaled
             : Scoring::biased;
}

struct IntegerProduct : Product {
  OperandType operand;
  Scoring scoring;
  const float* factors;   // for each query
  const RowTerms* terms;  // for each tile from first_tile
  bool is_lower_bound;    // else the scores are estimates
  Matrix gathered;        // the rows, if none are packed. They are aligned to 16 bytes.

  __host__ __device__ bool is_in_place() const { return !rows; }

  // Positions past the end repeat the last row, and their biases rule them out.
  __device__ int number_at(int tile, int row) const {
    return row_number(gathered, min(tile * kRowTile + row, gathered.count - 1));
  }
};

// Turning every sum into a score takes longer than a few steps do. So this holds the bits of the
// sums, and only a bound on each group's scores, from its highest sum and its lowest bias. That is
// for Scoring::biased, and is tight if the rows of a group have nearly the same bias.
struct UnscoredSums : Scores {
  float bounds[2][kEach / RowTerms::kEach];
};

// Calls body(type), where the type is a constant: int8, uint8 or bits.
template <class Body>
__device__ __forceinline__ void with_instruction(const IntegerProduct& product, Body body) {
  using Type = OperandType;
  if (product.operand <= Type::int8) return body(std::integral_constant<Type, Type::int8>{});
  if (product.operand == Type::uint8) return body(std::integral_constant<Type, Type::uint8>{});
  body(std::integral_constant<Type, Type::bits>{});
}

// What the operand traits of integers share.
class IntegerSums {
 protected:
  using Sums = int[2 * Scores::kEach];

  // The sums take the registers of the scores.
  template <class Multiply, class Finish>
  __device__ __forceinline__ static void add_up(Scores& scores, Multiply multiply, Finish finish) {
    Sums sums;
#pragma unroll
    for (int i = 0; i < 2 * Scores::kEach; ++i) sums[i] = __float_as_int(scores.registers[i]);
    multiply(sums);
    finish(sums);
#pragma unroll
    for (int i = 0; i < 2 * Scores::kEach; ++i) scores.registers[i] = __int_as_float(sums[i]);
  }

  // Turns sum i of both queries into a score.
  template <Scoring Kind>
  __device__ __forceinline__ void finish_one(Sums& sums, int i, float bias, float scale) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      int& place = sums[Scores::index(half, i)];
      const float sum = static_cast<float>(place), total = bias + factors_[half];
      place = __float_as_int(Kind == Scoring::ratio
                                 ? fmaf(sum, -2, total) * approximate_inverse(fmaxf(total, 1))
                                 : fmaf(sum * scale, factors_[half], bias));
      asm volatile("" : "+r"(place));  // or ptxas gives the scores registers of their own
    }
  }

  __device__ void load_factors(const float* factors, int query) {
    factors_[0] = factors[query], factors_[1] = factors[query + 8];
  }

  float factors_[2];
};

// The operand trait of an IntegerProduct: see Operands in tile.cuh.
template <>
class Operands<IntegerProduct> : IntegerSums {
 public:
  __device__ explicit Operands(const IntegerProduct& product) : product_(product) {}
  __device__ void begin(int query) { load_factors(product_.factors, query); }

  template <class Multiply>
  __device__ __forceinline__ void score(Scores& scores, const Item&, int tile, bool,
                                        Multiply multiply) const {
    // They arrive during the products. Any later, each load would keep the warp waiting.
    const RowTerms& terms = product_.terms[tile - product_.first_tile];
    const int lane = threadIdx.x % kWarp;
    const bool is_scaled = product_.scoring == Scoring::scaled;
    const RowTerms::Held biases =
        (product_.is_lower_bound ? terms.lower_biases : terms.biases)[lane];
    const RowTerms::Held scales = is_scaled ? terms.scales[lane] : RowTerms::Held{};

    add_up(scores, multiply, [&](Sums& sums) {
      if (product_.scoring == Scoring::biased) {
        finish<Scoring::biased>(sums, biases, scales);
      } else if (is_scaled) {
        finish<Scoring::scaled>(sums, biases, scales);
      } else {
        finish<Scoring::ratio>(sums, biases, scales);
      }
    });
  }

  template <class Multiply>
  __device__ __forceinline__ void score(UnscoredSums& out, const Item&, int tile, bool,
                                        Multiply multiply) const {
    const RowTerms::Held biases =
        product_.terms[tile - product_.first_tile].lower_biases[threadIdx.x % kWarp];
    add_up(out, multiply, [&](const Sums& sums) {
      float lowest = kInfinity<float>;
      for (const float bias : biases.at) lowest = fminf(lowest, bias);
#pragma unroll
      for (int first = 0; first < Scores::kEach; first += RowTerms::kEach) {
        const int group = first / RowTerms::kEach;
        const float bias = __shfl_sync(kAllLanes, lowest, group * 4 + threadIdx.x % 4);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          int highest = sums[Scores::index(half, first)];
#pragma unroll
          for (int i = 1; i < RowTerms::kEach; ++i)
            highest = max(highest, sums[Scores::index(half, first + i)]);
          out.bounds[half][group] = fmaf(highest, factors_[half], bias);  // No factor is positive.
        }
      }
    });
  }

 private:
  template <Scoring Kind>
  __device__ __forceinline__ void finish(Sums& sums, const RowTerms::Held& biases,
                                         const RowTerms::Held& scales) const {
#pragma unroll
    for (int i = 0; i < Scores::kEach; ++i) {
      const auto handed = [&](const RowTerms::Held& held) {
        return __shfl_sync(kAllLanes, held.at[i % RowTerms::kEach],
                           i / RowTerms::kEach * 4 + threadIdx.x % 4);
      };
      const float bias = handed(biases), scale = Kind == Scoring::scaled ? handed(scales) : 1;
      finish_one<Kind>(sums, i, bias, scale);
    }
  }

  const IntegerProduct& product_;
};

}  // namespace gpuknn
