#include <sched.h>
#include <signal.h>
#include <time.h>
#if SMALTI_VECTOR_BITS > 128
#include <cpuid.h>
#endif

#define SMALTI_GET(place) __atomic_load_n(&(place), __ATOMIC_SEQ_CST)
#define SMALTI_SET(place, value) __atomic_store_n(&(place), value, __ATOMIC_SEQ_CST)
#define SMALTI_ADD_TO(place, value) __atomic_add_fetch(&(place), value, __ATOMIC_SEQ_CST)

typedef struct {
  void (*entry)(const u64 *arguments, const u32 *grid, u64 first, u64 end, char *arena, u32 *failure);
  size_t arena_bytes;
  /* Roughly how many vector operations a program does. */
  u64 work;
  /* The message of each, counting from 1. */
  const char *const *assertions;
} smalti_code;

static const smalti_code smalti_codes[SMALTI_VARIANTS];

/* Threads claim runs of its programs in ascending order and finish each before the next. So the lowest unfinished
   program is always running, and one that waits for an earlier one cannot deadlock. */
typedef struct {
  const smalti_code *code;
  const u64 *arguments;
  const u32 *grid;
  u64 programs, least_claim, threads;
  u32 failure[4];
  _Alignas(128) u64 next;
} smalti_job;

typedef struct {
  pthread_once_t once;
  pthread_mutex_t lock;
  pthread_cond_t changed;
  pthread_key_t arena;
  bool has_key, is_taken, has_workers;
  /* `busy` counts the workers that may hold the job, and `epoch` the jobs. */
  u64 threads, sleepers, busy, epoch;
  smalti_job *job;
} smalti_threads;

/* All kernels that are linked together share one pool. A change to any struct above needs a new number here. */
#define smalti_pool smalti_pool_1
__attribute__((weak, visibility("hidden"))) smalti_threads smalti_pool = {
    .once = PTHREAD_ONCE_INIT, .lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};

/* A forked child has none of its parent's threads. */
static void smalti_forget_workers(void) {
  pthread_mutex_init(&smalti_pool.lock, NULL);
  pthread_cond_init(&smalti_pool.changed, NULL);
  smalti_pool.is_taken = smalti_pool.has_workers = false;
  smalti_pool.sleepers = smalti_pool.busy = 0;
  smalti_pool.job = NULL;
}

static void smalti_open_pool(void) {
  const char *chosen = getenv("SMALTI_NUM_THREADS");
  long threads = chosen ? strtol(chosen, NULL, 10) : 0;
  cpu_set_t allowed;
  if (threads <= 0) threads = sched_getaffinity(0, sizeof allowed, &allowed) ? 1 : CPU_COUNT(&allowed);
  if (pthread_atfork(NULL, NULL, smalti_forget_workers)) threads = 1;
  smalti_pool.threads = threads < 1024 ? (u64)threads : 1024;
  smalti_pool.has_key = !pthread_key_create(&smalti_pool.arena, free);
}

/* This thread's scratch memory, or null. The cache line before it holds its size. */
static char *smalti_arena(size_t bytes) {
  if (!smalti_pool.has_key) return NULL;
  size_t *held = pthread_getspecific(smalti_pool.arena);
  if (held && *held >= bytes) return (char *)held + 64;
  void *larger;
  if (posix_memalign(&larger, 64, 64 + bytes)) return NULL;
  if (pthread_setspecific(smalti_pool.arena, larger)) return free(larger), NULL;
  free(held);
  memset(larger, 0, 64 + bytes);
  *(size_t *)larger = bytes;
  return (char *)larger + 64;
}

