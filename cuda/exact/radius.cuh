// What the routes of a radius search share: see RadiusSearch in api.h.
#pragma once

#include "core/matrix.cuh"
#include "core/sort.cuh"
#include "exact/api.h"

namespace gpuknn {

// Counts or writes those of one query's entries that are within the radius.
template <class Real>
class Collector {
 public:
  // The count is the job's, unless the caller has one of its own.
  __device__ Collector(const RadiusSearch& job, int query, int* count = nullptr)
      : radius_(static_cast<Real>(job.radius)),
        own_(job.self == kNoSelf ? -1 : job.self + row_number(job.queries, query)),
        offset_(job.offset),
        count_(count ? count : job.counts + query),
        run_(job.runs ? static_cast<Entry<Real>*>(job.runs[query]) : nullptr) {}

  __device__ bool reaches(Entry<Real> entry) const {
    return entry.value <= radius_ && entry.row != INT_MAX;
  }

  // Whole warps call this.
  __device__ void offer(bool valid, Entry<Real> entry) const {
    const bool kept = valid && reaches(entry) && entry.row + offset_ != own_;
    const int place = claim_slot(count_, kept);
    if (!kept || !run_) return;
    const int row = entry.row + offset_;
    if constexpr (sizeof(Real) == 8) {  // The padding too, since entries are loaded whole.
      *reinterpret_cast<double2*>(run_ + place) = {entry.value, __longlong_as_double(row)};
    } else {
      run_[place] = {entry.value, row};
    }
  }

 private:
  Real radius_;
  int own_, offset_;
  int* count_;
  Entry<Real>* run_;
};

}  // namespace gpuknn
