// NCCL, through files: each communicator has a folder in SIM_DIR.
//
// It blocks where NCCL's source does:
// - A call only queues its work, which then waits for its peers for ever. Calls that don't match
//   never complete.
// - Making a communicator waits on the host for all members, and the first message from one rank
//   to another waits there for the other end. No abort ends those waits.
// - An abort ends queued work with no error, and leaves its output unwritten. It then waits for
//   the whole device, and until every graph that captured the communicator is destroyed.
#include <nccl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <fstream>
#include <map>
#include <mutex>
#include <random>
#include <utility>

#include "device.h"
#include "reductions.h"

using namespace gpusim;
using std::string;
using std::to_string;

// Never freed, since queued work may outlive it.
struct ncclComm {
  string folder;
  int rank, size;
  int device = current_device();
  long splits = 0;
  std::map<string, long> issued;  // by sequence: the collectives, or one direction of a pair
  std::shared_ptr<Mark> last;     // NCCL runs a communicator's work in order, whatever the streams
  std::atomic<bool> aborted = false;
  std::shared_ptr<char> users = std::make_shared<char>();  // queued or captured work has a copy
};

namespace {

constexpr size_t kBufferedBytes = 65536;  // a send up to this size needs no receiver
constexpr int kLongestPause = 1000;       // microseconds

// Files

void put(ncclComm* comm, const string& name, const void* data = "", size_t size = 0) {
  string path = comm->folder + "/" + name;
  std::ofstream(path + ".new", std::ios::binary).write((const char*)data, size);
  rename((path + ".new").c_str(), path.c_str());
}

bool exists(ncclComm* comm, const string& name) {
  return access((comm->folder + "/" + name).c_str(), F_OK) == 0;
}

void erase(ncclComm* comm, const string& name) { unlink((comm->folder + "/" + name).c_str()); }

string read(ncclComm* comm, const string& name) {
  std::ifstream file(comm->folder + "/" + name, std::ios::binary | std::ios::ate);
  string data(file.tellg(), '\0');
  file.seekg(0).read(data.data(), data.size());
  return data;
}

template <class Condition>
void poll(Condition condition) {
  for (int pause = 20; !condition(); pause = std::min(pause * 2, kLongestPause)) usleep(pause);
}

// Returns false if the work was ended instead.
template <class Condition>
bool wait_on_device(ncclComm* comm, Condition condition) {
  auto ended = [&] { return comm->aborted || has_failed(); };
  poll([&] { return ended() || condition(); });
  return !ended();
}

// Groups of calls

struct Operation {
  ncclComm* comm;
  void* stream;
  std::function<void(const string&)> offer, complete;  // each gets the operation's name
  string sequence, signature;
  string own_end, other_end;  // of a message's connection
  std::shared_ptr<char> user = comm->users;
};

thread_local int group_depth = 0;
thread_local std::vector<Operation> pending_operations;
thread_local std::vector<ncclComm*> pending_aborts;

// A graph runs its operations many times, so they are numbered as they run.
string next_name(const Operation& operation) {
  static std::mutex mutex;
  std::lock_guard held(mutex);
  // A rank that sends to itself counts each end on its own.
  long number = operation.comm->issued[operation.sequence + operation.own_end]++;
  return operation.sequence + "." + to_string(number) + "." + operation.signature;
}

// All offer before any waits, so the order within a group can't deadlock.
void run(const std::vector<Operation>& operations) {
  if (long delay = setting("SIM_NCCL_US", 0)) usleep(delay);
  std::vector<string> names;
  for (auto& operation : operations) {
    names.push_back(next_name(operation));
    if (!operation.comm->aborted) operation.offer(names.back());
  }
  for (size_t i = 0; i < operations.size(); i++) operations[i].complete(names[i]);
}

void connect(const std::vector<Operation>& operations) {
  for (auto& one : operations) {
    if (!one.own_end.empty() && !exists(one.comm, one.own_end)) put(one.comm, one.own_end);
  }
  for (auto& one : operations) {
    if (!one.other_end.empty()) poll([&] { return exists(one.comm, one.other_end); });
  }
}

void launch(void* stream, const std::vector<Operation>& operations) {
  bool captured = capture_of(stream) != nullptr;
  for (auto& one : operations) {
    if (!captured) wait_on_stream(stream, std::atomic_load(&one.comm->last));
  }
  enqueue(stream, [operations] { run(operations); });
  auto done = record(stream);
  for (auto& one : operations) {
    if (!captured) std::atomic_store(&one.comm->last, done);
  }
}

void finish_abort(ncclComm* comm) {
  synchronize_device(comm->device);  // it frees memory, which waits for every kernel
  poll([&] { return comm->users.use_count() == 1; });
  if (comm->size == setting("SIM_SLOW_ABORT_RANKS", 0)) usleep(setting("SIM_SLOW_ABORT_US", 0));
}

ncclResult_t end_of_call() {
  if (group_depth) return ncclSuccess;
  auto operations = std::exchange(pending_operations, {});
  if (!operations.empty() && failure_is_known(false)) return ncclUnhandledCudaError;
  connect(operations);
  std::map<void*, std::vector<Operation>> by_stream;
  for (auto& operation : operations) by_stream[operation.stream].push_back(operation);
  for (auto& [stream, together] : by_stream) launch(stream, together);
  for (ncclComm* comm : std::exchange(pending_aborts, {})) finish_abort(comm);
  return ncclSuccess;
}

ncclResult_t submit(Operation operation) {
  if (operation.comm->aborted) return ncclInvalidUsage;
  pending_operations.push_back(std::move(operation));
  return end_of_call();
}

// Collectives

// The last rank to have read the parts removes them.
void done_reading(ncclComm* comm, const string& name) {
  string tally = comm->folder + "/" + name + ".read";
  std::ofstream(tally, std::ios::app) << '.';
  struct stat found;
  if (stat(tally.c_str(), &found) == 0 && found.st_size == comm->size) {
    for (int rank = 0; rank < comm->size; rank++) erase(comm, name + "." + to_string(rank));
    unlink(tally.c_str());
  }
}

// Every collective is an all-gather of the inputs, from which `use` computes the output.
ncclResult_t collective(string signature, ncclComm* comm, void* stream, const void* input,
                        size_t bytes, std::function<void(const Parts&)> use) {
  auto offer = [=](const string& name) {
    put(comm, name + "." + to_string(comm->rank), input, bytes);
  };
  auto complete = [=](const string& name) {
    Parts parts;
    for (int rank = 0; rank < comm->size; rank++) {
      string part = name + "." + to_string(rank);
      if (!wait_on_device(comm, [&] { return exists(comm, part); })) return;
      parts.push_back(read(comm, part));
    }
    use(parts);
    done_reading(comm, name);
  };
  return submit({comm, stream, offer, complete, "all", signature});
}

// As in NCCL, calls pair up if their bytes do, whatever their types.
string signature(const char* kind, size_t count, ncclDataType_t type, int root = 0) {
  return kind + to_string(count * width(type)) + "_" + to_string(root);
}

thread_local double premultiplier = 1;  // torch makes such an op just before it uses it

Reduction reduction(ncclRedOp_t op) {
  return op == ncclNumOps ? Reduction{ncclSum, premultiplier} : Reduction{op};
}

ncclResult_t join(ncclComm_t* out, const string& folder, int rank, int size) {
  if (failure_is_known(true)) return ncclUnhandledCudaError;
  ncclComm* comm = *out = new ncclComm{folder, rank, size};
  if (setting("SIM_TRACE", 0)) fprintf(stderr, "gpusim: a communicator of %d ranks\n", size);
  mkdir(folder.c_str(), 0700);
  put(comm, "joined." + to_string(rank));
  for (int peer = 0; peer < size; peer++) {
    poll([&] { return exists(comm, "joined." + to_string(peer)); });
  }
  return ncclSuccess;
}

}  // namespace

