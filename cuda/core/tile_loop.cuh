// Runs an epilogue on the tile loop that the plan chose. tile.cuh describes both sides.
#pragma once

#include "core/tile_loop_mma.cuh"
#ifndef GPUKNN_EMULATOR
#include "core/tile_loop_sm90.cuh"
#endif

namespace gpuknn {

template <class Epilogue, class Source>
void run_tile_loop(Source source, TilePlan plan, typename Epilogue::Arguments arguments,
                   Stream stream) {
#ifndef GPUKNN_EMULATOR
  if (plan.wgmma) return sm90::run<Epilogue>(source, plan, arguments, stream);
#endif
  mma::run<typename PortableForm<Epilogue, Source>::Type>(source, plan, arguments, stream);
}

// The same, for an epilogue that takes either length of tile.
template <template <int> class Epilogue, class Arguments>
void run_either_tile_loop(Product product, TilePlan plan, Arguments arguments, Stream stream) {
  plan.row_tile == kShortTile
      ? run_tile_loop<Epilogue<kShortTile>>(product, plan, arguments, stream)
      : run_tile_loop<Epilogue<kRowTile>>(product, plan, arguments, stream);
}

}  // namespace gpuknn
