// Runs the tile loop on a Screen, whatever its operand type. One that keeps no packed rows is
// packed on the way, a part at a time.
#pragma once

#include "core/bound.cuh"
#include "core/tile_loop.cuh"

namespace gpuknn {

// Queries as a screen's product takes them, with the padding of their last tiles.
struct PackedQueries {
  int count, padded;
  char* packed;
  float* factors;  // under integer operands
  QueryBound* bounds;

  PackedQueries(Arena& arena, Matrix queries, OperandType operand, const TilePlan& plan)
      : count(queries.count),
        padded(round_up(count, kQueryTile * plan.cluster)),
        packed(arena.take<char>(size_t{1} * padded * screen_steps(queries.width, operand) *
                                step_bytes(1))),
        factors(arena.take<float>(padded)),
        bounds(arena.take<QueryBound>(count)) {}
};

// pack_integers.cu. The first is for rows that are operands already.
void copy_into_tiles(const Screen& screen, void* tiles, Stream stream);
void pack_integer_queries(const Screen& screen, Matrix queries, const PackedQueries& to,
                          Stream stream);

// `caution` is that of the fp16 pack_queries.
inline void pack_for(const Screen& screen, Matrix queries, float caution, const PackedQueries& to,
                     Stream stream) {
  if (screen.operand != OperandType::float16)
    return pack_integer_queries(screen, queries, to, stream);
  pack_queries(queries, to.padded, screen, caution, to.packed, to.bounds, stream);
}

// The memory of a screen: under integer operands the terms of its tiles, and then the tiles.
struct ScreenMemory {
  RowTerms* terms;
  char* tiles;
  size_t bytes;

  explicit ScreenMemory(const Screen& screen) {
    Arena arena(screen.packed);
    const size_t count = ceil_div(screen.rows.count, kRowTile);
    const int steps = screen_steps(screen.rows.width, screen.operand);
    terms = arena.take<RowTerms>(screen.operand == OperandType::float16 ? 0 : count);
    tiles = screen.is_in_place ? nullptr : arena.take<char>(count * steps * step_bytes(kRowTile));
    bytes = arena.bytes();
  }
};

// The queries times the first `n_rows` rows of a screen.
inline Product product_of(const Screen& screen, const ScreenMemory& memory,
                          const PackedQueries& queries, int n_rows, const TilePlan& plan) {
  return packed_product(queries.packed, queries.count, memory.tiles, n_rows,
                        screen_steps(screen.rows.width, screen.operand), plan);
}

inline IntegerProduct integer_product(const Screen& screen, const ScreenMemory& memory,
                                      const PackedQueries& queries, int n_rows, bool is_lower_bound,
                                      const TilePlan& plan) {
  return {product_of(screen, memory, queries, n_rows, plan),
          screen.operand,
          scoring_of(screen),
          queries.factors,
          memory.terms,
          is_lower_bound,
          screen.rows};
}

class ScreenPasses {
 public:
  // With `part_tiles`, so many tiles are packed at a time. Rows in place are then only copied,
  // which many queries repay.
  ScreenPasses(Arena& arena, const Screen& screen, int part_tiles)
      : screen_(screen), part_tiles_(part_tiles) {
    if (part_tiles > 0) buffer_ = arena.take<char>(ScreenMemory(part_from(0)).bytes);
  }

  // Passes over the first `tiles` tiles. Under fp16, the queries say what the scores are.
  template <class Epilogue>
  void run(const PackedQueries& queries, int tiles, bool is_lower_bound, const TilePlan& plan,
           const typename Epilogue::Arguments& arguments, Stream stream) {
    const int size = part_tiles_ > 0 ? part_tiles_ : tiles;
    for (int first = 0; first < tiles; first += size) {
      const ScreenMemory memory =
          part_tiles_ > 0 ? pack_from(first, stream) : ScreenMemory(screen_);
      const int n_rows = std::min(size, tiles - first) * kRowTile;
      const auto run_on = [&](auto product) {
        product.first_tile = first;
        run_tile_loop<Epilogue>(product, plan, arguments, stream);
      };
      if (screen_.operand != OperandType::float16) {
        run_on(integer_product(screen_, memory, queries, n_rows, is_lower_bound, plan));
      } else if constexpr (std::is_same_v<typename TileFor<Epilogue>::Type, Scores>) {
        run_on(product_of(screen_, memory, queries, n_rows, plan));
      }
    }
  }

 private:
  Screen part_from(int tile) const {
    Screen part = screen_;
    part.packed = buffer_, part.is_in_place = false;
    part.rows.first += tile * kRowTile;
    part.rows.count = std::min(part_tiles_ * kRowTile, part.rows.count - tile * kRowTile);
    return part;
  }

  ScreenMemory pack_from(int tile, Stream stream) {
    const Screen part = part_from(tile);
    ScreenMemory memory(part);
    if (screen_.is_in_place) memory.terms = ScreenMemory(screen_).terms + tile;
    if (tile != packed_tile_)
      screen_.is_in_place ? copy_into_tiles(part, memory.tiles, stream) : pack_screen(part, stream);
    packed_tile_ = tile;
    return memory;
  }

  Screen screen_;
  char* buffer_ = nullptr;
  int part_tiles_, packed_tile_ = -1;
};

}  // namespace gpuknn
