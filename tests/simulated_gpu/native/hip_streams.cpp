// Streams, events and graphs, over a few hardware queues that each run their work in order.
#include <signal.h>
#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <map>
#include <set>
#include <thread>
#include <vector>

#include "runtime.h"

namespace simgpu {

struct HardwareQueue;

// Passed once the queue has completed that many jobs.
struct Marker {
  HardwareQueue* queue = nullptr;
  u64 jobs = 0;
};

struct Job {
  std::vector<Marker> after;
  Work work;
};

struct HardwareQueue {
  std::deque<Job> jobs;
  u64 submitted = 0, completed = 0;
  int streams = 0;
  std::condition_variable_any arrived, progressed;
};

enum CaptureMode { kGlobal, kThreadLocal, kRelaxed };
using Graph = std::vector<Work>;  // in an order that respects its edges

struct Capture {
  Stream* origin;
  int mode;
  std::thread::id thread = std::this_thread::get_id();
  Graph graph{};
  bool invalid = false, ended = false;
};

// How far a stream has come, or had come when an event was recorded.
struct Position {
  Marker last;
  std::shared_ptr<Capture> capture;
  std::set<size_t> nodes;  // those of the capture that lie behind
};

struct Stream : Position {
  int gpu;
  bool blocking;
  HardwareQueue* queue;
};

struct Event : Position {
  int gpu;
};

struct Executable : Graph {};

namespace {

template <class T>
std::set<T*>& live() {
  static auto& handles = immortal<std::set<T*>>();
  return handles;
}

template <class T>
T* keep(T* made) {
  live<T>().insert(made);
  return made;
}

template <class T>
T& checked(T* handle, Error otherwise = kInvalidHandle) {
  require(live<T>().count(handle), otherwise);
  return *handle;
}

template <class T>
void destroy(T* handle, Error otherwise = kInvalidHandle) {
  live<T>().erase(&checked(handle, otherwise));
  delete handle;
}

auto& pools = immortal<std::map<std::pair<int, int>, std::deque<HardwareQueue>>>();
Stream* null_streams[kGpus];
thread_local int capture_mode = kGlobal;

bool passed(Marker marker) { return !marker.queue || marker.queue->completed >= marker.jobs; }

void wait_for(Marker marker) {
  while (!passed(marker)) marker.queue->progressed.wait(big_lock);
}

void serve(HardwareQueue* queue) {
  sigset_t all;  // the program's signals are for the program's threads
  sigfillset(&all);
  sigdelset(&all, SIGSEGV);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  const int latency = std::stoi(option("LATENCY_US", "0"));
  for (big_lock.lock();;) {
    while (queue->jobs.empty()) queue->arrived.wait(big_lock);
    const Job job = std::move(queue->jobs.front());
    queue->jobs.pop_front();
    for (Marker marker : job.after) wait_for(marker);
    big_lock.unlock();
    if (job.work && latency) usleep(latency);
    if (job.work) job.work();
    big_lock.lock();
    ++queue->completed;
    queue->progressed.notify_all();
  }
}

Stream* new_stream(bool blocking, int priority) {
  auto& pool = pools[{current_gpu(), priority}];
  if (pool.empty() || pool.size() < std::stoul(option("HARDWARE_QUEUES", "4"))) {
    std::thread(serve, &pool.emplace_back()).detach();
  }
  const auto less_used = [](auto& a, auto& b) { return a.streams < b.streams; };
  HardwareQueue& queue = *std::min_element(pool.begin(), pool.end(), less_used);
  ++queue.streams;
  return keep(new Stream{{}, current_gpu(), blocking, &queue});
}

Stream& stream_of(Stream* handle) {
  if (u64(handle) == 2) {  // hipStreamPerThread
    thread_local Stream* own[kGpus];
    Stream*& stream = own[current_gpu()];
    return *(stream ? stream : stream = new_stream(true, 0));
  }
  if (u64(handle) > 1) return checked(handle);  // 1 is hipStreamLegacy
  Stream*& stream = null_streams[current_gpu()];
  return *(stream ? stream : stream = new_stream(true, 0));
}

[[noreturn]] void invalidate(Capture& capture, Error error) {
  capture.invalid = true;
  throw error;
}

// The null stream and the blocking streams of its device wait for each other.
std::vector<Marker> predecessors(const Stream& stream) {
  const Stream* null = null_streams[stream.gpu];
  std::vector<Marker> markers{stream.last};
  if (&stream == null) {
    for (Stream* other : live<Stream>()) {
      if (other->gpu != stream.gpu || !other->blocking) continue;
      if (other->capture) invalidate(*other->capture, kStreamCaptureImplicit);
      markers.push_back(other->last);
    }
  } else if (stream.blocking && null) {
    markers.push_back(null->last);
  }
  return markers;
}

void submit(Stream& stream, Work work, Marker also_after = {}) {
  Job job{predecessors(stream), std::move(work)};
  job.after.push_back(also_after);
  if (!job.work && std::all_of(job.after.begin(), job.after.end(), passed)) return;
  stream.queue->jobs.push_back(std::move(job));
  stream.last = {stream.queue, ++stream.queue->submitted};
  stream.queue->arrived.notify_one();
}

std::vector<Marker> outstanding(Stream* handle) {
  const Stream& stream = stream_of(handle);
  if (stream.capture) invalidate(*stream.capture, kStreamCaptureUnsupported);
  refuse_during_capture();
  return &stream == null_streams[stream.gpu] ? predecessors(stream) : std::vector{stream.last};
}

Marker outstanding(Event* handle) {
  const Event& event = checked(handle);
  if (event.capture) invalidate(*event.capture, kCapturedEvent);
  refuse_during_capture();
  return event.last;
}

}  // namespace

void enqueue(Stream* handle, Work work, bool wait, bool is_copy) {
  static const bool has_one_copy_engine = enabled("ONE_COPY_ENGINE");
  static Marker last_copy;
  Stream& stream = stream_of(handle);
  if (!stream.capture) {
    const bool takes_turn = is_copy && has_one_copy_engine;
    submit(stream, std::move(work), takes_turn ? last_copy : Marker{});
    if (takes_turn) last_copy = stream.last;
    if (wait) wait_for(stream.last);
    return;
  }
  require(!stream.capture->invalid, kStreamCaptureInvalidated);
  if (wait) invalidate(*stream.capture, kStreamCaptureUnsupported);
  stream.nodes.insert(stream.capture->graph.size());
  stream.capture->graph.push_back(std::move(work));
}

int gpu_of(Stream* handle) { return stream_of(handle).gpu; }

void refuse_during_capture() {
  if (capture_mode == kRelaxed) return;
  for (Stream* stream : live<Stream>()) {
    Capture* capture = stream->capture.get();
    if (!capture || capture->mode == kRelaxed) continue;
    if (capture->thread == std::this_thread::get_id() ||
        (capture->mode == kGlobal && capture_mode == kGlobal)) {
      invalidate(*capture, kStreamCaptureUnsupported);
    }
  }
}

void synchronize(int gpu) {
  std::vector<Marker> markers;
  for (auto& [key, pool] : pools) {
    if (gpu != kAnyGpu && key.first != gpu) continue;
    for (HardwareQueue& queue : pool) markers.push_back({&queue, queue.submitted});
  }
  for (Marker marker : markers) wait_for(marker);
}

API int hipDeviceSynchronize() {
  return api([] {
    refuse_during_capture();
    synchronize(current_gpu());
  });
}

API int hipDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return api([&] {
    if (least) *least = 1;
    if (greatest) *greatest = -1;
  });
}

