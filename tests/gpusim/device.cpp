// Streams, events and graph capture. One lock guards them all.
#include "device.h"

#include <atomic>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <map>
#include <mutex>
#include <thread>
#include <utility>

namespace gpusim {
namespace {

constexpr long kLaunchQueueDepth = 1024;
constexpr int kCallsBeforeFailureIsKnown = 64;
constexpr std::chrono::milliseconds kIdleTime{100};
constexpr int kThreadsInAWarp = 32;

using Lock = std::unique_lock<std::mutex>;

struct Stream {
  int device;
  std::deque<Task> tasks;
  long queued = 0, finished = 0;
  bool has_thread = false;
  std::condition_variable has_work;
  std::shared_ptr<Graph> capture;
};

struct State {
  std::mutex mutex;
  std::condition_variable progress;
  std::vector<Stream*> streams;
  std::map<int, Stream*> default_streams;
  std::atomic<bool> failed = false;
  std::atomic<int> calls_since_failure = 0;
};

// Never destroyed, since the streams' threads outlive main().
State& state() {
  static auto* the_state = new State;
  return *the_state;
}

Stream* add_stream(const Lock&) {
  return state().streams.emplace_back(new Stream{current_device()});
}

Stream* find(void* handle, const Lock& held) {
  if (size_t(handle) > 2) return static_cast<Stream*>(handle);
  auto& stream = state().default_streams[current_device()];
  return stream ? stream : stream = add_stream(held);
}

void serve(Stream* stream) {
  current_device() = stream->device;
  Lock held(state().mutex);
  while (true) {
    // An idle stream has no thread, so that tests can count the product's own.
    stream->has_thread =
        stream->has_work.wait_for(held, kIdleTime, [&] { return !stream->tasks.empty(); });
    if (!stream->has_thread) return;
    Task task = std::move(stream->tasks.front());
    stream->tasks.pop_front();
    held.unlock();
    if (!has_failed()) task();
    task = nullptr;  // its destructors may call the runtime
    held.lock();
    stream->finished++;
    state().progress.notify_all();
  }
}

template <class Condition>
void wait_until(Lock& held, Condition condition) {
  state().progress.wait(held, [&] { return has_failed() || condition(); });
}

void drain(Stream* stream, Lock& held) {
  long goal = stream->queued;
  wait_until(held, [&] { return stream->finished >= goal; });
}

}  // namespace

long setting(const char* name, long otherwise) {
  const char* value = getenv(name);
  return value ? atol(value) : otherwise;
}

int& current_device() {
  thread_local int device = 0;
  return device;
}

void* create_stream() { return add_stream(Lock(state().mutex)); }

bool is_idle(void* handle) {
  Lock held(state().mutex);
  Stream* stream = find(handle, held);
  return stream->finished == stream->queued && !stream->capture;
}

void enqueue(void* handle, Task task) {
  static const bool launch_blocking = setting("CUDA_LAUNCH_BLOCKING", 0);
  Lock held(state().mutex);
  Stream* stream = find(handle, held);
  if (stream->capture) return stream->capture->push_back(std::move(task));
  wait_until(held, [&] { return stream->queued - stream->finished < kLaunchQueueDepth; });
  stream->tasks.push_back(std::move(task));
  stream->queued++;
  if (!std::exchange(stream->has_thread, true)) std::thread(serve, stream).detach();
  stream->has_work.notify_one();
  if (launch_blocking) drain(stream, held);
}

void run_in_order(void* stream, Task task) {
  if (!is_idle(stream)) return enqueue(stream, std::move(task));
  if (!has_failed()) task();
}

void synchronize(void* handle) {
  Lock held(state().mutex);
  drain(find(handle, held), held);
}

void synchronize_device(int device) {
  Lock held(state().mutex);
  for (Stream* stream : std::vector(state().streams)) {
    if (stream->device == device) drain(stream, held);
  }
}

std::shared_ptr<Mark> record(void* stream) {
  auto mark = std::make_shared<Mark>();
  if ((mark->capture = capture_of(stream))) return mark;
  run_in_order(stream, [mark] {
    Lock held(state().mutex);
    mark->at = std::chrono::steady_clock::now();
    mark->reached = true;
    state().progress.notify_all();
  });
  return mark;
}

bool is_reached(const std::shared_ptr<Mark>& mark) {
  Lock held(state().mutex);
  return !mark || mark->reached;
}

void wait_on_host(const std::shared_ptr<Mark>& mark) {
  Lock held(state().mutex);
  wait_until(held, [&] { return !mark || mark->reached; });
}

void wait_on_stream(void* stream, const std::shared_ptr<Mark>& mark) {
  if (mark && mark->capture) {  // the stream joins that capture
    Lock held(state().mutex);
    find(stream, held)->capture = mark->capture;
  } else if (!is_reached(mark)) {
    enqueue(stream, [mark] { wait_on_host(mark); });
  }
}

void begin_capture(void* stream) {
  Lock held(state().mutex);
  find(stream, held)->capture = std::make_shared<Graph>();
}

std::shared_ptr<Graph> capture_of(void* stream) {
  Lock held(state().mutex);
  return find(stream, held)->capture;
}

std::shared_ptr<Graph> end_capture(void* handle) {
  Lock held(state().mutex);
  auto capture = find(handle, held)->capture;
  for (Stream* stream : state().streams) {
    if (stream->capture == capture) stream->capture = nullptr;
  }
  // Moved out, since events that were recorded in the capture must not keep its tasks alive.
  return std::make_shared<Graph>(std::move(*capture));
}

void fail_assert() {
  if (state().failed.exchange(true)) return;
  for (int thread = 0; thread < kThreadsInAWarp; thread++) {  // a card prints a line for each
    fprintf(stderr,
            "/pytorch/aten/src/ATen/native/cuda/Indexing.cu:1478: indexSelectSmallIndex: block: "
            "[0,0,0], thread: [%d,0,0] Assertion `srcIndex < srcSelectDimSize` failed.\n",
            thread);
  }
  Lock held(state().mutex);
  state().progress.notify_all();
}

bool has_failed() { return state().failed; }

bool failure_is_known(bool asking) {
  if (!has_failed()) return false;
  auto& calls = state().calls_since_failure;
  if (asking || setting("CUDA_LAUNCH_BLOCKING", 0)) calls = kCallsBeforeFailureIsKnown;
  return calls >= kCallsBeforeFailureIsKnown || ++calls == kCallsBeforeFailureIsKnown;
}

}  // namespace gpusim
