#pragma once

#include "core/copy_plan.h"

namespace pystate::cpu {

void copy(const CopyJob& job, int threads);

// Requests huge pages for memory that has not been written yet, because faulting in small pages
// takes several times as long as the copy. NumPy does this for its own arrays, but torch does not.
void prefer_huge_pages(std::byte* data, int64_t bytes);

// Faults in the pages of `data` now, on several threads. It overwrites one byte in each page.
void touch_pages(std::byte* data, int64_t bytes, int threads);

}  // namespace pystate::cpu
