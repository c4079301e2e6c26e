// Stands in for NCCL on one machine. The ranks meet in shared memory, and each collective blocks.
// With CUDASIM_STALL_SECONDS, one that cannot finish returns and stalls its stream, as NCCL's does.
#include <fcntl.h>
#include <nccl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <string>
#include <thread>
#include <utility>

#include "machine.h"

using sim::Access;
using sim::kMostDevices;
using sim::visible;

namespace {

enum class Kind { AllReduce, ReduceScatter, Reduce, AllGather, Broadcast, AllToAll, Split };

// What all ranks of one collective must agree on.
struct Signature {
  Kind kind;
  size_t bytes;
  bool operator==(const Signature&) const = default;
};

// The start of the shared memory. Each rank's slot for its data follows.
struct alignas(4096) Board {
  std::atomic<long> arrivals, departures;
  Signature signatures[kMostDevices];
};

constexpr size_t kSlotBytes = size_t(1) << 30;

}  // namespace

struct ncclComm {
  int rank, size;
  std::string name;
  Board* board;
  long meetings = 0;
  int splits = 0;
  // The device, if one thread drives all ranks, as DataParallel does.
  int driven_device = -1;
  int sent[kMostDevices] = {}, received[kMostDevices] = {};
  bool is_finalized = false, is_stalled = false;

  char* slot(int of) const { return reinterpret_cast<char*>(board + 1) + of * kSlotBytes; }
};

namespace {

// Each rank that one thread drives gets a thread of its own, until the group ends.
thread_local std::vector<std::jthread> group;

long stall_seconds() { return sim::setting("CUDASIM_STALL_SECONDS", 0); }

template <class Condition>
bool wait_until(Condition holds, long seconds = 90) {
  using std::chrono::steady_clock;
  const auto deadline = steady_clock::now() + std::chrono::seconds(seconds);
  for (; !holds(); usleep(100)) {
    if (steady_clock::now() > deadline) {
      std::fputs("cudasim: a collective HANGS\n", stderr);
      return false;
    }
  }
  return true;
}

bool meet(ncclComm* comm, long seconds = 90) {
  ++comm->board->arrivals;
  const long everyone = ++comm->meetings * comm->size;
  return wait_until([&] { return comm->board->arrivals >= everyone; }, seconds);
}

// Publishes this rank's bytes, and calls `read` while all slots hold those of this collective.
ncclResult_t exchange(ncclComm* comm, Signature signature, const void* own, size_t bytes,
                      const sim::Work& read) {
  if (bytes) std::memcpy(comm->slot(comm->rank), own, bytes);
  Signature* const all = comm->board->signatures;
  all[comm->rank] = signature;
  if (!meet(comm, stall_seconds() ? stall_seconds() : 90)) return ncclRemoteError;
  if (std::count(all, all + comm->size, signature) != comm->size) {
    std::fputs("cudasim: the ranks are in DIFFERENT collectives\n", stderr);
    return ncclInvalidUsage;
  }
  read();
  return meet(comm) ? ncclSuccess : ncclRemoteError;
}

struct Buffer {
  const void* address;
  size_t bytes;
};

// `finish` fills the result from the slots.
ncclResult_t collective(ncclComm* comm, Kind kind, Buffer from, Buffer to, cudaStream_t stream,
                        std::function<void(char*)> finish) {
  const auto run = [=] {
    sim::touch(stream, from.address, from.bytes, Access::Read, "a collective");
    const Signature signature{kind, std::max(from.bytes, to.bytes)};
    return exchange(comm, signature, visible(from.address), from.bytes, [&] {
      finish(visible(to.address));
      sim::touch(stream, to.address, to.bytes, Access::Write, "a collective");
    });
  };
  if (comm->driven_device < 0 && stall_seconds()) {
    comm->is_stalled = comm->is_stalled || run() != ncclSuccess;
    if (comm->is_stalled) sim::stall(stream);
    return ncclSuccess;
  }
  if (comm->driven_device < 0) return run();
  group.emplace_back([=] {
    cudaSetDevice(comm->driven_device);
    run();
  });
  return ncclSuccess;
}

struct BFloat16 {
  uint16_t bits;

