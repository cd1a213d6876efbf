/* Adds vectors and multiplies matrices on a real GPU. */

#include <cuda.h>

#include "add.h"
#include "check.h"
#include "matmul.h"

enum { SIZE = 384 * 384 };
static float x[SIZE], y[SIZE], out[SIZE];

static float *copy_of(const float *values) {
  CUdeviceptr address;
  CHECK(!cuMemAlloc(&address, sizeof x) && !cuMemcpyHtoD(address, values, sizeof x));
  return (float *)address;
}

static void fetch(const float *result) {
  CHECK(!cuCtxSynchronize() && !cuMemcpyDtoH(out, (CUdeviceptr)result, sizeof out));
}

int main(void) {
  CUcontext context;
  CHECK(!cuInit(0) && !cuDevicePrimaryCtxRetain(&context, 0) && !cuCtxSetCurrent(context));
  for (int i = 0; i < SIZE; i++) x[i] = (float)(i % 7), y[i] = (float)(i % 5);
  float *a = copy_of(x), *b = copy_of(y);
  for (int trial = 0; trial < 6; trial++) {
    int n = (int[]){0, 1, 1000}[trial / 2], offset = trial % 2;
    float *c = copy_of(x);
    CHECK(!add_launch(NULL, (n + 127) / 128, 1, 1, a + offset, n, b + offset, n, c + offset, n, n));
    fetch(c);
    for (int i = 0; i < 1100; i++) CHECK(out[i] == x[i] + (offset <= i && i < offset + n ? y[i] : 0));
  }
  for (int side = 384; side > 0; side -= 193) {
    int tiles = (side + 63) / 64;
    float *c = copy_of(x);
    CHECK(!matmul_launch(NULL, tiles * tiles, 1, 1, a, SIZE, b, SIZE, c, SIZE, side, side, side, side, side));
    fetch(c);
    for (int at = 0; at < side * side; at++) {
      float sum = 0;
      for (int k = 0; k < side; k++) sum += x[at / side * side + k] * y[at % side * side + k];
      CHECK(out[at] == sum);
    }
  }
}
