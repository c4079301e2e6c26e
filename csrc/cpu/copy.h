#pragma once

#include "core/copy_plan.h"

namespace pystate::cpu {

void copy(const CopyJob& job, int threads);

// Asks for huge pages under memory that has not been written yet. NumPy does so for its own arrays
// and torch does not, and faulting in small pages takes several times as long as the copy.
void prefer_huge_pages(std::byte* data, int64_t bytes);

// Makes the system hand over new pages now, on several threads. Their content is lost.
void touch_pages(std::byte* data, int64_t bytes, int threads);

}  // namespace pystate::cpu
