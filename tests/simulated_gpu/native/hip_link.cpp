// Starts the device process, and carries requests to it.
#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <future>
#include <thread>

#include "runtime.h"

namespace simgpu {
namespace {

std::mutex control_lock;
int control = -1;
pid_t device;
Shared* page;

Reply exchange(int socket, const Request& request, int fd) {
  Reply reply;
  ssize_t received = 0;
  if (send_request(socket, request, fd)) {
    received = TEMP_FAILURE_RETRY(recv(socket, &reply, sizeof reply, 0));
  }
  if (received != sizeof reply) fault("the device has stopped");
  return reply;
}

// The device dies with the thread that started it, so that thread must last as long as the rank.
void keep_device(int socket, std::promise<pid_t> started) {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  std::string program = option("HOME") + "/bin/simulated-gpu", rank = std::to_string(getpid());
  std::vector<char*> variables;
  for (char** variable = environ; *variable; ++variable) {
    if (strncmp(*variable, "SIMGPU_", 7) == 0) variables.push_back(*variable);
  }
  variables.push_back(nullptr);
  char* arguments[] = {program.data(), rank.data(), nullptr};
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, socket, kControlFd);
  pid_t pid;
  if (posix_spawn(&pid, program.c_str(), &actions, nullptr, arguments, variables.data())) {
    fault("cannot start the device process");
  }
  started.set_value(pid);
  TEMP_FAILURE_RETRY(waitpid(pid, nullptr, 0));
  fault("the device has stopped");
}

std::pair<int, int> socket_pair() {
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends)) fault(strerror(errno));
  return {ends[0], ends[1]};
}

}  // namespace

void fault(const char* what) {
  dprintf(STDERR_FILENO, "simulated GPU: %s\n", what);
  abort();  // as ROCm does after a fault
}

File::~File() {
  if (fd >= 0) close(fd);
}

int new_memory_file(u64 bytes) {
  const int fd = memfd_create("simgpu", MFD_CLOEXEC);
  if (fd < 0 || ftruncate(fd, bytes)) fault(strerror(errno));
  return fd;
}

void start_device() {
  const auto [ours, theirs] = socket_pair();
  control = ours;
  std::promise<pid_t> started;
  auto pid = started.get_future();
  std::thread(keep_device, theirs, std::move(started)).detach();
  device = pid.get();
  close(theirs);
  const File file(new_memory_file(kPage));
  page = static_cast<Shared*>(mmap(0, kPage, PROT_READ | PROT_WRITE, MAP_SHARED, file.fd, 0));
  ask(Verb::kStart, 0, file.fd);
}

int device_pid() { return device; }

Shared& shared() { return *page; }

Reply ask(const Request& request, int fd) {
  std::lock_guard lock(control_lock);
  return exchange(control, request, fd);
}

Reply ask(Verb verb, u64 handle, int fd) { return ask({verb, {handle}, {}}, fd); }

void run_kernel(const Request& request) {
  thread_local const int channel = [] {
    const auto [ours, theirs] = socket_pair();
    ask(Verb::kChannel, 0, File(theirs).fd);
    return ours;
  }();
  exchange(channel, request, -1);
}

API void simgpu_counters(int64_t* values) {
  for (int i = 0; i < kCounters; ++i) values[i] = page ? page->counters[i].load() : 0;
}

}  // namespace simgpu
