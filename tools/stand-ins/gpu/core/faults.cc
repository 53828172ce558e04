// Turns the signals that a kernel causes into faults of its launch.

#include <dlfcn.h>
#include <ucontext.h>

#include <csignal>
#include <cstdio>
#include <mutex>

#include "grid.h"

namespace stand_in {

static struct sigaction earlier_actions[NSIG];

static void on_signal(int signal, siginfo_t*, void* state) {
  if (!current) {
    // The instruction will run again, and meet the handler that the process had before.
    sigaction(signal, &earlier_actions[signal], nullptr);
    return;
  }
  auto instruction = static_cast<ucontext_t*>(state)->uc_mcontext.gregs[REG_RIP];
  Dl_info library{"?"};
  dladdr(reinterpret_cast<void*>(instruction), &library);
  // g++ is told to trap before a misaligned access.
  const char* what = signal == SIGILL   ? "a misaligned access or a trap"
                     : signal == SIGFPE ? "a division by zero"
                                        : "an access out of bounds";
  char why[512];
  snprintf(why, sizeof why, "%s; for the line, run `addr2line -ie %s %#llx`", what,
           library.dli_fname, instruction - reinterpret_cast<long long>(library.dli_fbase));
  fault(signal == SIGILL   ? MISALIGNED_ADDRESS
        : signal == SIGFPE ? ILLEGAL_INSTRUCTION
                           : ILLEGAL_ADDRESS,
        why);
}

void catch_faults() {
  static std::once_flag once;
  std::call_once(once, [] {
    struct sigaction action = {};
    action.sa_sigaction = on_signal;
    // The handler never returns, so nothing would unblock the signal.
    action.sa_flags = SA_SIGINFO | SA_NODEFER | SA_ONSTACK;
    for (int signal : {SIGSEGV, SIGBUS, SIGILL, SIGFPE}) {
      sigaction(signal, &action, &earlier_actions[signal]);
    }
  });
}

}  // namespace stand_in
