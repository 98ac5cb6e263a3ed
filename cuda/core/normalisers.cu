// Finds the normaliser of every row: see normalisers.cuh.
#include "core/normalisers.cuh"

namespace gpuknn {
namespace {

constexpr int kThreads = 256;

template <class Real>
__global__ void normalisers_kernel(Matrix matrix, Normalising kind, int lanes, Normaliser* out,
                                   Status* status) {
  find_normaliser<Real>(matrix, global_thread() / lanes, kind, lanes, out, status);
}

}  // namespace

void find_normalisers(Matrix matrix, Normalising kind, Normaliser* out, Status* status,
                      Stream stream) {
  const int lanes = normalising_lanes(matrix.width);
  const Grid grid = grid_for(int64_t{matrix.count} * lanes, kThreads);
  with_real(matrix.type, [&](auto real) {
    launch<normalisers_kernel<decltype(real)>>(grid, stream, matrix, kind, lanes, out, status);
  });
}

}  // namespace gpuknn