API int hipStreamCreateWithPriority(Stream** stream, unsigned flags, int priority) {
  return api([&] {
    require(stream && flags <= 1);
    *stream = new_stream(flags == 0, std::clamp(priority, -1, 1));
  });
}

API int hipStreamCreateWithFlags(Stream** stream, unsigned flags) {
  return hipStreamCreateWithPriority(stream, flags, 0);
}

API int hipStreamDestroy(Stream* handle) {
  return api([&] {
    Stream& stream = checked(handle);
    Stream* null = null_streams[stream.gpu];
    if (stream.blocking && null && !stream.capture && !passed(stream.last)) {
      null->queue->jobs.push_back({{stream.last}, nullptr});  // its work still comes first
      null->last = {null->queue, ++null->queue->submitted};
      null->queue->arrived.notify_one();
    }
    --stream.queue->streams;
    destroy(handle);
  });
}

API int hipStreamQuery(Stream* stream) {
  return api([&] {
    for (Marker marker : outstanding(stream)) require(passed(marker), kNotReady);
  });
}

API int hipStreamSynchronize(Stream* stream) {
  return api([&] {
    for (Marker marker : outstanding(stream)) wait_for(marker);
  });
}

API int hipStreamWaitEvent(Stream* handle, Event* event, unsigned flags) {
  return api([&] {
    Stream& stream = stream_of(handle);
    const auto capture = checked(event).capture;
    require(flags == 0);
    if (!capture && !stream.capture) return submit(stream, nullptr, event->last);
    if (!capture && !event->last.queue) return;
    if (stream.capture && stream.capture != capture) {
      invalidate(*stream.capture, kStreamCaptureIsolation);
    }
    require(!capture->ended, kCapturedEvent);
    if (&stream == null_streams[stream.gpu]) invalidate(*capture, kStreamCaptureImplicit);
    stream.capture = capture;
    stream.nodes.insert(event->nodes.begin(), event->nodes.end());
  });
}

