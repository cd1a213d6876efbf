/* Makes the launch that its arguments spell: a kernel, a grid, and a number for each parameter of the C function. */

#include <cuda.h>
#include <string.h>

#include "attention.h"
#include "check.h"
#include "paired.h"
#include "split.h"

#define ARRAY(at) (void *)w[at], w[at + 1]
#define MATMUL w[0], w[1], w[2], ARRAY(3), ARRAY(5), ARRAY(7), w[9], w[10], w[11], w[12], w[13], w[14]
#define ATTENTION w[0], w[1], w[2], ARRAY(3), ARRAY(5), ARRAY(7), ARRAY(9), w[11], *(float *)&w[12]
#define REPLAY(kernel, arguments)                                     \
  if (!strcmp(argv[1], #kernel)) {                                    \
    int status = kernel##_launch((CUstream)0x57, arguments);          \
    if (status) printf("status %d: %s\n", status, kernel##_error());  \
    else printf("variant %d\n", kernel##_variant(arguments));         \
  }

int main(int argc, char **argv) {
  size_t w[16] = {0};
  for (int at = 2; at < argc; at++) w[at - 2] = strtoull(argv[at], NULL, 10);
  CUcontext context;
  CHECK(!cuInit(0) && !cuDevicePrimaryCtxRetain(&context, 0));
  CHECK(paired_load() == CUDA_ERROR_INVALID_CONTEXT && strstr(paired_error(), "Is a context current"));
  CHECK(!cuCtxSetCurrent(context));
  /* The second launch is warm, and the third is in a new context with the old one's handle. */
  for (int round = 0; round < 3; round++) {
    if (round == 2) CHECK(!cuDevicePrimaryCtxReset(0));
    REPLAY(paired, MATMUL) REPLAY(split, MATMUL) REPLAY(attention, ATTENTION)
  }
}
