// The fast path of ScanLog, which pystate.kernels documents. The log queues scans and returns their
// results later, so that only reading it synchronises with a GPU.
#include <algorithm>
#include <vector>

#include "python/outline.h"
#include "python/scan.h"
#include "python/torch_bridge.h"

#ifdef PYSTATE_CUDA
#include "cuda/scan.h"
#endif

namespace pystate::python {
namespace {

constexpr const char* kCaptureRefused =
    "pystate cannot scan while a CUDA graph is being captured, because the results have to reach "
    "the host. Scan outside the graph, and close() any monitor before capturing.";

// A *page* is an array of tallies, initially zero, in one device's memory. Each scan takes the next
// row. Only one stream writes to a page, so its rows are written in order.
struct Page {
  py::object records;       // the tensor that owns `rows`
  py::object torch_stream;  // the torch stream object, which `unread` returns to Python
  Device device;
  void* stream;
  Tally* rows;
  size_t capacity;
  size_t first_unread = 0;
  size_t used = 0;
};

// This page index means "no page". An entry that has it keeps its tally in `on_host_`.
constexpr int kOnHost = -1;
constexpr size_t kUsualCount = 8;  // the usual number of tensors in one call of a module

struct Entry {
  // A *passenger* is an appended item that is not a tensor. `read` returns it unchanged, in order
  // with the scans. This field is null for a tensor.
  py::object passenger;
  ScanSubject subject;
  int page = kOnHost;
  size_t row = 0;
};

// The tensors of one append that share a page, and so are scanned by one call of the kernel.
struct Group {
  int page;
  std::vector<ScanPlan> plans;
};

Tally* rows_of(const torch::Tensor& records, size_t least) {
  const TensorView& view = records.view;
  if (records.dtype != DType::Int64 || view.ndim != 2 || size_t(view.shape[0]) < least ||
      view.shape[1] * sizeof(int64_t) != sizeof(Tally) || view.strides[1] != 1 ||
      view.strides[0] != view.shape[1]) {
    throw py::value_error("scan records must be a contiguous int64 matrix of tallies");
  }
  return reinterpret_cast<Tally*>(view.data);
}

class ScanLog {
 public:
  explicit ScanLog(bool pages_on_cpu) : pages_on_cpu_(pages_on_cpu) {}

  // Scans the tensors of `sequence` into the log, and returns whether any is already known to hold
  // a non-finite value. Returns None, and appends nothing, if the kernels cannot read a tensor or a
  // tensor has no page with room.
  py::object append(const py::object& sequence) {
    // This holds a reference to each item, because the GIL may be released.
    std::vector<py::object> items;
    items.reserve(py::len(sequence));
    for (const py::handle item : sequence)
      items.push_back(py::reinterpret_borrow<py::object>(item));
    return append_all(items);
  }

  // Appends the tensors of a nested structure. Returns its outline (see outline.h), the number of
  // tensors, and what `append` would return for them. If that is None, the list of the tensors is
  // returned in its place.
  py::tuple append_tree(py::handle tree) {
    std::vector<py::object> tensors;
    tensors.reserve(kUsualCount);
    const py::object shape = outline(tree, tensors);
    py::object outcome = append_all(tensors);
    if (outcome.is_none()) {
      py::list refused;
      for (const py::object& tensor : tensors) refused.append(tensor);
      outcome = refused;
    }
    return py::make_tuple(shape, tensors.size(), outcome);
  }

  // Adds the zeroed tensor `records` as a page. Later scans on its device and the current stream
  // write into that page.
  void add_page(const py::object& records, const py::object& torch_stream) {
    const torch::Tensor tensor = torch::borrow(records).value();
    pages_.push_back({records, torch_stream, tensor.device, torch::current_stream(tensor.device),
                      rows_of(tensor, 1), size_t(tensor.view.shape[0])});
  }

  // Returns the number of free rows for scans on this tensor's device and the current stream.
  size_t room_for(py::handle tensor) const {
    const int page = open_page(torch::borrow(tensor).value().device);
    return page == kOnHost ? 0 : pages_[page].capacity - pages_[page].used;
  }

  // Returns (records, torch_stream, start, stop) for each page that has unread rows.
  py::list unread() const {
    py::list spans;
    for (const Page& page : pages_) {
      if (page.used > page.first_unread) {
        spans.append(py::make_tuple(page.records, page.torch_stream, page.first_unread, page.used));
      }
    }
    return spans;
  }

