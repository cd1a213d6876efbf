/* The C half of benches/launch.rs. */

#include <time.h>

#include "add.h"
#include "check.h"

#ifdef ON_GPU
#include <cuda.h>

#include "matmul.h"
#define WAIT() CHECK(!cuCtxSynchronize())
#else
#define WAIT()
#endif

enum { ROUNDS = 301, LAUNCHES = 200, SIZE = 128 * 128 };

static double microseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static int ascending(const void *a, const void *b) { return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b); }

#define TIME(what, launch)                                           \
  do {                                                               \
    double rounds[ROUNDS];                                           \
    for (int round = 0; round < ROUNDS; round++) {                   \
      WAIT();                                                        \
      double began = microseconds();                                 \
      for (int count = 0; count < LAUNCHES; count++) CHECK(!launch); \
      rounds[round] = microseconds() - began;                        \
    }                                                                \
    qsort(rounds, ROUNDS, sizeof *rounds, ascending);                \
    printf("  %-24s%.2f\n", what, rounds[ROUNDS / 2] / LAUNCHES);    \
  } while (0)

int main(void) {
#ifdef ON_GPU
  CUcontext context;
  CUdeviceptr address;
  CHECK(!cuInit(0) && !cuDevicePrimaryCtxRetain(&context, 0) && !cuCtxSetCurrent(context));
  CHECK(!cuMemAlloc(&address, 3 * SIZE * sizeof(float)));
  float *x = (float *)address, *y = x + SIZE, *out = y + SIZE;
  TIME("C, add", add_launch(NULL, 1, 1, 1, x, 16, y, 16, out, 16, 16));
  TIME("C, matmul", matmul_launch(NULL, 1, 1, 1, x, SIZE, y, SIZE, out, SIZE, 128, 128, 128, 128, 128));
#else
  static _Alignas(64) float x[16], y[16], out[16];
  TIME("C, add", add_launch(1, 1, 1, x, 16, y, 16, out, 16, 16));
#endif
}
