/* Calls three kernels on the CPU. It is C and C++ alike. */

#include <pthread.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

/* A header may not mind the program's macros. */
#define M 19
#define N 35
#define K 21
#include "add.h"
#include "chain.h"
#include "check.h"
#include "matmul.h"

static void add_at(int n, int offset) {
  size_t size = (size_t)n + 16;
  float *x = (float *)malloc(4 * size), *y = (float *)malloc(4 * size), *out = (float *)malloc(4 * size);
  for (int i = 0; i < n + 16; i++) x[i] = (float)i, y[i] = 1, out[i] = -1;
  CHECK(add_launch((n + 127) / 128, 1, 1, x + offset, n, y + offset, n, out + offset, n, n) == SMALTI_OK);
  for (int i = 0; i < n + 16; i++) CHECK(out[i] == (offset <= i && i < offset + n ? i + 1 : -1));
  free(x), free(y), free(out);
}

static void *add_often(void *nothing) {
  for (int round = 0; round < 20; round++) add_at(100000 + round, round % 2);
  return nothing;
}

/* A program loads all before it stores, also where its arrays overlap. */
static void add_onto_its_input(void) {
  float x[101], y[100] = {0}, apart[100];
  for (int i = 0; i < 101; i++) x[i] = (float)i;
  CHECK(add_variant(1, 1, 1, x, 100, y, 100, apart, 100, 100) == 0);
  CHECK(add_variant(1, 1, 1, x, 100, y, 100, x + 1, 100, 100) > 0);
  CHECK(add_launch(1, 1, 1, x, 100, y, 100, x + 1, 100, 100) == SMALTI_OK);
  for (int i = 0; i < 100; i++) CHECK(x[i + 1] == i);
}

/* With `row` at 2**30, the third row's offset overflows 32 bits. Only the pages that are touched exist. */
static void multiply(int rows, size_t row, bool knows_sizes) {
  size_t size = rows * row;
  float *a = (float *)mmap(NULL, 4 * size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  float b[K * N], c[M * N];
  CHECK(a != MAP_FAILED);
  for (int k = 0; k < K; k++) {
    for (int m = 0; m < rows; m++) a[m * row + k] = (float)(m + k % 3);
    for (int n = 0; n < N; n++) b[k * N + n] = (float)(n - k);
  }
  size_t unknown = knows_sizes ? 0 : SIZE_MAX;
  CHECK(matmul_launch((rows + 7) / 8 * 3, 1, 1, a, size | unknown, b, K * N | unknown, c, M * N | unknown, rows, N, K,
                      (int32_t)row, N) == SMALTI_OK);
  for (int at = 0; at < rows * N; at++) {
    float sum = 0;
    for (int k = 0; k < K; k++) sum += a[at / N * row + k] * b[k * N + at % N];
    CHECK(c[at] == sum);
  }
  munmap(a, 4 * size);
}

int main(void) {
  CHECK(add_load() == SMALTI_OK);
  for (int offset = 0; offset < 2; offset++) add_at(0, offset), add_at(1, offset), add_at(1000, offset);
  add_onto_its_input();
  multiply(M, K, true), multiply(M, K, false), multiply(3, 1 << 30, true);

  pthread_t other;
  CHECK(!pthread_create(&other, NULL, add_often, NULL));
  add_often(NULL);
  pthread_join(other, NULL);
  int status;
  if (!fork()) add_often(NULL), _exit(0);
  CHECK(wait(&status) > 0 && status == 0);

  float x[2];
  CHECK(add_launch(1u << 31, 1, 1, x, 1, x, 1, x, 1, 1) == SMALTI_BAD_GRID);
  CHECK(add_launch(1, 1, 1, x, 1, NULL, 1, x, 1, 1) == SMALTI_BAD_ARGUMENT && strstr(add_error(), "not 0: y"));
  CHECK(add_launch(1, 1, 1, x, 1, x, 1, (float *)((char *)x + 1), 1, 1) == SMALTI_BAD_ARGUMENT);

  static int32_t sums[20000];
  CHECK(chain_launch(20000, 1, 1, sums, 20000, 3.5f, 1ll << 40, true) == SMALTI_OK && sums[19999] == 60000);
  CHECK(chain_launch(6, 1, 1, sums, 6, 1, 5, true) == SMALTI_ASSERTION);
  puts(chain_error());
}
