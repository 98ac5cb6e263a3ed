// The native interface. Callers own all memory: functions take device pointers, sizes and a stream,
// queue their work, and throw std::runtime_error or std::bad_alloc if CUDA refuses it.
//
// build_wrapper.py makes the Python module from every api.h. There a field with an initialiser may
// be left out, and arguments go by their names here.
#pragma once

#include <cstddef>
#include <cstdint>

#include "../gpuknn/_core/base/elements.h"

namespace gpuknn {

using Stream = void*;

// ---- The card (device.cu) -----------------------------------------------------------------------

struct Card {
  char name[256];
  int major, minor;
  int multiprocessors;
  int shared_memory;  // the maximum for one block, in bytes
  bool wgmma;         // whether the code that this card loads has Hopper's tensor-core loop
};

const char* compiled_architectures();
int toolkit_version();  // of the build, as 1000 * major + 10 * minor
int driver_version();   // likewise, the latest that the driver knows; 0 without one
int device_count();
Card current_card();  // throws if no compiled code runs on it

// ---- Arrays (arrays.cu) -------------------------------------------------------------------------

// A row is read as (row - mean) * factor. The factor is 0 for a row that cannot be normalised.
struct Normaliser {
  double mean, factor;
};

// Some rows of a C-contiguous array. Row i of the view is row first + i of the
// array or, with ids, row ids[first + i].
struct Matrix {
  const void* data;
  int width;     // in features, so that a row of bits has an eighth as many bytes
  Element type;  // one that rows are kept in
  int first, count;
  const int* ids = nullptr;
  const Normaliser* normalisers = nullptr;  // if any, one for each row of the array
};

// A two-dimensional array of any layout.
struct Strided {
  const void* data;
  int64_t rows, width, row_stride, column_stride;  // strides are in bytes
  int item_size;
};

// A contiguous array of items of 1, 2, 4 or 8 bytes.
struct Items {
  const void* data;
  int64_t count;
  int item_size;
};

// Flags that kernels raise, in pinned host memory. The caller clears them, and reads them after
// wait_for.
struct Status {
  bool has_nan, has_infinity, has_negative, has_unanswered;
  double report[4];  // what a function says that it reports
};

void wait_for(Stream stream);
int read_count(const int* count, Stream stream);  // waits
void* record_event(Stream stream);
void wait_for_event(void* event);  // once for each, since it frees the event
void check_finite(Matrix matrix, Status* status, Stream stream);
void convert(Strided from, Element from_type, void* to, Element to_type, Stream stream);

// Row i of `some` is taken from row ids[i] of the array, or put there.
struct RowMove {
  void* array;
  const int* ids;
  void* some;
  int64_t count, row_bytes;
  bool puts;
};

void move_rows(RowMove move, Stream stream);
void pack_bits(Strided booleans, uint8_t* out, Stream stream);  // as numpy.packbits, row by row
void look_up(Items table, const int64_t* places, int64_t count, void* out, Stream stream);
void narrow(const int64_t* from, int* to, int count, Stream stream);
void copy_bytes(const void* from, void* to, size_t bytes, Stream stream);  // also to pinned memory
void fill_bytes(void* memory, int value, size_t bytes, Stream stream);
// order[i] is the number of row i * stride mod count of the view. Stride and count are coprime.
void scatter_order(Matrix rows, int stride, int* order, Stream stream);

// ---- Metrics ------------------------------------------------------------------------------------

enum class Metric : int {
  euclidean,
  sqeuclidean,
  cosine,
  inner_product,  // the last with a product form
  manhattan,
  chebyshev,
  minkowski,
  canberra,
  braycurtis,
  hamming,
  jaccard,
  hellinger,
  jensenshannon,
  haversine,
  bitwise_hamming,       // not divided by the width
  correlation = cosine,  // with rows normalised about their means
  bitwise_jaccard = jaccard,
};

struct Formula {
  Metric metric;
  double p;  // for minkowski
};

enum class Normalising : int { unit, centred_unit, unit_sum };

// normalisers.cu. Under unit_sum, reports negative values.
void find_normalisers(Matrix matrix, Normalising kind, Normaliser* out, Status* status,
                      Stream stream);

// ---- Screens (frame.cu, pack.cu, pack_integers.cu) ----------------------------------------------

// Rows are rounded as scale * (row - centre).
struct Frame {
  void* centre;   // one row, of the type that the rows are computed in
  double* scale;  // a power of two, and then the norm of a usual row in the frame
};

void choose_centre(Matrix rows, void* centre, Stream stream);
void choose_frame(Matrix rows, Frame frame, Stream stream);
size_t packed_rows_bytes(int count, int width);
void pack_rows(Matrix rows, Metric metric, Frame frame, void* packed, Stream stream,
               int row_tile = 256);
// The other side of the product, for the nearest centre. It takes packed_rows_bytes too.
void pack_points(Matrix points, Metric metric, Frame frame, void* packed, Stream stream);

// What the tensor cores multiply: a copy in fp16, one that is rounded to int8, or the rows' own
// values.
enum class OperandType : int { float16, rounded, int8, uint8, bits };

// Rows as the tile loop reads them. Bits have no frame.
struct Screen {
  Matrix rows;  // in the order in which they were packed
  Metric metric;
  Frame frame;
  void* packed;                // screen_bytes; if null, each pass packs the rows anew
  const void* mask = nullptr;  // if any, the rows that may be found: see mask_tiles
  OperandType operand = OperandType::float16;
  bool is_in_place = false;  // for the rows' own values, if each row is aligned to 16 bytes
  bool is_sorted = false;    // whether it was packed after sort_tiles
};

size_t screen_bytes(Screen screen);
void pack_screen(Screen screen, Stream stream);
// Reorders the ids of a packed screen of the rows' own values within each tile, so that the rows
// that a lane tests together have like biases. It must then be packed again.
void sort_tiles(Screen screen, Stream stream);

// doc/planner.md describes this and the other plans.
struct TilePlan {
  bool wgmma;
  int row_tile;  // 256 or 64
  int blocks, cluster;
  int span, band;
  int stages, stage_steps;
  int query_slots, lead;
};

// ---- Results ------------------------------------------------------------------------------------

// Row i gets query i's distances, in the type that the queries are computed in.
struct Output {
  void* data;
  int64_t stride;
};

// A row of k for each row of the query array. Distances are typed as in an Output.
struct Answers {
  void* distances;
  int64_t* indices;
  int k;
};

// How a block keeps its best k.
struct SelectPlan {
  int threads;
  int capacity;
  bool in_shared;  // else the buffers are in the workspace
};

constexpr int64_t kUnanswered = -2;
constexpr int kNoSelf = INT32_MIN;

// ---- Copies between pageable host memory and the card (transfer.cu) -----------------------------

// The host's rows go in parts to two C-contiguous arrays on the card, which take turns. The other
// way, there is one part, and both sides are C-contiguous and of one type.
struct TransferJob {
  Strided host;
  bool to_host;
  void* on_card[2];
  int64_t part_rows;
  // If these are equal, items of any type are copied as they are.
  Element host_type = Element::float32, card_type = Element::float32;
  char* pinned;  // a piece of the host's type for each thread
  int64_t piece_rows;
  int threads;
  Stream stream;
};

// A transfer runs in threads of its own, from its start until its end.
class Transfer;
Transfer* start_transfer(TransferJob job);
// Lets the parts before this one be overwritten, and returns whether it has landed. It waits for
// that, but not for long.
bool wait_for_part(Transfer* transfer, int64_t part);
// Stops, waits for what is in flight, and frees the transfer.
void end_transfer(Transfer* transfer) noexcept;

}  // namespace gpuknn
