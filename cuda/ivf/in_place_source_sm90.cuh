// Feeds Hopper's tile loop from lists of rows that are read in place. Beside the warps of
// list_source_sm90.cuh, two gather a piece of each row into a buffer, which then serves several
// stages. It has the piece's books, the tile's words if it is the first, and the rows.
//
// This is a kernel of its own, since in one that has cp.async anywhere, ptxas puts four idle loads
// before each of the decoders' fences.
#pragma once

#include "ivf/in_place_source.cuh"
#include "ivf/list_source_sm90.cuh"
#include "ivf/row_gather_sm90.cuh"

namespace gpuknn::sm90 {

template <>
struct Producer<InPlaceListSource> : Producer<ListSource> {
  static constexpr int kConsumerRegisters = 168;

  static int shared_bytes(const InPlaceListSource& source) {
    return kBarrierBytes + source.code_stages * kBufferBytes;
  }

  __device__ static void init(const InPlaceListSource& source, char* own) {
    Ring{shared_address(own), 0, source.code_stages}.init(1 + RowGather::kWarps * kWarp, kRowTile);
  }

  __device__ __forceinline__ static void run(const InPlaceListSource& source, const TilePlan&,
                                             Ring stages, Ring, char* own, int warp) {
    const uint32_t base = shared_address(own);
    const Ring pieces{base, base + kBarrierBytes, source.code_stages, kBufferBytes};
    if (warp < kDecoderWarps) {
      shrink_registers<56>();
      InPlaceCodec::with_decoder(source.vectors.type, [&](auto decoder) {
        decode_pieces<decltype(decoder)>(source, pieces, stages, own);
      });
    } else {
      shrink_registers<32>();
      if (warp >= kDecoderWarps + 2) return gather_pieces(source, pieces);
      if (threadIdx.x % kWarpgroup == 0) load_piece_books(source, pieces);
      if (threadIdx.x % kWarpgroup == kWarp) load_queries(source, stages, kSteps);
    }
  }

 private:
  // Within a buffer of pieces; the plan must agree.
  static constexpr int kPieceWords = RowGather::kPieceBytes * sizeof(float);
  static constexpr int kPieceRows = kPieceWords + 2 * 4 * kRowTile;
  static constexpr int kBufferBytes = kPieceRows + RowGather::kPitch * kRowTile;

  __device__ static void load_piece_books(const InPlaceListSource& source, Ring pieces) {
    const Coding& coding = source.coding;
    const int chunks = RowGather::kPieceBytes / 8 / stored_size(source.vectors.type);
    for_each_tile(source, [&](const ListItem& item, int tile) {
      const char* const books = source.books_of(item);
#pragma unroll 1
      for (int chunk = 0; chunk < coding.chunks; chunk += chunks) {
        const int bytes = min(chunks, coding.chunks - chunk) * coding.book_bytes;
        const int words = chunk == 0 ? 4 * coding.words * item.rows_in(tile) : 0;
        pieces.claim(bytes + words);
        bulk_copy(pieces.buffer(), books + chunk * coding.book_bytes, bytes, pieces.full());
        if (words > 0)
          bulk_copy(pieces.buffer() + kPieceWords, source.words_of(item, tile), words,
                    pieces.full());
        pieces.advance();
      }
    });
  }

  __device__ __forceinline__ static void gather_pieces(const InPlaceListSource& source,
                                                       Ring pieces) {
    const KeptRows& vectors = source.vectors;
    for_each_tile(source, [&](const ListItem& item, int tile) {
      const RowGather gather(source.ids + item.start_of(tile), item.rows_in(tile));
#pragma unroll 1
      for (int first = 0; first < int(vectors.size); first += RowGather::kPieceBytes) {
        barrier_wait(pieces.empty(), pieces.parity ^ 1);
        const uint32_t to = pieces.buffer() + kPieceRows;
        vectors.is_aligned ? gather.copy<true>(vectors, first, to)
                           : gather.copy<false>(vectors, first, to);
        barrier_arrive_after_copies(pieces.full());
        pieces.advance();
      }
    });
  }

  template <class Decoder>
  __device__ __forceinline__ static void decode_pieces(const InPlaceListSource& source, Ring pieces,
                                                       Ring stages, char* own) {
    constexpr int kPieceChunks = RowGather::kPieceBytes / Decoder::kChunkBytes;
    constexpr int kBookBytes = sizeof(typename Decoder::Origin);
    const Coding& coding = source.coding;
    const int row = threadIdx.x % kRowTile;
    for_each_tile(source, [&](const ListItem& item, int tile) {
      const int height = item.rows_in(tile);
      const bool stored = row < height;
      const bool is_allowed = source.allows(tile, row);
      int skew = 0;
      if (stored && !source.vectors.is_aligned) {
        const int id = source.ids[item.start_of(tile) + row];
        skew = reinterpret_cast<uintptr_t>(source.vectors[id]) % 16;
      }
      barrier_wait(pieces.full(), pieces.parity);
      const RowWords words{
          reinterpret_cast<const uint32_t*>(pointer(own, pieces.buffer() + kPieceWords)) + row,
          height, 0};
      KeptRow kept{nullptr,
                   source.vectors.width,
                   {words[0]},
                   is_allowed ? words.norm(coding) : kInfinity<float>};
      const bool is_regular = stored && source.vectors.is_aligned && !kept.factor.needs_care();
      const int regular = is_regular ? kept.width / 8 : 0;
#pragma unroll 1
      for (int chunk = 0; chunk <= coding.chunks; chunk += kChunks) {
        const int within = chunk % kPieceChunks, end = chunk + kChunks;
        const bool has_values = chunk < coding.chunks;  // or else it has only the norm
        if (has_values && within == 0) barrier_wait(pieces.full(), pieces.parity);
        barrier_wait(stages.empty(), stages.parity ^ 1);
        const char* const books = pointer(own, pieces.buffer()) + within * kBookBytes;
        kept.values = pointer(own, pieces.buffer()) + (kPieceRows + row * RowGather::kPitch + skew -
                                                       (chunk - within) * Decoder::kChunkBytes);
        uint4* const out = reinterpret_cast<uint4*>(pointer(own, stages.buffer())) + row;
        if (end <= regular) {
#pragma unroll
          for (int i = 0; i < kChunks; i += 2) {  // There are no registers for more at once.
            decode_chunks<Decoder, 2, true>(coding, kept, chunk + i, books + i * kBookBytes,
                                            out + i * kRowTile);
          }
        } else {
          decode_row<Decoder>(coding, kept, stored, chunk, min(end, 2 * source.steps), books, out);
        }
        hand_over(stages);
        if (has_values && (end % kPieceChunks == 0 || end >= coding.chunks))
          barrier_arrive(pieces.empty()), pieces.advance();
      }
    });
  }
};

}  // namespace gpuknn::sm90