  // Returns each entry's result and empties the log. `copies` holds a host copy of each span that
  // unread() returned. If every entry is a finite tensor, the first `dispensable` results are None.
  py::list read(const py::list& copies, size_t dispensable) {
    std::vector<const Tally*> fetched(pages_.size());
    for (size_t p = 0, next = 0; p < pages_.size(); ++p) {
      if (const size_t count = pages_[p].used - pages_[p].first_unread) {
        const torch::Tensor copy = torch::borrow(copies[next++].ptr()).value();
        if (copy.device.is_cuda()) throw py::value_error("scan records must be read from the host");
        fetched[p] = rows_of(copy, count);
      }
    }
    const auto tally_of = [&](const Entry& entry) -> const Tally& {
      if (entry.page == kOnHost) return on_host_[entry.row];
      return fetched[entry.page][entry.row - pages_[entry.page].first_unread];
    };
    const auto finite = [&](const Entry& e) { return !e.passenger && !tally_of(e).nonfinite; };
    if (dispensable && !std::all_of(entries_.begin(), entries_.end(), finite)) dispensable = 0;

    py::list results(entries_.size());
    for (size_t i = 0; i < entries_.size(); ++i) {
      const Entry& entry = entries_[i];
      if (i < dispensable) {
        results[i] = py::none();
      } else {
        results[i] = entry.passenger ? entry.passenger : make_scan(tally_of(entry), entry.subject);
      }
    }
    clear();
    return results;
  }

 private:
  py::object append_all(const std::vector<py::object>& items) {
    std::vector<Entry> added;
    std::vector<Group> groups;
    added.reserve(items.size());
    for (const py::object& item : items) {
      if (!torch::is_tensor(item)) {
        added.push_back({item, {}});
      } else if (const auto entry = place(item, groups)) {
        added.push_back(*entry);
      } else {
        return py::none();
      }
    }
    bool nonfinite = false;
    for (const Group& group : groups) nonfinite |= run(group);
    std::move(added.begin(), added.end(), std::back_inserter(entries_));
    return py::bool_(nonfinite);
  }

  void clear() {
    entries_.clear();
    on_host_.clear();
    for (int p = int(pages_.size()) - 1; p >= 0; --p) {
      pages_[p].first_unread = pages_[p].used;
      if (last_page(pages_[p].device, pages_[p].stream) != p) pages_.erase(pages_.begin() + p);
    }
  }

  int last_page(Device device, void* stream) const {
    for (int p = int(pages_.size()) - 1; p >= 0; --p) {
      if (pages_[p].device == device && pages_[p].stream == stream) return p;
    }
    return kOnHost;
  }

  int open_page(Device device) const { return last_page(device, torch::current_stream(device)); }

  std::optional<Entry> place(py::handle item, std::vector<Group>& groups) const {
    const auto tensor = torch::borrow(item);
    if (!tensor || !tensor->dtype) return {};
    const bool paged = tensor->device.is_cuda() || pages_on_cpu_;
    const int page = paged ? open_page(tensor->device) : kOnHost;
    if (paged && page == kOnHost) return {};

    auto group = std::find_if(groups.begin(), groups.end(),
                              [&](const Group& other) { return other.page == page; });
    if (group == groups.end()) {
      group = groups.insert(group, {page, {}});
      group->plans.reserve(kUsualCount);
    }
    const size_t row = (paged ? pages_[page].used : on_host_.size()) + group->plans.size();
    if (paged && row == pages_[page].capacity) return {};
    group->plans.push_back(plan_scan(tensor->view, *tensor->dtype));
    return Entry{{}, {group->plans.back(), tensor->negated}, page, row};
  }

  bool run(const Group& group) {
    const size_t count = group.plans.size();
    if (group.page == kOnHost) {
      on_host_.resize(on_host_.size() + count);
      Tally* const tallies = &*(on_host_.end() - count);
      reduce_on_cpu(cpu::scan, group.plans.data(), tallies, count);
      return std::any_of(tallies, tallies + count, [](const Tally& t) { return t.nonfinite; });
    }
    Page& page = pages_[group.page];
    Tally* const tallies = page.rows + page.used;
    // Claim the rows before launching, because a failed launch may still have written to them.
    page.used += count;
    if (!page.device.is_cuda()) {
      reduce_on_cpu(cpu::scan, group.plans.data(), tallies, count);
      return false;
    }
#ifdef PYSTATE_CUDA
    const torch::DeviceGuard guard(page.device);
    if (cuda::is_capturing(page.stream)) throw std::runtime_error(kCaptureRefused);
    cuda::scan(group.plans.data(), tallies, count, page.stream);
    return false;
#else
    throw std::runtime_error("pystate was built without CUDA");
#endif
  }

  const bool pages_on_cpu_;
  std::vector<Entry> entries_;
  std::vector<Tally> on_host_;
  std::vector<Page> pages_;
};

}  // namespace

void bind_scan_log(py::module_& module) {
  module.attr("tally_words") = sizeof(Tally) / sizeof(int64_t);
  module.attr("capture_refused") = kCaptureRefused;
  py::class_<ScanLog>(module, "ScanLog")
      .def(py::init<bool>())
      .def("append", &ScanLog::append)
      .def("append_tree", &ScanLog::append_tree)
      .def("add_page", &ScanLog::add_page)
      .def("room_for", &ScanLog::room_for)
      .def("unread", &ScanLog::unread)
      .def("read", &ScanLog::read);
}

}  // namespace pystate::python
