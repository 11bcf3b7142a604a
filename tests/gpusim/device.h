// The simulated device, which runtime.cpp, nccl.cpp and operators.cpp share.
//
// Device memory is host memory, and a stream is a queue of tasks with a thread of its own.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <vector>

namespace gpusim {

using Task = std::function<void()>;
using Graph = std::vector<Task>;  // in the order of capture, which suits every stream in it

// A point in a stream, as an event records it.
struct Mark {
  bool reached = false;
  std::chrono::steady_clock::time_point at;
  std::shared_ptr<Graph> capture;  // if the stream was being captured
};

// An environment variable's value, as a number.
long setting(const char* name, long otherwise);

// The device that this thread has chosen.
int& current_device();

// Streams. Handles 0 to 2 stand for the current device's default one.
void* create_stream();
bool is_idle(void* stream);  // never while it is being captured
void enqueue(void* stream, Task task);
void run_in_order(void* stream, Task task);  // at once, if the stream is idle
void synchronize(void* stream);
void synchronize_device(int device);

std::shared_ptr<Mark> record(void* stream);
bool is_reached(const std::shared_ptr<Mark>& mark);
void wait_on_host(const std::shared_ptr<Mark>& mark);
void wait_on_stream(void* stream, const std::shared_ptr<Mark>& mark);

void begin_capture(void* stream);
std::shared_ptr<Graph> capture_of(void* stream);
std::shared_ptr<Graph> end_capture(void* stream);

// A device-side assert ends all work on the device. The host hears of it later: when it next
// waits or asks, or some launches on. From then on every call fails.
void fail_assert();
bool has_failed();
bool failure_is_known(bool asking);

}  // namespace gpusim
