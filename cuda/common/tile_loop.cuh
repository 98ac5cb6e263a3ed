// Runs a consumer on the tile loop that the plan chose. tile.cuh describes both sides.
#pragma once

#include "common/tile_loop_mma.cuh"
#ifndef GPUKNN_EMULATOR
#include "common/tile_loop_sm90.cuh"
#endif

namespace gpuknn {

template <class Consumer>
void run_tile_loop(Product product, TilePlan plan, typename Consumer::Arguments arguments,
                   Stream stream) {
#ifndef GPUKNN_EMULATOR
  if (plan.wgmma) return sm90::run<Consumer>(product, plan, arguments, stream);
#endif
  mma::run<Consumer>(product, plan, arguments, stream);
}

}  // namespace gpuknn
