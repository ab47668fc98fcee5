// Producers on several threads use the proxy, over a runtime whose one stream is a thread.
// Link with --wrap=dlsym, through which the proxy finds that runtime.
#include <condition_variable>
#include <cstring>

#include "check.h"
#include "proxy_engine.h"

using namespace sdmacoll;

namespace {

struct Stream {
  struct Copy {
    void* target;
    const void* source;
    u64 bytes;
  };
  std::mutex mutex;
  std::condition_variable has_work;
  std::deque<Copy> copies;
  u64 issued = 0;  // only the proxy's thread uses it
  u64 landed = 0;

  void run() {
    for (;;) {
      std::unique_lock lock(mutex);
      has_work.wait(lock, [this] { return !copies.empty(); });
      const Copy copy = copies.front();
      copies.pop_front();
      lock.unlock();
      if (!copy.bytes) return;
      std::memcpy(copy.target, copy.source, copy.bytes);
      store_system(&landed, landed + 1);
    }
  }
} stream;

int copy_async(void* target, const void* source, u64 bytes) {
  const std::lock_guard lock(stream.mutex);
  stream.copies.push_back({target, source, bytes});
  ++stream.issued;
  stream.has_work.notify_one();
  return 0;
}

// An event is the number of copies that were issued before it.
int event_create(u64** event) { return *event = new u64, 0; }
int event_destroy(u64* event) { return delete event, 0; }
int event_record(u64* event) { return *event = stream.issued, 0; }
int event_query(u64* event) { return load_system(&stream.landed) >= *event ? 0 : kNotReady; }
int succeed() { return 0; }

constexpr u32 kProducers = 4, kRounds = 300, kWords = 256;
const u64 never_aborted = 0;
const Patience kPatient{&never_aborted, ~0ull};

// Two producers share each of the first queues. They also make queues and register as others run.
void produce(ProxyThread& proxy, const Queue* queue, u32 id) {
  std::vector<u32> source(kWords), target(kWords);
  u64 counter = 0;
  proxy.register_signals(id + 1, address_of(&counter), address_of(&counter), 8, nullptr);
  for (u32 round = 1; round <= kRounds; ++round) {
    if (round == kRounds / 2) queue = proxy.create_host_queue(1024);
    for (u32 i = 0; i < kWords; ++i) source[i] = id << 28 | round << 12 | i;
    for (u32 at = 0; at < kWords; at += 32) {
      CHECK(put(*queue, address_of(&target[at]), address_of(&source[at]), 4 * 32, kPatient));
      proxy.wake();
    }
    Condition need{&counter, round / 2};
    if (round % 2) {
      for (u64 ticket = 0; !try_quiet(*queue, ticket, need); back_off()) proxy.wake();
    } else {
      CHECK(signal(*queue, &counter, kPatient));
      proxy.wake();
      CHECK(wait_until(need, kPatient));
    }
    CHECK(target == source);
  }
  proxy.unregister(id + 1);
}

}  // namespace

extern "C" void* __wrap_dlsym(void*, const char* name) {
  const auto is = [name](const char* other) { return std::strcmp(name, other) == 0; };
  if (is("hipMemcpyAsync")) return reinterpret_cast<void*>(copy_async);
  if (is("hipEventCreateWithFlags")) return reinterpret_cast<void*>(event_create);
  if (is("hipEventDestroy")) return reinterpret_cast<void*>(event_destroy);
  if (is("hipEventRecord")) return reinterpret_cast<void*>(event_record);
  if (is("hipEventQuery")) return reinterpret_cast<void*>(event_query);
  return reinterpret_cast<void*>(succeed);
}

int main() {
  static GpuRuntime runtime;
  CHECK(!runtime.bind(nullptr, true));
  std::thread copier([] { stream.run(); });
  static ProxyThread& proxy = *new ProxyThread(&runtime, 0, 0);
  const Queue* queues[] = {proxy.create_host_queue(1024), proxy.create_host_queue(1024)};
  std::vector<std::thread> producers;
  for (u32 id = 0; id < kProducers; ++id) {
    producers.emplace_back([&queues, id] { produce(proxy, queues[id % 2], id); });
  }
  for (std::thread& producer : producers) producer.join();
  while (!proxy.idle()) back_off();
  CHECK(!proxy.fault() && load_system(&stream.landed) == kProducers * kRounds * 8);

  u64 unregistered = 0;
  CHECK(signal(*queues[0], &unregistered, kPatient));
  proxy.wake();
  while (!proxy.stopped()) back_off();
  CHECK(std::strstr(proxy.fault(), "outside registered memory") && !unregistered);
  copy_async(nullptr, nullptr, 0);
  copier.join();
  std::puts("done");
}
