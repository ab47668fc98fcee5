// The runtime's copies on one stream, and events that say when they have landed. For one thread.
#pragma once

#include <vector>

#include "decoder.h"
#include "gpu_runtime.h"

namespace sdmacoll {

// A call that fails throws Rejected.
class Copier {
 public:
  Copier(GpuRuntime* runtime, u64 stream) : runtime_(*runtime), stream_(stream) {}

  void enter(int device) {
    int mode = kCaptureRelaxed;  // or our event queries would spoil another thread's capture
    check(runtime_.set_device(device), "selecting the device");
    check(runtime_.exchange_capture_mode(&mode), "relaxing the capture mode");
  }

  void copy(u64 target, u64 source, u64 bytes) {
    if (const int code = runtime_.copy_async(target, source, bytes, stream_)) {
      reject("copying %llu bytes from %llX to %llX failed: %s", bytes, source, target,
             runtime_.error_name(code).c_str());
    }
  }

  // An event that follows all copies so far.
  u64 mark() {
    u64 event = 0;
    if (spare_events_.empty()) {
      check(runtime_.event_create(&event, kEventWithoutTiming), "creating an event");
    } else {
      event = spare_events_.back();
      spare_events_.pop_back();
    }
    check(runtime_.event_record(event, stream_), "recording an event");
    return event;
  }

  // Once it has, this takes the event back and leaves 0, which stands for no copies.
  bool has_passed(u64& event) {
    if (!event) return true;
    const int code = runtime_.event_query(event);
    if (code == kNotReady) return false;
    check(code, "a copy");
    spare_events_.push_back(event);
    event = 0;
    return true;
  }

  void close() {
    for (const u64 event : spare_events_) runtime_.event_destroy(event);
  }

 private:
  void check(int code, const char* action) {
    if (code) reject("%s failed: %s", action, runtime_.error_name(code).c_str());
  }

  GpuRuntime& runtime_;
  const u64 stream_;
  std::vector<u64> spare_events_;
};

}  // namespace sdmacoll
