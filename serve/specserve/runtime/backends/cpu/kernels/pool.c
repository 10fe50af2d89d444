// The process's threads. A pass has hundreds of short steps, so they spin between steps, and sleep when none come.
//
// A step ends when its parts are done, not when every thread has arrived. So a thread that is asleep, or that the
// system has put aside, delays nothing unless it holds a part.
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <time.h>

#include "internal.h"

static const double SPIN_SECONDS = 0.002;  // This also covers the caller's own work between two passes.
enum { SPINS_PER_YIELD = 128 };

static struct {
  _Alignas(128) atomic_int unclaimed;  // The fields below it hold still from a claim until that part is finished.
  Task *task;
  void *context;
  int64_t count, parts;
  atomic_int threads;
  _Alignas(128) atomic_int unfinished;
  _Alignas(128) atomic_int sleepers;
  int started;
} pool = {.started = 1};

static pthread_mutex_t in_use = PTHREAD_MUTEX_INITIALIZER, sleep_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t wake = PTHREAD_COND_INITIALIZER;

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

// Returns true now and then, after letting any other thread have this core.
static bool spin(unsigned turn) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("isb");
#endif
  if (turn % SPINS_PER_YIELD) return false;
  sched_yield();
  return true;
}

static bool has_work(int worker) { return pool.unclaimed > 0 && worker < pool.threads; }

static void run_parts(int worker) {
  for (int left = pool.unclaimed; left > 0;) {
    if (!atomic_compare_exchange_weak(&pool.unclaimed, &left, left - 1)) continue;
    int64_t part = pool.parts - left;
    pool.task(pool.context, pool.count * part / pool.parts, pool.count * (part + 1) / pool.parts, worker);
    pool.unfinished--;
    left = pool.unclaimed;
  }
}

static void wait_for_work(int worker) {
  double since = 0;
  for (unsigned turn = 1; !has_work(worker); turn++) {
    if (!spin(turn)) continue;
    if (since == 0) since = now();
    if (now() - since < SPIN_SECONDS) continue;
    pthread_mutex_lock(&sleep_lock);
    pool.sleepers++;
    if (!has_work(worker)) pthread_cond_wait(&wake, &sleep_lock);
    pool.sleepers--;
    pthread_mutex_unlock(&sleep_lock);
    if (worker < pool.threads) since = 0;
  }
}

static void *work(void *number) {
  for (int worker = (int)(intptr_t)number;;) {
    wait_for_work(worker);
    run_parts(worker);
  }
}

// If another pass has the pool, this one runs on the caller's thread alone.
Team take_team(int threads) {
  if (threads == 1 || pthread_mutex_trylock(&in_use)) return (Team){.threads = 1, .workers = 1};
  for (pthread_t thread; pool.started < threads; pool.started++) {
    if (pthread_create(&thread, NULL, work, (void *)(intptr_t)pool.started)) break;
    pthread_detach(thread);
  }
  pool.threads = (int)min(threads, pool.started);
  return (Team){.threads = pool.threads, .workers = pool.started, .has_pool = true};
}

void release_team(const Team *team) {
  if (team->has_pool) pthread_mutex_unlock(&in_use);
}

void in_parallel(const Team *team, Task *task, void *context, int64_t count, int64_t parts) {
  parts = min(parts, count);
  if (team->threads == 1 || parts < 2) {
    task(context, 0, count, 0);
    return;
  }
  pool.task = task;
  pool.context = context;
  pool.count = count;
  pool.parts = parts;
  pool.unfinished = (int)parts;
  pool.unclaimed = (int)parts;
  if (pool.sleepers) {
    pthread_mutex_lock(&sleep_lock);
    pthread_cond_broadcast(&wake);
    pthread_mutex_unlock(&sleep_lock);
  }
  run_parts(0);
  for (unsigned turn = 1; pool.unfinished; turn++) spin(turn);
}
