// Tells whether the GIL is held at the moment that some memory is first read.
#include <signal.h>
#include <stddef.h>
#include <sys/mman.h>

int PyGILState_Check(void);

enum { kNotRead = -1 };

static struct sigaction earlier;
static void* watched;
static size_t watched_bytes;
static volatile sig_atomic_t gil_was_held;

static void stop_watching(void) {
  mprotect(watched, watched_bytes, PROT_READ | PROT_WRITE);
  sigaction(SIGSEGV, &earlier, NULL);
}

static void on_read(int signal) {
  (void)signal;
  gil_was_held = PyGILState_Check();
  stop_watching();
}

void watch(void* pages, size_t bytes) {
  watched = pages;
  watched_bytes = bytes;
  gil_was_held = kNotRead;
  sigaction(SIGSEGV, &(struct sigaction){.sa_handler = on_read}, &earlier);
  mprotect(pages, bytes, PROT_NONE);
}

int finish(void) {
  stop_watching();
  return gil_was_held;
}
