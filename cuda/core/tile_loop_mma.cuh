// The tile loop for every card, on mma.sync. All eight warps fetch, multiply and run the epilogue.
//
// Shared memory has the epilogues' scratch, and then what the source's feed keeps there. A feed
// brings the operands in and multiplies them:
//
//   template <int Rows, int Sides>
//   class Feed {
//     static int shared_bytes(const Source&, const TilePlan&);
//     Feed(const Source&, const TilePlan&, const Item&, char* memory);  // starts on an item
//     void multiply(Sums&);                                             // adds up its next tile
//   };
//
// That of packed operands is in copied_steps.cuh, and that of lists in ivf/decoded_stages.cuh.
#pragma once

#include "core/copied_steps.cuh"

namespace gpuknn::mma {

template <class Source, int Rows, int Sides, class = void>
struct FeedFor {
  using Type = CopiedSteps<Source, Rows, Sides>;
};

template <class Epilogue, class Source>
using Feed = typename FeedFor<Source, Epilogue::kRows, TileFor<Epilogue>::Type::kSides>::Type;

template <class Epilogue, class Source>
__global__ __launch_bounds__(kThreads, 1) void tile_loop(Source source, TilePlan plan,
                                                         typename Epilogue::Arguments arguments) {
  using Tile = typename TileFor<Epilogue>::Type;
  auto* const scratch = reinterpret_cast<typename Epilogue::Scratch*>(dynamic_shared());
  Epilogue epilogue(arguments, scratch[threadIdx.x / kWarp]);
  Operands<Source> operands(source);
  const int sixteen = Fragments<Epilogue::kRows, Tile::kSides>::first_sixteen();

  for_each_item(source, plan, [&](const auto& item) {
    __syncthreads();  // the previous item has left shared memory
    Feed<Epilogue, Source> feed(source, plan, item, dynamic_shared() + kScratchBytes<Epilogue>);
    const bool busy = item.has_queries(sixteen);
    if (busy) operands.begin(item.query_of(sixteen)), epilogue.begin(item.query_of(sixteen));
    for (int tile = item.first_tile; tile < item.last_tile; ++tile) {
      Tile scores{};
      operands.score(scores, item, tile, busy, [&](auto& sums) { feed.multiply(sums); });
      if (busy) epilogue.process_tile(scores, tile);
    }
    if (busy) epilogue.end();
  });
}

template <class Epilogue, class Source>
void run(Source source, TilePlan plan, typename Epilogue::Arguments arguments, Stream stream) {
  const size_t shared =
      kScratchBytes<Epilogue> + Feed<Epilogue, Source>::shared_bytes(source, plan);
  launch<tile_loop<Epilogue, Source>>({plan.blocks, kThreads, shared}, stream, source, plan,
                                      arguments);
}

}  // namespace gpuknn::mma
