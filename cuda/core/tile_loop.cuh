// Runs a consumer on the tile loop that the plan chose. tile.cuh describes both sides.
#pragma once

#include "core/tile_loop_mma.cuh"
#ifndef GPUKNN_EMULATOR
#include "core/tile_loop_sm90.cuh"
#endif

namespace gpuknn {

template <class Consumer, class Source>
void run_tile_loop(Source source, TilePlan plan, typename Consumer::Arguments arguments,
                   Stream stream) {
#ifndef GPUKNN_EMULATOR
  if (plan.wgmma) return sm90::run<Consumer>(source, plan, arguments, stream);
#endif
  mma::run<Consumer>(source, plan, arguments, stream);
}

// The same, for a consumer that takes either length of tile.
template <template <int> class Consumer, class Arguments>
void run_either_tile_loop(Product product, TilePlan plan, Arguments arguments, Stream stream) {
  plan.row_tile == kShortTile
      ? run_tile_loop<Consumer<kShortTile>>(product, plan, arguments, stream)
      : run_tile_loop<Consumer<kRowTile>>(product, plan, arguments, stream);
}

}  // namespace gpuknn
