#pragma once

#include "core/scan_plan.h"
#include "core/tally.h"

namespace pystate {

// The facts about a scanned tensor that are needed to interpret its tally later.
struct ScanSubject {
  DType dtype = DType::Bool;
  bool negated = false;  // torch's lazy negation: the values in memory have the opposite sign.
  int64_t count = 0;
  int64_t repeat = 1;

  ScanSubject() = default;
  ScanSubject(const ScanPlan& plan, bool negated)
      : dtype(plan.dtype), negated(negated), count(plan.count), repeat(plan.repeat) {}
};

// An absolute value. Integers are kept as integers, because a double cannot hold every int64.
struct Magnitude {
  bool is_integer;
  uint64_t integer;
  double real;
};

struct ScanResult {
  Magnitude abs_min, abs_max, min_nonzero, max_finite;
  int64_t nan_count, posinf_count, neginf_count, numel;
};

ScanResult interpret(const Tally& tally, const ScanSubject& subject);

}  // namespace pystate