  explicit BFloat16(float value) {
    const auto wide = std::bit_cast<uint32_t>(value);
    bits = value != value ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;  // to nearest even
  }
  operator float() const { return std::bit_cast<float>(uint32_t(bits) << 16); }
};

template <class Element, class Wide = Element>
void reduce_as(const ncclComm* comm, char* result, size_t first, size_t count, ncclRedOp_t op) {
  for (size_t i = 0; i < count; ++i) {
    const auto of = [&](int rank) {
      return Wide(reinterpret_cast<const Element*>(comm->slot(rank))[first + i]);
    };
    Wide all = of(0);
    for (int rank = 1; rank < comm->size; ++rank) {
      all = op == ncclMax    ? std::max(all, of(rank))
            : op == ncclMin  ? std::min(all, of(rank))
            : op == ncclProd ? all * of(rank)
                             : all + of(rank);
    }
    reinterpret_cast<Element*>(result)[i] = Element(op == ncclAvg ? all / comm->size : all);
  }
}

// In the order of ncclDataType_t. The last two are fp8, which can only be moved.
constexpr struct {
  size_t bytes;
  decltype(&reduce_as<float>) reduce;
} kTypes[] = {
    {1, reduce_as<int8_t>},
    {1, reduce_as<uint8_t>},
    {4, reduce_as<int32_t>},
    {4, reduce_as<uint32_t>},
    {8, reduce_as<int64_t>},
    {8, reduce_as<uint64_t>},
    {2, reduce_as<_Float16, float>},
    {4, reduce_as<float>},
    {8, reduce_as<double>},
    {2, reduce_as<BFloat16, float>},
    {1, nullptr},
    {1, nullptr},
};

ncclResult_t join(ncclComm_t* result, int size, const std::string& name, int rank) {
  const size_t bytes = sizeof(Board) + size * kSlotBytes;
  const int file = shm_open(name.c_str(), O_CREAT | O_RDWR, 0600);
  if (size > kMostDevices || ftruncate(file, bytes)) return ncclSystemError;
  void* const board = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  *result = new ncclComm{rank, size, name, static_cast<Board*>(board)};
  const bool has_met = meet(*result);
  shm_unlink(name.c_str());
  return has_met ? ncclSuccess : ncclRemoteError;
}

// A message between two ranks is a file, which appears whole.
std::string message_file(const ncclComm* comm, int from, int to, int number) {
  const int index = (number * kMostDevices + from) * kMostDevices + to;
  return "/dev/shm" + comm->name + "-message-" + std::to_string(index);
}

}  // namespace

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  static std::atomic<int> made;
  *id = {};
  std::snprintf(id->internal, sizeof id->internal, "/cudasim-%d-%d", getpid(), made++);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  return join(comm, size, id.internal, rank);
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t*) {
  return join(comm, size, id.internal, rank);
}

ncclResult_t ncclCommInitAll(ncclComm_t* comms, int size, const int* devices) {
  ncclUniqueId id;
  ncclGetUniqueId(&id);
  for (int rank = 0; rank < size; ++rank) {
    group.emplace_back([=] {
      join(comms + rank, size, id.internal, rank);
      comms[rank]->driven_device = devices[rank];
    });
  }
  return ncclGroupEnd();
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* part, ncclConfig_t*) {
  const int own[] = {color, key};
  int size = 0, rank = 0;
  const ncclResult_t status = exchange(comm, {Kind::Split, 0}, own, sizeof own, [&] {
    for (int other = 0; other < comm->size; ++other) {
      const int* const theirs = reinterpret_cast<const int*>(comm->slot(other));
      if (theirs[0] != color) continue;
      ++size;
      rank += std::pair(theirs[1], other) < std::pair(key, comm->rank);
    }
  });
  const std::string suffix = "-" + std::to_string(comm->splits++) + "-" + std::to_string(color);
  *part = nullptr;
  if (status != ncclSuccess || color == NCCL_SPLIT_NOCOLOR) return status;
  return join(part, size, comm->name + suffix, rank);
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* size) {
  *size = comm->size;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  *rank = comm->rank;
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) {
  *error = ncclSuccess;
  return ncclSuccess;
}