extern "C" {

// Communicators

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  snprintf(id->internal, sizeof id->internal, "%s/nccl-%d-%x", getenv("SIM_DIR"), getpid(),
           std::random_device()());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* out, int size, ncclUniqueId id, int rank) {
  return join(out, id.internal, rank, size);
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* out, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t*) {
  return join(out, id.internal, rank, size);
}

ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t* out, ncclConfig_t*) {
  struct Choice {
    int color, key;
  } own{color, key};
  string name = "split." + to_string(parent->splits++) + ".";
  put(parent, name + to_string(parent->rank), &own, sizeof own);
  int rank = 0, size = 0;
  for (int peer = 0; peer < parent->size; peer++) {
    poll([&] { return exists(parent, name + to_string(peer)); });
    Choice theirs = *(const Choice*)read(parent, name + to_string(peer)).data();
    if (theirs.color != color) continue;
    size++;
    rank += std::pair(theirs.key, peer) < std::pair(key, parent->rank);
  }
  *out = nullptr;
  if (color < 0) return ncclSuccess;
  return join(out, parent->folder + "/" + name + "color" + to_string(color), rank, size);
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (!comm) return ncclSuccess;
  comm->aborted = true;
  if (setting("SIM_GROUP_ABORT", 1)) {
    pending_aborts.push_back(comm);
  } else {
    finish_abort(comm);
  }
  return end_of_call();
}

ncclResult_t ncclCommFinalize(ncclComm_t) { return ncclSuccess; }

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  if (comm) poll([&] { return comm->users.use_count() == 1; });
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) { return *error = ncclSuccess; }

