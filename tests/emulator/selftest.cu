// Small kernels, right and wrong, that test the emulator itself. `selftest NAME` runs one case and
// fails with a message if its answer is wrong or the emulator objects.

#include <cstdio>
#include <map>
#include <vector>

#include "core/launch.cuh"
#include "core/ptx.cuh"

using namespace gpuknn;

void expect(bool condition, int line = __builtin_LINE()) {
  if (condition) return;
  fprintf(stderr, "wrong answer at line %d\n", line);
  _Exit(1);
}

// Each thread reads what the thread `step` further on has written.
template <bool Barrier>
__global__ void read_neighbour(int step) {
  __shared__ unsigned cells[64];
  const unsigned other = threadIdx.x + step;
  unsigned* mine = cells;
  mine[threadIdx.x] = threadIdx.x + 1;
  if (Barrier) __syncthreads();
  if (other < blockDim.x) expect(cells[other] == other + 1);
}

__global__ void collectives() {
  const int lane = threadIdx.x % 32;
  if (threadIdx.x >= 72) return;
  expect(__syncthreads_count(threadIdx.x % 2) == 36);
  expect(__syncthreads_or(threadIdx.x == 70) && !__syncthreads_or(false));
  expect(__all_sync(~0u, threadIdx.x < 72) && __any_sync(~0u, lane == 7));
  if (threadIdx.x >= 64) return;
  expect(__ballot_sync(~0u, lane % 2) == 0xaaaaaaaa && warp_or(1u << lane / 2) == 0xffff);
  expect(__shfl_sync(~0u, lane + 0.1, 35) == 3.1);
  expect(__shfl_sync(~0u, lane, 1, 4) == lane / 4 * 4 + 1);
  expect(__shfl_xor_sync(~0u, -lane, 5) == -(lane ^ 5));
  expect(__shfl_up_sync(~0u, lane, 2) == (lane < 2 ? lane : lane - 2));
  expect(__shfl_down_sync(~0u, lane, 2) == (lane > 29 ? lane : lane + 2));
}

__global__ void divergent_shuffle() {
  if (threadIdx.x < 16) __shfl_xor_sync(~0u, 1, 1);
  __syncthreads();
}

__global__ void shuffle_from_exited_lane() {
  if (threadIdx.x < 16) __shfl_xor_sync(~0u, 1, 16);
}

__global__ void divergent_barrier() {
  if (threadIdx.x < 32) {
    __syncthreads();
  } else {
    __syncthreads();
  }
}

__global__ void store(float* to) { to[threadIdx.x] = 0; }
__global__ void store_vector(float* to) { *reinterpret_cast<float4*>(to) = {}; }
__global__ void store_shared() { dynamic_shared()[threadIdx.x] = 0; }

// c = a b', for a of 16 x 16 and b of 8 x 16 that lie one after the other at `rows`.
template <int Pending>
__global__ void multiply(const __half* rows, float* c) {
  auto* tile = reinterpret_cast<__half*>(dynamic_shared());
  const int lane = threadIdx.x;
  for (int i = 8 * lane; i < 24 * 16; i += 256) {
    copy_async(tile + i, rows + i);
    commit_copies();
  }
  wait_copies<Pending>();
  __syncthreads();
  uint32_t a[4], b[4];
  load_matrices(a, tile + lane % 16 * 16 + lane / 16 * 8);
  load_matrices(b, tile + (16 + lane % 8) * 16 + lane / 8 % 2 * 8);
  float* mine = c + lane / 4 * 8 + lane % 4 * 2;
  float sums[4] = {mine[0], mine[1], mine[64], mine[65]};
  mma_16x8x16(sums, a, b[0], b[1]);
  mine[0] = sums[0], mine[1] = sums[1], mine[64] = sums[2], mine[65] = sums[3];
}

template <int Pending>
void test_product() {
  const auto value = [](int i) { return i * i % 61 - 30; };
  alignas(16) __half rows[24 * 16];
  for (int i = 0; i < 24 * 16; ++i) rows[i] = __float2half_rn(value(i));
  float c[16 * 8];
  for (int i = 0; i < 16 * 8; ++i) c[i] = i;
  launch<multiply<Pending>>({1, 32, sizeof rows}, nullptr, rows, c);
  for (int i = 0; i < 16 * 8; ++i) {
    int sum = i;
    for (int k = 0; k < 16; ++k) sum += value(i / 8 * 16 + k) * value((16 + i % 8) * 16 + k);
    expect(c[i] == sum);
  }
}

void test_rounding() {
  for (int bits = 0; bits < 0x7c00; ++bits) {
    const float low = __half2float(__ushort_as_half(bits));
    const float middle = (low + fminf(__half2float(__ushort_as_half(bits + 1)), 65536)) / 2;
    expect(__half_as_ushort(__float2half_ru(low)) == bits);
    expect(__half_as_ushort(__float2half_ru(middle)) == bits + 1);
    expect(__half_as_ushort(__float2half_rd(middle)) == bits);
    expect(__half_as_ushort(__float2half_rn(-middle)) == 0x8000 + bits + bits % 2);
  }
  expect(__half2float(__float2half_rd(1e9f)) == 65504);

  alignas(16) __half rows[24 * 16] = {};
  rows[0] = __float2half_rn(3);
  rows[16] = __float2half_rn(INFINITY);
  rows[16 * 16] = rows[17 * 16] = __float2half_rn(1);
  float c[16 * 8] = {0x1p24f, 0x1p25f, INFINITY};
  launch<multiply<0>>({1, 32, sizeof rows}, nullptr, rows, c);
  expect(c[0] == 0x1p24f + 2 && c[1] == 0x1p25f);  // rounding to nearest adds 4 to each
  expect(c[2] == INFINITY && c[8] == INFINITY && isnan(c[10]));
}

int main(int, char** argv) {
  std::vector<float> global(32);
  const std::map<std::string, std::function<void()>> cases = {
      {"barrier", [] { launch<read_neighbour<true>>({3, 64}, nullptr, 1); }},
      {"collectives", [] { launch<collectives>({2, 1024}, nullptr); }},
      {"product", test_product<0>},
      {"rounding", test_rounding},
      {"no_barrier_before_next", [] { launch<read_neighbour<false>>({1, 64}, nullptr, 1); }},
      {"no_barrier_before_previous", [] { launch<read_neighbour<false>>({1, 64}, nullptr, -1); }},
      {"no_wait", test_product<1>},
      {"divergent_shuffle", [] { launch<divergent_shuffle>({1, 32}, nullptr); }},
      {"shuffle_from_exited_lane", [] { launch<shuffle_from_exited_lane>({1, 32}, nullptr); }},
      {"divergent_barrier", [] { launch<divergent_barrier>({1, 64}, nullptr); }},
      {"past_global", [&] { launch<store>({1, 33}, nullptr, global.data()); }},
      {"past_static_shared", [] { launch<read_neighbour<true>>({1, 65}, nullptr, 0); }},
      {"past_dynamic_shared", [] { launch<store_shared>({1, 33, 32}, nullptr); }},
      {"misaligned", [&] { launch<store_vector>({1, 1}, nullptr, global.data() + 1); }},
      {"early_without_wait", [] { launch<collectives>(early({1, 1024}), nullptr); }},
      {"too_many_threads", [] { launch<store_shared>({1, 1025, 2048}, nullptr); }},
      {"too_much_shared", [] { launch<store_shared>({1, 32, 164 * 1024}, nullptr); }},
  };
  try {
    cases.at(argv[1])();
  } catch (const std::runtime_error& error) {
    fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