// As in NCCL, an orderly end waits for the other ranks, and an abort does not.
ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  if (comm->driven_device >= 0 || std::exchange(comm->is_finalized, true)) return ncclSuccess;
  ++comm->board->departures;
  const bool have_all_left = wait_until([&] { return comm->board->departures >= comm->size; });
  return have_all_left ? ncclSuccess : ncclRemoteError;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) { return ncclCommFinalize(comm); }

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (!std::exchange(comm->is_finalized, true)) ++comm->board->departures;
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() { return ncclSuccess; }

ncclResult_t ncclGroupEnd() {
  group.clear();
  return ncclSuccess;
}

ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  const size_t bytes = count * kTypes[type].bytes;
  const std::string file = message_file(comm, comm->rank, peer, comm->sent[peer]++);
  sim::touch(stream, from, bytes, Access::Read, "a send");
  std::ofstream(file + ".part").write(visible(from), bytes);
  return std::rename((file + ".part").c_str(), file.c_str()) ? ncclSystemError : ncclSuccess;
}

ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  const size_t bytes = count * kTypes[type].bytes;
  const std::string file = message_file(comm, peer, comm->rank, comm->received[peer]++);
  if (!wait_until([&] { return access(file.c_str(), R_OK) == 0; })) return ncclRemoteError;
  std::ifstream(file).read(visible(to), bytes);
  sim::touch(stream, to, bytes, Access::Write, "a receive");
  return unlink(file.c_str()) ? ncclSystemError : ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  const size_t bytes = count * kTypes[type].bytes;
  return collective(comm, Kind::AllReduce, {from, bytes}, {to, bytes}, stream,
                    [=](char* result) { kTypes[type].reduce(comm, result, 0, count, op); });
}

ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  const size_t bytes = count * kTypes[type].bytes;
  return collective(
      comm, Kind::ReduceScatter, {from, bytes * comm->size}, {to, bytes}, stream,
      [=](char* result) { kTypes[type].reduce(comm, result, count * comm->rank, count, op); });
}

ncclResult_t ncclReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  const size_t size = kTypes[type].bytes, received = comm->rank == root ? count : 0;
  return collective(comm, Kind::Reduce, {from, count * size}, {to, received * size}, stream,
                    [=](char* result) { kTypes[type].reduce(comm, result, 0, received, op); });
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  const size_t bytes = count * kTypes[type].bytes;
  return collective(comm, Kind::AllGather, {from, bytes}, {to, bytes * comm->size}, stream,
                    [=](char* result) {
                      for (int rank = 0; rank < comm->size; ++rank) {
                        std::copy_n(comm->slot(rank), bytes, result + rank * bytes);
                      }
                    });
}

extern "C" ncclResult_t ncclAlltoAll(const void* from, void* to, size_t count, ncclDataType_t type,
                                     ncclComm_t comm, cudaStream_t stream) {
  const size_t bytes = count * kTypes[type].bytes, all = bytes * comm->size;
  return collective(comm, Kind::AllToAll, {from, all}, {to, all}, stream, [=](char* result) {
    for (int rank = 0; rank < comm->size; ++rank) {
      std::copy_n(comm->slot(rank) + comm->rank * bytes, bytes, result + rank * bytes);
    }
  });
}

ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  const size_t bytes = count * kTypes[type].bytes;
  return collective(comm, Kind::Broadcast, {from, comm->rank == root ? bytes : 0}, {to, bytes},
                    stream, [=](char* result) { std::copy_n(comm->slot(root), bytes, result); });
}

ncclResult_t ncclBcast(void* buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}
