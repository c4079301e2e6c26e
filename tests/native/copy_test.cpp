// Holds one back end's copy against an oracle that works out every element on its own.
// Usage: copy_test cpu|cuda
#include "cpu/copy.h"

#include <cuda_runtime.h>

#include <cstring>
#include <stdexcept>

#include "cuda/copy.h"
#include "harness.h"

namespace pystate::test {
namespace {

using Shape = std::vector<int64_t>;

bool on_cuda = false;

RawView raw(const Array& array) {
  const TensorView view = array.view();
  return {view.data, view.ndim, view.shape, view.strides, view.itemsize};
}

Array randomised(Array array) {
  for (int64_t i = 0; i < array.extent * array.itemsize; ++i) {
    array.at(0)[i] = std::byte(random_bits());
  }
  return array;
}

Array contiguous(int itemsize, const Shape& shape, int64_t offset = 0) {
  Shape strides(shape.size(), 1);
  for (size_t d = shape.size() - 1; d > 0; --d) strides[d - 1] = strides[d] * shape[d];
  return randomised(Array(itemsize, shape, strides, offset));
}

// What belongs at a place in a row of `out` that comes from this row of the chunk; null for
// padding.
const std::byte* source(const Array& out, const Array& chunk, int64_t row, int64_t place,
                        bool left) {
  int64_t distance = row * chunk.strides[0];
  for (size_t d = out.shape.size() - 1; d > 0; place /= out.shape[d--]) {
    const int64_t index = place % out.shape[d] - (left ? out.shape[d] - chunk.shape[d] : 0);
    if (index < 0 || index >= chunk.shape[d]) return nullptr;
    distance += index * chunk.strides[d];
  }
  return chunk.at(distance);
}

void check(const Array& out, const std::vector<Array>& chunks, RowOrder order, bool left) {
  const int itemsize = out.itemsize;
  const Array padding = contiguous(itemsize, {1});
  const int64_t width = out.shape[0] ? out.view().numel() / out.shape[0] : 0;
  std::vector<std::byte> expected(out.at(0), out.at(out.extent));
  CopyJob job;
  job.itemsize = itemsize;
  job.pad_left = left;
  job.set_padding(padding.at(0));

  int64_t done = 0, written = 0;
  for (const Array& chunk : chunks) {
    job.add(raw(out), raw(chunk), order, done);
    const int64_t share = chunk.shape[0] / order.ranks;
    for (int64_t row = 0; row < chunk.shape[0]; ++row) {
      const int64_t target = row / share * order.rank_step + (done + row % share) * order.row_step;
      for (int64_t place = 0; target < out.shape[0] && place < width; ++place, ++written) {
        const std::byte* from = source(out, chunk, row, place, left);
        std::memcpy(&expected[(target * width + place) * itemsize], from ? from : padding.at(0),
                    itemsize);
      }
    }
    done += share;
  }
  expect(job.elements() == written, "each element must be written once: " + out.describe());
  on_cuda ? cuda::copy(job, nullptr) : cpu::copy(job, int(between(1, 3)));
  expect(std::equal(expected.begin(), expected.end(), out.at(0)),
         "wrong copy into " + out.describe() + ", first from " + chunks[0].describe());
}

void random_jobs() {
  for (int round = 0; round < (on_cuda ? 300 : 3000); ++round) {
    const int itemsize = 1 << between(0, 4);
    const int64_t ranks = between(1, 3), multiple = between(0, 1) ? 1 : 1 << between(1, 4);
    Shape widest(between(1, 4));
    for (int64_t& size : widest) size = between(0, 40) ? between(1, 4) : 0;
    widest.back() *= multiple * between(1, 3);
    std::vector<Array> chunks;
    int64_t share = 0;
    for (int n = between(1, 4); n > 0; --n) {
      Shape shape = widest;
      for (int64_t& size : shape) size = between(0, 1) ? size : between(0, size);
      if (between(0, 1)) shape.back() -= shape.back() % multiple;
      shape[0] = ranks * between(0, 3);
      share += shape[0] / ranks;
      chunks.push_back(between(0, 1) ? contiguous(itemsize, shape)
                                     : randomised(random_layout(itemsize, shape)));
    }
    widest[0] = between(0, 1) ? ranks * share : between(0, ranks * share + 2);
    const RowOrder order = between(0, 1) ? RowOrder{ranks, share, 1} : RowOrder{ranks, 1, ranks};
    check(contiguous(itemsize, widest, between(0, 3) ? 0 : 1), chunks, order, between(0, 1));
  }
}

// Rows of several segments, and more segments than the grid has teams.
void long_rows() {
  for (const bool left : {false, true}) {
    for (const int64_t width : {4095, 4096, 4097, 40'000}) {
      check(contiguous(4, {3, width}), {contiguous(4, {1, width}), contiguous(4, {2, width / 2})},
            {}, left);
    }
    check(contiguous(1, {70, 1031}), {contiguous(1, {70, 1001})}, {}, left);
    check(contiguous(2, {9000, 3}), {contiguous(2, {9000, 2})}, {}, left);
  }
}

// The source, the destination, the data's ends and the row's ends each have any alignment.
void odd_rows() {
  for (int round = 0; round < 150; ++round) {
    const int itemsize = 1 << between(0, 3);
    const int64_t width = between(200, 900) / itemsize;
    check(contiguous(itemsize, {2, 2, width}, between(0, 15)),
          {contiguous(itemsize, {1, between(1, 2), between(0, width)}, between(0, 15)),
           contiguous(itemsize, {1, 2, width - between(0, 3)}, between(0, 15))},
          {}, between(0, 1));
  }
  check(contiguous(2, {2, 50'259}), {contiguous(2, {2, 50'257}, 1)}, {}, true);
}

void misfits_are_refused() {
  const Array out = contiguous(4, {4, 3});
  for (const Shape& shape : {Shape{2, 4}, Shape{2}, Shape{3, 3}}) {
    try {
      CopyJob().add(raw(out), raw(contiguous(4, shape)), {2, 2, 1}, 0);
      expect(false, "a chunk that does not fit was planned");
    } catch (const std::invalid_argument&) {
    }
  }
}

void launches() {
  std::vector<Array> chunks;
  for (int i = 0; i < 200; ++i) chunks.push_back(contiguous(4, {2, between(1, 9), 4}));
  const int before = shim::launches;
  check(contiguous(4, {400, 9, 4}), chunks, {}, false);
  expect(shim::launches - before <= 7, "200 batches must take a few launches");
}

}  // namespace
}  // namespace pystate::test

int main(int, char** argv) {
  using namespace pystate::test;
  on_cuda = argv[1] == std::string("cuda");
  random_jobs();
  long_rows();
  odd_rows();
  misfits_are_refused();
  if (on_cuda) launches();
  std::puts("all right");
}
