// Element-wise and row-wise utility kernels, which keep CuPy's run-time compiler off every path.
#include <memory>
#include <stdexcept>
#include <string>

#include "core/event.cuh"
#include "core/matrix.cuh"

namespace gpuknn {
namespace {

constexpr int kThreads = 256;

// Eight elements a thread, for the kernels that loop over their grid.
Grid looping_grid(int64_t elements) { return {ceil_div(elements, 8 * kThreads), kThreads}; }

__device__ int64_t grid_threads() { return int64_t{gridDim.x} * blockDim.x; }

template <class Stored, class Real>
__global__ void check_finite_kernel(const Stored* values, int64_t count, Status* status) {
  follow_earlier_kernel();
  bool nan = false, infinity = false;
#pragma unroll 8
  for (int64_t i = global_thread(); i < count; i += grid_threads()) {
    const Real value = widen<Real>(values[i]);
    nan |= value != value, infinity |= fabs(value) > kMaxFinite<Real>;
  }
  // One write a warp, since they cross the bus.
  nan = __any_sync(kAllLanes, nan), infinity = __any_sync(kAllLanes, infinity);
  if (nan && threadIdx.x % kWarp == 0) status->has_nan = true;
  if (infinity && threadIdx.x % kWarp == 0) status->has_infinity = true;
}

template <class Stored, class Real>
__global__ void convert_kernel(Strided from, Element type, Stored* to) {
  for (int64_t i = global_thread(); i < from.rows * from.width; i += grid_threads()) {
    const int64_t row = from.rows > 1 ? i / from.width : 0;
    const uint64_t bits = load_bits(from, row, i - row * from.width);
    to[i] = narrowed<Stored>(with_element<kNumberTypes>(type, [&](auto value, auto) {
      memcpy(&value, &bits, sizeof value);
      return widen<Real>(value);
    }));
  }
}

__global__ void scatter_order_kernel(Matrix rows, int stride, int* order) {
  for (int64_t i = global_thread(); i < rows.count; i += grid_threads())
    order[i] = row_number(rows, static_cast<int>(i * stride % rows.count));
}

__global__ void look_up_kernel(Items table, const int64_t* places, int64_t count, void* out) {
  for (int64_t i = global_thread(); i < count; i += grid_threads())
    copy_item(table, max(places[i], int64_t{0}), out, i);  // A replay may meet kUnanswered.
}

__global__ void fill_bytes_kernel(char* memory, int value, int64_t bytes) {
  for (int64_t i = global_thread(); i < bytes; i += grid_threads()) memory[i] = value;
}

template <class Word>
__global__ void move_rows_kernel(RowMove move) {
  const int64_t width = move.row_bytes / sizeof(Word);
  for (int64_t i = global_thread(); i < move.count * width; i += grid_threads()) {
    Word* const there = static_cast<Word*>(move.array) + move.ids[i / width] * width + i % width;
    Word* const here = static_cast<Word*>(move.some) + i;
    *(move.puts ? there : here) = *(move.puts ? here : there);
  }
}

__global__ void pack_bits_kernel(Strided booleans, uint8_t* out) {
  const int64_t width = (booleans.width + 7) / 8;
  for (int64_t i = global_thread(); i < booleans.rows * width; i += grid_threads()) {
    const char* const row =
        static_cast<const char*>(booleans.data) + i / width * booleans.row_stride;
    int byte = 0;
    for (int64_t first = i % width * 8, column = first; column < first + 8; ++column)
      byte = 2 * byte + (column < booleans.width && row[column * booleans.column_stride]);
    out[i] = byte;
  }
}

__global__ void narrow_kernel(const int64_t* from, int* to, int count) {
  for (int64_t i = global_thread(); i < count; i += grid_threads())
    to[i] = static_cast<int>(from[i]);
}

// The driver takes memory of its own when a kernel first runs.
struct OutOfMemory : std::bad_alloc {
  const char* what() const noexcept override {
    return "gpuknn needs a few MiB more GPU memory to load a kernel. Free some, or use "
           "device='cpu'.";
  }
};

}  // namespace

void fail(cudaError_t status) {
  cudaGetLastError();  // clears the error, so that the next call starts clean
  if (status == cudaErrorMemoryAllocation) throw OutOfMemory();
  throw std::runtime_error(std::string(cudaGetErrorName(status)) + ": " +
                           cudaGetErrorString(status));
}

void wait_for(Stream stream) { check(cudaStreamSynchronize(static_cast<cudaStream_t>(stream))); }

int read_count(const int* count, Stream stream) {
  if (recorder) recorder->spoil();
  int result;
  check(cudaMemcpyAsync(&result, count, sizeof result, cudaMemcpyDeviceToHost,
                        static_cast<cudaStream_t>(stream)));
  wait_for(stream);
  return result;
}

void* record_event(Stream stream) { return new Event(stream); }

void wait_for_event(void* event) { std::unique_ptr<Event>(static_cast<Event*>(event))->wait(); }

void check_finite(Matrix matrix, Status* status, Stream stream) {
  if (stored_size(matrix.type) == 1) return;  // integers and bits
  with_element<kRowTypes<float> | 1 << int(Element::float64)>(
      matrix.type, [&](auto stored, auto real) {
        using Stored = decltype(stored);
        const int64_t count = int64_t{matrix.count} * matrix.width;
        const Stored* values =
            static_cast<const Stored*>(matrix.data) + int64_t{matrix.first} * matrix.width;
        launch<check_finite_kernel<Stored, decltype(real)>>(early(looping_grid(count)), stream,
                                                            values, count, status);
      });
}

void convert(Strided from, Element from_type, void* to, Element to_type, Stream stream) {
  if (from_type == to_type && from.column_stride == from.item_size &&
      from.row_stride == from.width * from.item_size) {
    return copy_bytes(from.data, to, from.rows * from.row_stride, stream);
  }
  if (from.row_stride == from.width * from.column_stride) from.width *= from.rows, from.rows = 1;
  if (!(kRowTypes<double> >> int(to_type) & 1)) fail(cudaErrorInvalidValue);
  with_stored(to_type, [&](auto stored, auto real) {
    using Stored = decltype(stored);
    launch<convert_kernel<Stored, decltype(real)>>(looping_grid(from.rows * from.width), stream,
                                                   from, from_type, static_cast<Stored*>(to));
  });
}

void move_rows(RowMove move, Stream stream) {
  const int64_t bytes = move.count * move.row_bytes;
  const uintptr_t starts =
      reinterpret_cast<uintptr_t>(move.array) | reinterpret_cast<uintptr_t>(move.some);
  (starts | move.row_bytes) % 4 == 0
      ? launch<move_rows_kernel<uint32_t>>(looping_grid(bytes / 4), stream, move)
      : launch<move_rows_kernel<uint8_t>>(looping_grid(bytes), stream, move);
}

void pack_bits(Strided booleans, uint8_t* out, Stream stream) {
  launch<pack_bits_kernel>(looping_grid(booleans.rows * booleans.width), stream, booleans, out);
}

void narrow(const int64_t* from, int* to, int count, Stream stream) {
  launch<narrow_kernel>(looping_grid(count), stream, from, to, count);
}

void copy_bytes(const void* from, void* to, size_t bytes, Stream stream) {
  if (recorder) recorder->spoil();
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, static_cast<cudaStream_t>(stream)));
}

void fill_bytes(void* memory, int value, size_t bytes, Stream stream) {
  if (recorder) {
    return launch<fill_bytes_kernel>(looping_grid(bytes), stream, static_cast<char*>(memory), value,
                                     bytes);
  }
  check(cudaMemsetAsync(memory, value, bytes, static_cast<cudaStream_t>(stream)));
}

void scatter_order(Matrix rows, int stride, int* order, Stream stream) {
  launch<scatter_order_kernel>(looping_grid(rows.count), stream, rows, stride, order);
}

void look_up(Items table, const int64_t* places, int64_t count, void* out, Stream stream) {
  launch<look_up_kernel>(looping_grid(count), stream, table, places, count, out);
}

}  // namespace gpuknn