/* Claims shrink toward the end, so that threads end together. */
static void smalti_finish(smalti_job *job, char *arena) {
  for (u64 first = SMALTI_GET(job->next); first < job->programs;) {
    u64 left = job->programs - first, fair = left / (4 * job->threads);
    u64 claim = fair > job->least_claim ? fair : job->least_claim < left ? job->least_claim : left;
    if (!__atomic_compare_exchange_n(&job->next, &first, first + claim, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
      continue;
    job->code->entry(job->arguments, job->grid, first, first + claim, arena, job->failure);
    first = SMALTI_GET(job->next);
  }
}

static u64 smalti_microseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (u64)now.tv_sec * 1000000 + (u64)now.tv_nsec / 1000;
}

/* Waits until the counter is, or is not, `value`. It spins first, to bridge launches that follow one another. */
static void smalti_wait(u64 *counter, bool is, u64 value) {
  for (u64 began = smalti_microseconds(); smalti_microseconds() - began < 100;)
    if ((SMALTI_GET(*counter) == value) == is) return;
  pthread_mutex_lock(&smalti_pool.lock);
  SMALTI_ADD_TO(smalti_pool.sleepers, 1);
  while ((SMALTI_GET(*counter) == value) != is) pthread_cond_wait(&smalti_pool.changed, &smalti_pool.lock);
  SMALTI_ADD_TO(smalti_pool.sleepers, -1ull);
  pthread_mutex_unlock(&smalti_pool.lock);
}

static void smalti_wake(void) {
  if (!SMALTI_GET(smalti_pool.sleepers)) return;
  pthread_mutex_lock(&smalti_pool.lock);
  pthread_mutex_unlock(&smalti_pool.lock);
  pthread_cond_broadcast(&smalti_pool.changed);
}

static void *smalti_serve(void *nothing) {
  for (u64 served = 0;;) {
    smalti_wait(&smalti_pool.epoch, false, served);
    served = SMALTI_GET(smalti_pool.epoch);
    /* The caller withdraws its job and then waits for `busy` to be zero, so a job that is seen here lives on. */
    SMALTI_ADD_TO(smalti_pool.busy, 1);
    smalti_job *job = SMALTI_GET(smalti_pool.job);
    char *arena = job ? smalti_arena(job->code->arena_bytes) : NULL;
    if (arena) smalti_finish(job, arena);
    if (!SMALTI_ADD_TO(smalti_pool.busy, -1ull)) smalti_wake();
  }
  return nothing;
}

/* Launches stay right with fewer workers, so a refusal only ends the hiring. Signals are left to the program's own threads. */
static void smalti_hire(void) {
  sigset_t all, before;
  sigfillset(&all);
  sigdelset(&all, SIGSEGV), sigdelset(&all, SIGBUS);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pthread_t worker;
  for (u64 hired = 1; hired < smalti_pool.threads && !pthread_create(&worker, NULL, smalti_serve, NULL); hired++)
    pthread_detach(worker);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  smalti_pool.has_workers = true;
}

static void smalti_share(smalti_job *job, char *arena) {
  if (!smalti_pool.has_workers) smalti_hire();
  SMALTI_SET(smalti_pool.job, job);
  SMALTI_ADD_TO(smalti_pool.epoch, 1);
  smalti_wake();
  smalti_finish(job, arena);
  SMALTI_SET(smalti_pool.job, NULL);
  smalti_wait(&smalti_pool.busy, true, 0);
}

static bool smalti_has_vectors(void) {
#if SMALTI_VECTOR_BITS > 128
  unsigned a, b, c, d;
  __builtin_cpu_init();
  /* Older compilers cannot be asked for F16C by name. */
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !__get_cpuid(1, &a, &b, &c, &d) ||
      !(c & bit_F16C))
    return false;
#endif
#if SMALTI_VECTOR_BITS > 256
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl"))
    return false;
#endif
  return true;
}

static int smalti_load(void) {
  static bool is_loaded;
  if (SMALTI_GET(is_loaded)) return SMALTI_OK;
  if (!smalti_has_vectors())
    return smalti_fail(SMALTI_WRONG_DEVICE, "the kernel needs what this processor lacks: ",
                       SMALTI_VECTOR_BITS > 256 ? "AVX-512 F, BW, DQ and VL" : "AVX2, FMA and F16C");
  pthread_once(&smalti_pool.once, smalti_open_pool);
  SMALTI_SET(is_loaded, true);
  return SMALTI_OK;
}

static int smalti_run(int variant, const smalti_call *call) {
  SMALTI_TRY(smalti_load());
  const smalti_code *code = &smalti_codes[variant];
  u64 programs, work = code->work ? code->work : 1;
  if (__builtin_mul_overflow((u64)call->grid[0] * call->grid[1], call->grid[2], &programs))
    return smalti_fail(SMALTI_BAD_GRID, "a grid must have under 2**64 programs", "");
  char *arena = smalti_arena(code->arena_bytes);
  if (!arena) return smalti_fail(SMALTI_OUT_OF_MEMORY, "there is no memory for the kernel's tiles", "");
  smalti_job job = {code, call->values, call->grid, programs, 1 + SMALTI_WORTH_A_CLAIM / work, smalti_pool.threads, {0}, 0};
  /* While another launch has the workers, this one runs alone. */
  if (programs > 1 && programs > SMALTI_WORTH_SHARING / work && job.threads > 1 &&
      !__atomic_exchange_n(&smalti_pool.is_taken, true, __ATOMIC_ACQUIRE)) {
    smalti_share(&job, arena);
    __atomic_store_n(&smalti_pool.is_taken, false, __ATOMIC_RELEASE);
  } else {
    code->entry(job.arguments, job.grid, 0, programs, arena, job.failure);
  }
  if (!job.failure[0]) return SMALTI_OK;
  char what[100];
  __builtin_snprintf(what, sizeof what, "program (%u, %u, %u) failed an assertion: ", job.failure[1], job.failure[2],
                     job.failure[3]);
  return smalti_fail(SMALTI_ASSERTION, what, code->assertions[job.failure[0]]);
}
