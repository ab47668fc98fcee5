// What our background threads do first.
#pragma once

#include <pthread.h>
#include <signal.h>

namespace sdmacoll {

// Names the calling thread, and leaves the program's signals to the program's threads.
inline void become_background_thread(const char* name) {
  sigset_t all;
  sigfillset(&all);
  sigdelset(&all, SIGSEGV);
  sigdelset(&all, SIGBUS);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  pthread_setname_np(pthread_self(), name);
}

}  // namespace sdmacoll
