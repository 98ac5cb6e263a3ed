// Copies between pageable host memory and the card, under the rules of api.h.
#pragma once

#include "api.h"

namespace gpuknn {

// The host's rows go in parts to two C-contiguous arrays on the card, which take turns. The other
// way, there is one part, and both sides are C-contiguous and of one type.
struct TransferJob {
  Strided host;
  bool to_host;
  void* on_card[2];
  int64_t part_rows;
  int converted_size;  // of a float or a double on the card; 0 keeps the host's type
  char* pinned;        // a piece of the host's type for each thread
  int64_t piece_rows;
  int threads;
  Stream stream;
};

// kernels/transfer.cu. A transfer runs in threads of its own, from its start until its end.
class Transfer;
Transfer* start_transfer(TransferJob job);
// Lets the parts before this one be overwritten, and returns whether it has landed. It waits for
// that, but not for long.
bool wait_for_part(Transfer* transfer, int64_t part);
// Stops, waits for what is in flight, and frees the transfer.
void end_transfer(Transfer* transfer) noexcept;

}  // namespace gpuknn
