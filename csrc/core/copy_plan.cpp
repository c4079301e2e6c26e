#include "core/copy_plan.h"

#include <algorithm>
#include <stdexcept>

namespace pystate {
namespace {

// Merges `outer` into `inner` if `inner` has no padding and both the source and the destination are
// contiguous across the two dimensions. Returns whether it merged them.
bool absorb(CopyDim& inner, const CopyDim& outer) {
  const bool whole = inner.begin == 0 && inner.end == inner.size;
  const bool from_runs_on =
      outer.from_stride == inner.size * inner.from_stride || outer.end - outer.begin == 1;
  if (!whole || !from_runs_on || outer.to_stride != inner.size * inner.to_stride) return false;
  inner.begin = outer.begin * inner.size;
  inner.end = outer.end * inner.size;
  inner.size *= outer.size;
  return true;
}

// Adds the plan that copies `rows` rows of `chunk`, starting at `from_row`, into every
// `row_step`-th row of `out`, starting at `to_row`.
void add_block(CopyJob& job, const RawView& out, const RawView& chunk, int64_t from_row,
               int64_t to_row, int64_t row_step, int64_t rows) {
  const bool all_padding = std::count(chunk.shape, chunk.shape + chunk.ndim, 0) > 0;
  const size_t first = job.dims.size();
  for (int d = out.ndim - 1; d >= 0; --d) {
    const int64_t size = d ? out.shape[d] : rows;
    if (size == 1) continue;
    const int64_t length = d && !all_padding ? chunk.shape[d] : size;
    const int64_t begin = job.pad_left ? size - length : 0;
    const CopyDim dim{size, begin, begin + length, all_padding ? 0 : chunk.stride(d),
                      out.stride(d) * (d ? 1 : row_step)};
    if (job.dims.size() == first || !absorb(job.dims.back(), dim)) job.dims.push_back(dim);
  }
  if (job.dims.size() == first) job.dims.push_back({1, 0, 1, job.itemsize, job.itemsize});

  CopyDim& row = job.dims[first];
  if (all_padding) row.end = 0;
  // The stride of a source row with at most one element is never used, so choose the value that
  // selects the contiguous loops.
  if (row.end - row.begin <= 1) row.from_stride = job.itemsize;

  CopyPlan plan{all_padding ? nullptr : chunk.data + from_row * chunk.stride(0),
                out.data + to_row * out.stride(0), 1, first, int(job.dims.size() - first)};
  for (int d = 1; d < plan.ndim; ++d) plan.rows *= job.dims[first + d].size;
  job.plans.push_back(plan);
}

}  // namespace

int64_t CopyJob::elements() const {
  int64_t total = 0;
  for (const CopyPlan& plan : plans) total += elements(plan);
  return total;
}

void CopyJob::set_padding(const std::byte* element) {
  for (int i = 0; i < kWidestItem; ++i) padding[i] = element[i % itemsize];
}

void CopyJob::add(const RawView& out, const RawView& chunk, RowOrder order, int64_t done) {
  bool fits = chunk.ndim == out.ndim && out.ndim > 0 && order.ranks > 0 && order.rank_step >= 0 &&
              order.row_step > 0 && done >= 0 && chunk.shape[0] % order.ranks == 0;
  for (int d = 1; fits && d < out.ndim; ++d) fits = chunk.shape[d] <= out.shape[d];
  if (!fits) throw std::invalid_argument("a chunk does not fit its destination");
  if (std::count(out.shape, out.shape + out.ndim, 0) > 0) return;

  const int64_t share = chunk.shape[0] / order.ranks;
  for (int64_t rank = 0; share > 0 && rank < order.ranks; ++rank) {
    const int64_t start = rank * order.rank_step + done * order.row_step;
    if (start >= out.shape[0]) break;
    const int64_t room = (out.shape[0] - start + order.row_step - 1) / order.row_step;
    add_block(*this, out, chunk, rank * share, start, order.row_step, std::min(share, room));
  }
}

}  // namespace pystate