const char* ncclGetLastError(ncclComm_t) { return ""; }

ncclResult_t ncclCommCount(const ncclComm_t comm, int* size) {
  *size = comm->size;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank) {
  *rank = comm->rank;
  return ncclSuccess;
}

ncclResult_t ncclCommRegister(const ncclComm_t, void* buffer, size_t, void** handle) {
  *handle = buffer;
  return ncclSuccess;
}

ncclResult_t ncclCommDeregister(const ncclComm_t, void*) { return ncclSuccess; }

ncclResult_t ncclGroupStart() {
  group_depth++;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (!group_depth) return ncclInvalidUsage;
  group_depth--;
  return end_of_call();
}

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* scalar, ncclDataType_t type,
                                      ncclScalarResidence_t, ncclComm_t) {
  switch (type) {
    case ncclFloat64: premultiplier = *(double*)scalar; break;
    case ncclFloat32: premultiplier = *(float*)scalar; break;
    case ncclFloat16: premultiplier = *(_Float16*)scalar; break;
    default: premultiplier = *(BFloat16*)scalar;
  }
  *op = ncclNumOps;
  return ncclSuccess;
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t, ncclComm_t) { return ncclSuccess; }

// Operations

ncclResult_t ncclAllReduce(const void* in, void* out, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  auto use = [=, how = reduction(op)](auto& parts) { reduce(out, parts, 0, count, type, how); };
  return collective(signature("allreduce", count, type), comm, stream, in, count * width(type),
                    use);
}

ncclResult_t ncclReduce(const void* in, void* out, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  auto use = [=, how = reduction(op)](auto& parts) {
    if (comm->rank == root) reduce(out, parts, 0, count, type, how);
  };
  size_t bytes = count * width(type);
  return collective(signature("reduce", count, type, root), comm, stream, in, bytes, use);
}

ncclResult_t ncclReduceScatter(const void* in, void* out, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  auto use = [=, how = reduction(op)](auto& parts) {
    reduce(out, parts, count * comm->rank, count, type, how);
  };
  size_t bytes = count * width(type) * comm->size;
  return collective(signature("reducescatter", count, type), comm, stream, in, bytes, use);
}

ncclResult_t ncclBroadcast(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  auto use = [=](auto& parts) { memcpy(out, parts[root].data(), parts[root].size()); };
  size_t bytes = comm->rank == root ? count * width(type) : 0;
  return collective(signature("broadcast", count, type, root), comm, stream, in, bytes, use);
}

ncclResult_t ncclBcast(void* buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

ncclResult_t ncclAllGather(const void* in, void* out, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  size_t bytes = count * width(type);
  auto use = [=](auto& parts) {
    for (int rank = 0; rank < comm->size; rank++)
      memcpy((char*)out + rank * bytes, parts[rank].data(), bytes);
  };
  return collective(signature("allgather", count, type), comm, stream, in, bytes, use);
}

ncclResult_t ncclSend(const void* in, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  size_t bytes = count * width(type);
  auto offer = [=](const string& name) { put(comm, name, in, bytes); };
  auto complete = [=](const string& name) {
    if (bytes > kBufferedBytes) wait_on_device(comm, [&] { return !exists(comm, name); });
  };
  string way = to_string(comm->rank) + "to" + to_string(peer);
  return submit(
      {comm, stream, offer, complete, way, to_string(bytes), way + ".sender", way + ".receiver"});
}

ncclResult_t ncclRecv(void* out, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  size_t bytes = count * width(type);
  auto complete = [=](const string& name) {
    if (!wait_on_device(comm, [&] { return exists(comm, name); })) return;
    memcpy(out, read(comm, name).data(), bytes);
    erase(comm, name);
  };
  string way = to_string(peer) + "to" + to_string(comm->rank);
  return submit({comm, stream, [](const string&) {}, complete, way, to_string(bytes),
                 way + ".receiver", way + ".sender"});
}

// These are made of messages, and so pair up with a peer's own sends and receives.

ncclResult_t ncclGather(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                        ncclComm_t comm, cudaStream_t stream) {
  ncclGroupStart();
  ncclSend(in, count, type, root, comm, stream);
  for (int peer = 0; comm->rank == root && peer < comm->size; peer++) {
    ncclRecv((char*)out + peer * count * width(type), count, type, peer, comm, stream);
  }
  return ncclGroupEnd();
}

ncclResult_t ncclAlltoAll(const void* in, void* out, size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream) {
  ncclGroupStart();
  for (int peer = 0; peer < comm->size; peer++) {
    size_t offset = peer * count * width(type);
    ncclSend((const char*)in + offset, count, type, peer, comm, stream);
    ncclRecv((char*)out + offset, count, type, peer, comm, stream);
  }
  return ncclGroupEnd();
}

}  // extern "C"
