// Runs the C of an AMD kernel on the host. Each thread of a block is a coroutine, and they take turns in order. A
// wavefront stays in step because each of its lanes yields once in every operation that they do together.
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define address_space(space)
#define amdgpu_kernel used
#define amdgpu_flat_work_group_size(least, most) used

enum { MOST_THREADS = 1024, LANES = 64, STACK_BYTES = 1 << 18 };
static ucontext_t scheduler, contexts[MOST_THREADS];
static unsigned thread, threads, block[3], grid[3], arrivals, openings, finished, turns[MOST_THREADS];
static unsigned char offers[2][MOST_THREADS][16];
static unsigned long words[96];
static void (*kernel)();

static void yield(void) { swapcontext(&contexts[thread], &scheduler); }

// Gives what each lane of the wavefront has offered.
static unsigned char (*exchange(const void *value, size_t bytes))[16] {
  unsigned turn = turns[thread]++ % 2;
  memcpy(offers[turn][thread], value, bytes);
  yield();
  return offers[turn] + thread / LANES * LANES;
}

static unsigned from_lane(unsigned value, unsigned lane) { return *(unsigned *)exchange(&value, 4)[lane % LANES]; }

static void meet(void) {
  arrivals++;
  for (unsigned seen = openings; seen == openings;) yield();
}

static double fnuz(unsigned char bits, int fraction, int bias) {
  int exponent = (bits & 127) >> fraction, steps = (bits & ((1 << fraction) - 1)) + (exponent ? 1 << fraction : 0);
  double size = __builtin_ldexp(steps, (exponent ? exponent : 1) - bias - fraction);
  return bits == 128 ? __builtin_nan("") : bits & 128 ? -size : size;
}
static double read_f16(const void *p, int k) { return ((const _Float16 *)p)[k]; }
static double read_bf16(const void *p, int k) { return (union { int i; float f; }){((const short *)p)[k] << 16}.f; }
static double read_f32(const void *p, int k) { return ((const float *)p)[k]; }
static double read_i8(const void *p, int k) { return ((const signed char *)p)[k]; }
static double read_fp8(const void *p, int k) { return fnuz(((const unsigned char *)p)[k], 3, 8); }
static double read_bf8(const void *p, int k) { return fnuz(((const unsigned char *)p)[k], 2, 16); }

#define MFMA(of_a, of_b, each, a, b, c, ...) ({ \
  __auto_type sums = c; \
  __auto_type own_a = a; \
  __auto_type own_b = b; \
  unsigned char both[16]; \
  memcpy(both, &own_a, sizeof own_a), memcpy(both + 8, &own_b, sizeof own_b); \
  unsigned char (*all)[16] = exchange(both, 16); \
  for (int i = 0, lane = thread % LANES; i < 4; i++) \
    for (int k = 0; k < 4 * each; k++) \
      sums[i] += read_##of_a(all[k / each * 16 + lane / 16 * 4 + i], k % each) * \
                 read_##of_b(all[k / each * 16 + lane % 16] + 8, k % each); \
  sums; })
// An argument may hold braces and commas, so each builtin is a function.
#define BUILTIN(name, sum, operand, of_a, of_b, each) \
  static sum name(operand a, operand b, sum c, int x, int y, int z) { return MFMA(of_a, of_b, each, a, b, c); }
typedef float floats __attribute__((vector_size(16)));
typedef int ints __attribute__((vector_size(16)));
typedef short shorts __attribute__((vector_size(8)));
typedef _Float16 halves __attribute__((vector_size(8)));
BUILTIN(__builtin_amdgcn_mfma_f32_16x16x16f16, floats, halves, f16, f16, 4)
BUILTIN(__builtin_amdgcn_mfma_f32_16x16x16bf16_1k, floats, shorts, bf16, bf16, 4)
BUILTIN(__builtin_amdgcn_mfma_f32_16x16x4f32, floats, float, f32, f32, 1)
BUILTIN(__builtin_amdgcn_mfma_i32_16x16x16i8, ints, int, i8, i8, 4)
BUILTIN(__builtin_amdgcn_mfma_i32_16x16x32_i8, ints, long, i8, i8, 8)
BUILTIN(__builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8, floats, long, fp8, fp8, 8)
BUILTIN(__builtin_amdgcn_mfma_f32_16x16x32_fp8_bf8, floats, long, fp8, bf8, 8)
BUILTIN(__builtin_amdgcn_mfma_f32_16x16x32_bf8_fp8, floats, long, bf8, fp8, 8)
BUILTIN(__builtin_amdgcn_mfma_f32_16x16x32_bf8_bf8, floats, long, bf8, bf8, 8)

#define __builtin_amdgcn_workitem_id_x() thread
#define __builtin_amdgcn_workgroup_id_x() block[0]
#define __builtin_amdgcn_workgroup_id_y() block[1]
#define __builtin_amdgcn_workgroup_id_z() block[2]
#define __builtin_amdgcn_grid_size_x() (grid[0] * threads)
#define __builtin_amdgcn_grid_size_y() grid[1]
#define __builtin_amdgcn_grid_size_z() grid[2]
#define __builtin_amdgcn_ds_bpermute(byte, value) from_lane(value, (byte) / 4)
#define __builtin_amdgcn_readlane from_lane
#define __builtin_amdgcn_readfirstlane(value) from_lane(value, 0)
#define __builtin_amdgcn_s_barrier meet
#define __builtin_amdgcn_sched_barrier(mask)
#define __builtin_amdgcn_fence(order, scope)
#define __builtin_amdgcn_exp2f __builtin_exp2f
#define __builtin_amdgcn_sqrtf __builtin_sqrtf
#define __builtin_amdgcn_rsqf 1 / __builtin_sqrtf

// Every parameter is an integer, and a function ignores those that it does not have.
#define EIGHT(w) (w)[0], (w)[1], (w)[2], (w)[3], (w)[4], (w)[5], (w)[6], (w)[7]
#define MANY(w) EIGHT(w), EIGHT(w + 8), EIGHT(w + 16), EIGHT(w + 24), EIGHT(w + 32), EIGHT(w + 40)
static void start(void) {
  kernel(MANY(words), MANY(words + 48));
  for (finished++;;) yield();
}

void run_grid(void (*function)(), void **parameters, const unsigned *size, unsigned each) {
  char *stacks = malloc((size_t)each * STACK_BYTES);
  for (int i = 0; parameters[i]; i++) memcpy(&words[i], parameters[i], 8);
  kernel = function, threads = each, memcpy(grid, size, sizeof grid);
  for (block[2] = 0; block[2] < grid[2]; block[2]++)
    for (block[1] = 0; block[1] < grid[1]; block[1]++)
      for (block[0] = 0; block[0] < grid[0]; block[0]++) {
        for (thread = 0; thread < threads; thread++) {
          getcontext(&contexts[thread]);
          contexts[thread].uc_stack = (stack_t){.ss_sp = stacks + (size_t)thread * STACK_BYTES, .ss_size = STACK_BYTES};
          makecontext(&contexts[thread], start, 0);
        }
        for (finished = 0; finished < threads;) {
          for (thread = 0; thread < threads; thread++) swapcontext(&scheduler, &contexts[thread]);
          if (arrivals == threads) arrivals = 0, openings++;
        }
      }
  free(stacks);
}
