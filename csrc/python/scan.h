#pragma once

#include "core/scan_result.h"
#include "cpu/scan.h"
#include "python/bindings.h"
#include "python/torch_bridge.h"

namespace pystate::python {

// Runs a CPU reduction. If the work is long enough, it uses torch's threads and releases the GIL.
template <class Kernel, class Record>
void reduce_on_cpu(Kernel kernel, const ScanPlan* plans, Record* records, size_t count) {
  const int threads = cpu::worth_threads(plans, count) ? torch::thread_count() : 1;
  int64_t bytes = 0;
  for (size_t i = 0; i < count; ++i) bytes += plans[i].bytes();
  std::optional<py::gil_scoped_release> released;
  if (bytes >= kBytesWorthReleasingGil) released.emplace();
  kernel(plans, records, count, threads);
}

// Returns the pystate.Scan that reports a finished tally.
py::object make_scan(const Tally& tally, const ScanSubject& subject);

}  // namespace pystate::python
