#include <sanitizer/common_interface_defs.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <utility>
#include <vector>

#include "cuda_runtime.h"

#ifndef __SANITIZE_ADDRESS__
#define __sanitizer_start_switch_fiber(fake_stack, ...) static_cast<void>(fake_stack)
#define __sanitizer_finish_switch_fiber(...)
#endif

namespace shim {
namespace {

constexpr unsigned kWarpSize = 32;
constexpr size_t kStackBytes = 64 * 1024;

enum class State { Ready, AtWarpExchange, AtBarrier, Done };

// A place to resume at.
struct Context {
  void* registers[5];
  ucontext_t* start = nullptr;  // Set until a fiber first runs.
};

struct Fiber {
  Context context;
  ucontext_t start;
  std::vector<char> stack = std::vector<char>(kStackBytes);
  State state;
  uint64_t offered;
};

std::vector<Fiber> fibers;
Context scheduler;
[[maybe_unused]] const void* scheduler_stack;
[[maybe_unused]] size_t scheduler_stack_bytes;
const std::function<void()>* running_kernel;
uint64_t exchanged[kWarpSize];

[[noreturn]] void fail(const char* what) {
  std::printf("FAILED in block %u: %s\n", blockIdx.x, what);
  std::exit(1);
}

__attribute__((no_sanitize_address, noipa)) void enter(Context& to) {
  if (to.start) setcontext(std::exchange(to.start, nullptr));
  __builtin_longjmp(to.registers, 1);
}

// Not swapcontext, which makes a system call, and whose ASan wrapper wipes the guards around the
// variables on the other stack.
__attribute__((no_sanitize_address, noipa)) void jump(Context& from, Context& to) {
  if (__builtin_setjmp(from.registers) == 0) enter(to);
}

void yield(State state) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.state = state;
  void* fake_stack = nullptr;
  __sanitizer_start_switch_fiber(&fake_stack, scheduler_stack, scheduler_stack_bytes);
  jump(fiber.context, scheduler);
  __sanitizer_finish_switch_fiber(fake_stack, &scheduler_stack, &scheduler_stack_bytes);
}

// A fiber serves the same thread index in every block.
void fiber_main() {
  __sanitizer_finish_switch_fiber(nullptr, &scheduler_stack, &scheduler_stack_bytes);
  for (;;) {
    (*running_kernel)();
    yield(State::Done);
  }
}

void resume(unsigned thread) {
  Fiber& fiber = fibers[thread];
  threadIdx.x = thread;
  void* fake_stack = nullptr;
  __sanitizer_start_switch_fiber(&fake_stack, fiber.stack.data(), kStackBytes);
  jump(scheduler, fiber.context);
  __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
}

void prepare(Fiber& fiber) {
  getcontext(&fiber.start);
  fiber.start.uc_stack.ss_sp = fiber.stack.data();
  fiber.start.uc_stack.ss_size = kStackBytes;
  makecontext(&fiber.start, fiber_main, 0);
  fiber.context.start = &fiber.start;
}

void create_fibers() {
  fibers.resize(1024);
  for (Fiber& fiber : fibers) prepare(fiber);
}

unsigned count_in(State state, unsigned first, unsigned count) {
  return unsigned(std::count_if(&fibers[first], &fibers[first] + count,
                                [&](const Fiber& fiber) { return fiber.state == state; }));
}

// Until it stands at a barrier or is done.
void run_warp(unsigned first) {
  for (;;) {
    for (unsigned lane = 0; lane < kWarpSize; ++lane) resume(first + lane);
    const unsigned exchanging = count_in(State::AtWarpExchange, first, kWarpSize);
    if (exchanging == 0) return;
    if (exchanging != kWarpSize) fail("only part of a warp reached a shuffle or vote");
    for (unsigned lane = 0; lane < kWarpSize; ++lane)
      exchanged[lane] = fibers[first + lane].offered;
  }
}

void run_block(unsigned threads, bool backwards) {
  const unsigned warps = threads / kWarpSize;
  for (;;) {
    for (unsigned w = 0; w < warps; ++w) run_warp((backwards ? warps - 1 - w : w) * kWarpSize);
    const unsigned done = count_in(State::Done, 0, threads);
    if (done == threads) return;
    if (done != 0) fail("only part of a block reached a barrier");
  }
}

}  // namespace

void run_grid(unsigned blocks, unsigned threads, const std::function<void()>& kernel) {
  if (fibers.empty()) create_fibers();
  running_kernel = &kernel;
  gridDim.x = blocks;
  blockDim.x = threads;
  // The hardware promises no order of blocks or of warps, so both change.
  for (unsigned b = 0; b < blocks; ++b) {
    blockIdx.x = launches % 2 ? blocks - 1 - b : b;
    run_block(threads, (launches / 2 + b) % 2);
  }
}

void wait_for_block() { yield(State::AtBarrier); }

const uint64_t* exchange_in_warp(unsigned mask, uint64_t value) {
  if (mask != 0xffffffff) fail("the shim knows only exchanges of a whole warp");
  fibers[threadIdx.x].offered = value;
  yield(State::AtWarpExchange);
  return exchanged;
}

}  // namespace shim