API int hipEventCreateWithFlags(Event** event, unsigned flags) {
  return api([&] {
    require(event && (flags & 0x1FFFFFF8) == 0);
    *event = keep(new Event{{}, current_gpu()});
  });
}

API int hipEventRecord(Event* event, Stream* handle) {
  return api([&] {
    Stream& stream = stream_of(handle);
    require(checked(event).gpu == stream.gpu, kInvalidHandle);
    if (!stream.capture) submit(stream, nullptr);
    static_cast<Position&>(*event) = stream;
    event->last.queue = stream.queue;  // tells it from an event that was never recorded
  });
}

API int hipEventQuery(Event* event) {
  return api([&] { require(passed(outstanding(event)), kNotReady); });
}

API int hipEventSynchronize(Event* event) {
  return api([&] { wait_for(outstanding(event)); });
}

API int hipEventDestroy(Event* event) {
  return api([&] { destroy(event); });
}

API int hipThreadExchangeStreamCaptureMode(int* mode) {
  return api([&] {
    require(mode && *mode >= kGlobal && *mode <= kRelaxed);
    std::swap(*mode, capture_mode);
  });
}

API int hipStreamIsCapturing(Stream* handle, int* status) {
  return api([&] {
    require(status);
    const Stream& stream = stream_of(handle);
    *status = !stream.capture ? 0 : stream.capture->invalid ? 2 : 1;
    if (&stream != null_streams[stream.gpu]) return;
    for (Stream* other : live<Stream>()) {
      const bool entangled = other->gpu == stream.gpu && other->blocking && other->capture;
      require(!entangled, kStreamCaptureImplicit);
    }
  });
}

API int hipStreamBeginCapture(Stream* handle, int mode) {
  return api([&] {
    require(u64(handle) > 1, kStreamCaptureUnsupported);
    require(mode >= kGlobal && mode <= kRelaxed);
    Stream& stream = stream_of(handle);
    require(!stream.capture, kIllegalState);
    stream.capture.reset(new Capture{&stream, mode});
  });
}

API int hipStreamEndCapture(Stream* handle, Graph** graph) {
  return api([&] {
    require(graph);
    *graph = nullptr;
    Stream& stream = stream_of(handle);
    const auto capture = stream.capture;
    require(bool(capture), kIllegalState);
    require(capture->origin == &stream, kStreamCaptureUnmatched);
    require(capture->mode == kRelaxed || capture->thread == std::this_thread::get_id(),
            kStreamCaptureWrongThread);
    const bool joined = stream.nodes.size() == capture->graph.size();
    capture->ended = true;
    for (Stream* member : live<Stream>()) {
      if (member->capture != capture) continue;
      member->capture.reset();
      member->nodes.clear();
    }
    require(!capture->invalid, kStreamCaptureInvalidated);
    require(joined, kStreamCaptureUnjoined);
    *graph = keep(new Graph(std::move(capture->graph)));
  });
}

API int hipGraphInstantiate(Executable** made, Graph* graph, void**, char*, size_t) {
  return api([&] {
    require(made);
    *made = keep(new Executable{checked(graph, kInvalidValue)});
  });
}

API int hipGraphLaunch(Executable* graph, Stream* stream) {
  return api([&] {
    for (const Work& work : checked(graph, kInvalidValue)) enqueue(stream, work);
  });
}

API int hipGraphDestroy(Graph* graph) {
  return api([&] { destroy(graph, kInvalidValue); });
}

API int hipGraphExecDestroy(Executable* graph) {
  return api([&] { destroy(graph, kInvalidValue); });
}

}  // namespace simgpu
