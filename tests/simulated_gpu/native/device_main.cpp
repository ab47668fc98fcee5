// The device process of one rank. It alone maps device memory where kernels expect it.
#include <dirent.h>
#include <dlfcn.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cstdio>
#include <thread>

#include "device.h"

namespace simgpu {

Shared* shared;

void fault(const char* what, const char* detail) {
  dprintf(STDERR_FILENO, "simulated GPU: %s: %s\n", what, detail);
  _exit(1);
}

namespace {

void on_bad_access(int, siginfo_t* info, void*) {
  char address[32];
  snprintf(address, sizeof address, "%p", info->si_addr);
  fault("Memory access fault by GPU", address);
}

void serve(int socket);

Reply answer(const Request& request, int fd) {
  Reply reply{};
  switch (request.verb) {
    case Verb::kStart:
      shared = static_cast<Shared*>(mmap(0, kPage, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0));
      std::thread(serve_engines).detach();
      break;
    case Verb::kChannel:
      std::thread(serve, fd).detach();
      break;
    case Verb::kMap:
      return map_memory(request.mapping, fd);
    case Verb::kUnmap:
      unmap_memory(request.handle);
      break;
    case Verb::kLoad:  // fd stays open, since dlopen would take a reused name for the old module
      reply.handle = u64(dlopen(("/proc/self/fd/" + std::to_string(fd)).c_str(), RTLD_NOW));
      break;
    case Verb::kFind:
      reply.handle = u64(dlsym(at(request.handle), request.data));
      if (reply.handle) reply.layout = at<Entry>(reply.handle)->layout;
      break;
    case Verb::kLaunch:
      count_running_kernels(1);
      run_grid(request.launch, request.data);
      count_running_kernels(-1);
      break;
    case Verb::kCreate:
      return create_queue(request.queue);
    case Verb::kDestroy:
      destroy_queue(request.handle);
      break;
  }
  return reply;
}

void serve(int socket) {
  Request request;
  for (int fd; receive_request(socket, request, fd);) {
    const Reply reply = answer(request, fd);
    send(socket, &reply, sizeof reply, MSG_NOSIGNAL);
  }
}

// KFD buffers must appear here at addresses that the rank's mmap chose. The stack limit decides
// where Linux puts a new program's mappings, so a very different one keeps ours out of their way.
void restart_elsewhere(char* program, char* rank) {
  rlimit stack;
  getrlimit(RLIMIT_STACK, &stack);
  stack.rlim_cur = stack.rlim_cur == RLIM_INFINITY ? 8 << 20 : stack.rlim_max;
  setrlimit(RLIMIT_STACK, &stack);
  execl(program, program, rank, "moved", nullptr);
  fault("cannot restart", strerror(errno));
}

void close_inherited_files() {
  DIR* folder = opendir("/proc/self/fd");
  while (dirent* entry = readdir(folder)) {
    const int fd = atoi(entry->d_name);
    if (fd > kControlFd && fd != dirfd(folder)) close(fd);
  }
  closedir(folder);
}

}  // namespace
}  // namespace simgpu

int main(int count, char** arguments) {
  using namespace simgpu;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != atoi(arguments[1])) return 0;
  if (count == 2) restart_elsewhere(arguments[0], arguments[1]);
  close_inherited_files();

  rlimit files;
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);

  struct sigaction action{};
  action.sa_sigaction = on_bad_access;
  action.sa_flags = SA_SIGINFO;
  sigset_t blocked;  // Ctrl-C reaches the whole process group, but is meant for the rank
  sigfillset(&blocked);
  for (int number : {SIGSEGV, SIGBUS}) {
    sigaction(number, &action, nullptr);
    sigdelset(&blocked, number);
  }
  sigprocmask(SIG_SETMASK, &blocked, nullptr);

  serve(kControlFd);
  pause();  // the rank is going; leaving first would look like a fault to it
}
