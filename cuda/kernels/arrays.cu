// Element-wise and row-wise chores, which keep CuPy's run-time compiler off every path.
#include <memory>
#include <stdexcept>
#include <string>

#include "common/event.cuh"
#include "common/matrix.cuh"

namespace gpuknn {
namespace {

constexpr int kThreads = 256;

// Eight elements a thread, for the kernels that loop over their grid.
Grid looping_grid(int64_t elements) { return {ceil_div(elements, 8 * kThreads), kThreads}; }

__device__ int64_t grid_threads() { return int64_t{gridDim.x} * blockDim.x; }

template <class Real>
__global__ void check_finite_kernel(const Real* values, int64_t count, Status* status) {
  bool nan = false, infinity = false;
#pragma unroll 8
  for (int64_t i = global_thread(); i < count; i += grid_threads()) {
    nan |= values[i] != values[i];
    infinity |= fabs(values[i]) > kLargest<Real>;
  }
  // One write a warp, since they cross the bus.
  nan = __any_sync(kAllLanes, nan), infinity = __any_sync(kAllLanes, infinity);
  if (nan && threadIdx.x % kWarp == 0) status->has_nan = true;
  if (infinity && threadIdx.x % kWarp == 0) status->has_infinity = true;
}

// Reads `size` bytes as a little-endian integer, from any address.
__device__ uint64_t load_bits(const unsigned char* from, int size) {
  if (reinterpret_cast<uintptr_t>(from) % size == 0) {
    if (size == 4) return *reinterpret_cast<const uint32_t*>(from);
    if (size == 8) return *reinterpret_cast<const uint64_t*>(from);
  }
  uint64_t bits = 0;
  for (int i = 0; i < size; ++i) bits |= uint64_t{from[i]} << 8 * i;
  return bits;
}

template <class Real>
__device__ Real decode(uint64_t bits, char kind, int size) {
  const int unused = 64 - 8 * size;
  if (kind == 'i') return static_cast<Real>(static_cast<int64_t>(bits << unused) >> unused);
  if (kind != 'f') return static_cast<Real>(bits);
  if (size == 2) return __half2float(__ushort_as_half(static_cast<uint16_t>(bits)));
  if (size == 4) return __uint_as_float(static_cast<uint32_t>(bits));
  return static_cast<Real>(__longlong_as_double(bits));
}

template <class Real>
__global__ void convert_kernel(Strided from, Real* to) {
  for (int64_t i = global_thread(); i < from.rows * from.width; i += grid_threads()) {
    const int64_t offset = i / from.width * from.row_stride + i % from.width * from.column_stride;
    const auto* address = static_cast<const unsigned char*>(from.data) + offset;
    to[i] = decode<Real>(load_bits(address, from.item_size), from.kind, from.item_size);
  }
}

__global__ void scatter_order_kernel(int* order, int count, int stride) {
  for (int64_t i = global_thread(); i < count; i += grid_threads()) order[i] = i * stride % count;
}

template <class Real>
__global__ void gather_kernel(Matrix rows, Real* out) {
  for (int64_t i = global_thread(); i < int64_t{rows.count} * rows.width; i += grid_threads()) {
    const int64_t row = row_number(rows, i / rows.width);
    out[i] = static_cast<const Real*>(rows.data)[row * rows.width + i % rows.width];
  }
}

__global__ void narrow_kernel(const int64_t* from, int* to, int count) {
  for (int64_t i = global_thread(); i < count; i += grid_threads())
    to[i] = static_cast<int>(from[i]);
}

// A warp for each query.
template <class Real>
__global__ void drop_self_kernel(Answers from, Answers to, Matrix queries, const int* own,
                                 int first) {
  if (global_thread() / kWarp >= queries.count) return;
  const int64_t query = row_number(queries, global_thread() / kWarp);
  const int64_t row = own ? own[query] : first + query;
  int dropped = -1;
  for (int i = threadIdx.x % kWarp; i < from.k; i += kWarp) {
    if (from.indices[query * from.k + i] == row) dropped = i;
  }
  dropped = team_max(dropped);
  const Real* const distances = static_cast<const Real*>(from.distances) + query * from.k;
  if (dropped < 0) dropped = !own && distances[0] == distances[to.k] ? 0 : to.k;
  for (int i = threadIdx.x % kWarp; i < to.k; i += kWarp) {
    const int source = i + (i >= dropped);
    to.indices[query * to.k + i] = from.indices[query * from.k + source];
    static_cast<Real*>(to.distances)[query * to.k + i] = distances[source];
  }
}

}  // namespace

void fail(cudaError_t status) {
  cudaGetLastError();  // clears the error, so that the next call starts clean
  throw std::runtime_error(std::string(cudaGetErrorName(status)) + ": " +
                           cudaGetErrorString(status));
}

void wait_for(Stream stream) { check(cudaStreamSynchronize(static_cast<cudaStream_t>(stream))); }

void* record_event(Stream stream) { return new Event(stream); }

void wait_for_event(void* event) { std::unique_ptr<Event>(static_cast<Event*>(event))->wait(); }

void check_finite(Matrix matrix, Status* status, Stream stream) {
  with_real(matrix.is_double, [&](auto real) {
    using Real = decltype(real);
    const int64_t count = int64_t{matrix.count} * matrix.width;
    const Real* values =
        static_cast<const Real*>(matrix.data) + int64_t{matrix.first} * matrix.width;
    launch<check_finite_kernel<Real>>(looping_grid(count), stream, values, count, status);
  });
}

void convert(Strided from, void* to, bool to_double, Stream stream) {
  const int size = to_double ? 8 : 4;
  if (from.kind == 'f' && from.item_size == size && from.column_stride == size &&
      from.row_stride == from.width * size) {
    return check(cudaMemcpyAsync(to, from.data, from.rows * from.row_stride,
                                 cudaMemcpyDeviceToDevice, static_cast<cudaStream_t>(stream)));
  }
  with_real(to_double, [&](auto real) {
    using Real = decltype(real);
    launch<convert_kernel<Real>>(looping_grid(from.rows * from.width), stream, from,
                                 static_cast<Real*>(to));
  });
}

void gather(Matrix rows, void* out, Stream stream) {
  with_real(rows.is_double, [&](auto real) {
    using Real = decltype(real);
    launch<gather_kernel<Real>>(looping_grid(int64_t{rows.count} * rows.width), stream, rows,
                                static_cast<Real*>(out));
  });
}

void narrow(const int64_t* from, int* to, int count, Stream stream) {
  launch<narrow_kernel>(looping_grid(count), stream, from, to, count);
}

void fill_bytes(void* memory, int value, size_t bytes, Stream stream) {
  check(cudaMemsetAsync(memory, value, bytes, static_cast<cudaStream_t>(stream)));
}

void scatter_order(int* order, int count, int stride, Stream stream) {
  launch<scatter_order_kernel>(looping_grid(count), stream, order, count, stride);
}

void drop_self(Answers from, Answers to, Matrix queries, const int* own, int first, Stream stream) {
  const Grid grid{ceil_div(int64_t{queries.count} * kWarp, kThreads), kThreads};
  with_real(queries.is_double, [&](auto real) {
    launch<drop_self_kernel<decltype(real)>>(grid, stream, from, to, queries, own, first);
  });
}

}  // namespace gpuknn
