// The driver stages a copy from pageable memory on one thread, at a fifth of the link's speed. Here
// several threads each have a pinned buffer, and take the next piece of the rows in turn: while
// some pieces are in flight, the others are filled or emptied. None of them needs Python's lock, so
// the caller can keep the card busy with one part while the next is copied.
//
// Rows cross the link in their own type, and are converted as the card reads them.
#include <atomic>
#include <chrono>
#include <cstring>
#include <exception>
#include <memory>
#include <thread>
#include <vector>

#include "core/elements.cuh"
#include "core/event.cuh"

namespace gpuknn {
namespace {

using namespace std::chrono_literals;

// Most waits are short, and waking from sleep is not. Gives up after 50 ms.
template <class Condition>
bool wait_until(Condition holds) {
  const auto start = std::chrono::steady_clock::now();
  while (!holds()) {
    const auto waited = std::chrono::steady_clock::now() - start;
    if (waited > 50ms) return false;
    waited < 2ms ? std::this_thread::yield() : std::this_thread::sleep_for(50us);
  }
  return true;
}

// A few rows at a time, which suits an array that is stored by columns too.
template <int Size>
void gather_items(const Strided& from, char* to) {
  constexpr int kRows = 16;
  for (int64_t first = 0; first < from.rows; first += kRows) {
    for (int64_t column = 0; column < from.width; ++column) {
      const char* const items = static_cast<const char*>(from.data) + column * from.column_stride;
      for (int64_t row = first; row < std::min(first + kRows, from.rows); ++row)
        std::memcpy(to + (row * from.width + column) * Size, items + row * from.row_stride, Size);
    }
  }
}

void gather_rows(const Strided& from, char* to) {
  const int64_t size = from.item_size, row_bytes = from.width * size;
  if (from.column_stride != size && from.width > 1) {
    (size == 8   ? gather_items<8>
     : size == 4 ? gather_items<4>
     : size == 2 ? gather_items<2>
                 : gather_items<1>)(from, to);
  } else if (from.row_stride == row_bytes) {
    std::memcpy(to, from.data, from.rows * row_bytes);
  } else {
    for (int64_t row = 0; row < from.rows; ++row)
      std::memcpy(to + row * row_bytes, static_cast<const char*>(from.data) + row * from.row_stride,
                  row_bytes);
  }
}

}  // namespace

class Transfer {
 public:
  explicit Transfer(const TransferJob& job) : job_(job) {}

  ~Transfer() {
    stopped_ = true;
    for (std::thread& thread : threads_) thread.join();
  }

  void start() {
    int device;
    check(cudaGetDevice(&device));
    for (int i = 0; i < job_.threads; ++i)
      threads_.emplace_back([this, i, device] { run(i, device); });
  }

  bool wait_for_part(int64_t part) {
    oldest_ = part;
    const int64_t rows = std::min(job_.part_rows, job_.host.rows - part * job_.part_rows);
    std::atomic<int64_t>& landed = landed_[part % 2];
    const bool is_over = wait_until([&] { return landed == rows || failed_; });
    if (failed_) std::rethrow_exception(error_);
    if (is_over) landed = 0;
    return is_over;
  }

 private:
  void run(int thread, int device) noexcept {
    const int64_t piece_bytes = job_.piece_rows * job_.host.width * job_.host.item_size;
    try {
      check(cudaSetDevice(device));
      Event copied;  // Making one for each piece would keep the driver from the caller's launches.
      while (!stopped_ && move(next_++, job_.pinned + thread * piece_bytes, copied)) {
      }
    } catch (...) {
      if (!stopped_.exchange(true)) error_ = std::current_exception(), failed_ = true;
    }
  }

  // Returns whether there was such a piece.
  bool move(int64_t piece, char* buffer, Event& copied) {
    const int64_t each = (job_.part_rows + job_.piece_rows - 1) / job_.piece_rows;
    const int64_t part = piece / each, start = piece % each * job_.piece_rows;
    const int64_t first = part * job_.part_rows + start;
    Strided rows = job_.host;
    rows.rows = std::min({job_.piece_rows, job_.part_rows - start, job_.host.rows - first});
    if (rows.rows <= 0) return false;
    rows.data = static_cast<const char*>(rows.data) + first * rows.row_stride;
    const int64_t row_bytes = rows.width * rows.item_size, bytes = rows.rows * row_bytes;
    const bool converts = job_.host_type != job_.card_type;
    char* const place = static_cast<char*>(job_.on_card[part % 2]) +
                        start * (converts ? rows.width * stored_size(job_.card_type) : row_bytes);

    if (job_.to_host) {
      copy_bytes(place, buffer, bytes, job_.stream);
      copied.record(job_.stream), copied.wait();
      std::memcpy(const_cast<void*>(rows.data), buffer, bytes);
    } else {
      gather_rows(rows, buffer);
      while (!wait_until([&] { return part < oldest_ + 2 || stopped_; })) {
      }
      if (stopped_) return false;
      rows.data = buffer, rows.row_stride = row_bytes, rows.column_stride = rows.item_size;
      converts ? convert(rows, job_.host_type, place, job_.card_type, job_.stream)
               : copy_bytes(buffer, place, bytes, job_.stream);
      copied.record(job_.stream), copied.wait();
    }
    landed_[part % 2] += rows.rows;
    return true;
  }

  const TransferJob job_;
  std::vector<std::thread> threads_;
  std::atomic<int64_t> next_{0}, oldest_{0}, landed_[2] = {};
  std::atomic<bool> stopped_{false}, failed_{false};
  std::exception_ptr error_;
};

Transfer* start_transfer(TransferJob job) {
  auto transfer = std::make_unique<Transfer>(job);
  transfer->start();
  return transfer.release();
}

bool wait_for_part(Transfer* transfer, int64_t part) { return transfer->wait_for_part(part); }

void end_transfer(Transfer* transfer) noexcept { delete transfer; }

}  // namespace gpuknn
