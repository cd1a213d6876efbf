#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__ || __SIZEOF_POINTER__ != 8
#error "smalti's kernels need a 64-bit little-endian host"
#endif

#define SMALTI_HELPER static inline __attribute__((unused))
#define SMALTI_TRY(call) do { int failure_ = (call); if (failure_) return failure_; } while (0)

typedef unsigned long long smalti_word;

typedef struct {
  unsigned grid[3];
  /* Bit patterns, zero-extended, and the sizes of those that are arrays. */
  smalti_word values[SMALTI_ARGUMENTS + 1], bytes[SMALTI_ARGUMENTS + 1];
} smalti_call;

static _Thread_local char smalti_message[2048];

__attribute__((cold, noinline)) static int smalti_fail(int status, const char *what, const char *detail) {
  __builtin_snprintf(smalti_message, sizeof smalti_message, "%.500s%.1500s", what, detail);
  return status;
}

SMALTI_HELPER int smalti_set_grid(smalti_call *call, uint32_t x, uint32_t y, uint32_t z) {
  call->grid[0] = x, call->grid[1] = y, call->grid[2] = z;
  return (x | y | z) >> 31 ? smalti_fail(SMALTI_BAD_GRID, "a grid's sizes must be below 2**31", "") : SMALTI_OK;
}

SMALTI_HELPER void smalti_set_number(smalti_call *call, int index, const void *number, size_t size) {
  call->values[index] = 0;
  memcpy(&call->values[index], number, size);
}

SMALTI_HELPER int smalti_set_array(smalti_call *call, int index, const void *start, size_t count, size_t size,
                                   const char *name) {
  smalti_word address = (uintptr_t)start, room = ~address;
  if (address % size) return smalti_fail(SMALTI_BAD_ARGUMENT, "this array is not aligned to its elements: ", name);
  if (!address && count) return smalti_fail(SMALTI_BAD_ARGUMENT, "this array is null, and its count is not 0: ", name);
  call->values[index] = address;
  call->bytes[index] = count <= room / size ? count * size : room;
  return SMALTI_OK;
}

SMALTI_HELPER bool smalti_are_apart(const smalti_call *call, int a, int b) {
  return call->values[a] + call->bytes[a] <= call->values[b] || call->values[b] + call->bytes[b] <= call->values[a];
}

SMALTI_HELPER bool smalti_within(long long value, long long from, long long below) {
  return from <= value && value < below;
}

/* Whether these are the bits of a finite float above zero. */
SMALTI_HELPER bool smalti_is_positive(smalti_word bits) { return bits > 0 && bits < 0x7f800000; }

SMALTI_HELPER long long smalti_signed(int width, smalti_word bits) {
  return (long long)(bits << (64 - width)) >> (64 - width);
}

enum smalti_operation {
  SMALTI_ADD, SMALTI_SUB, SMALTI_MUL, SMALTI_UMULHIGH, SMALTI_SDIV, SMALTI_UDIV, SMALTI_SREM, SMALTI_UREM, SMALTI_SMIN,
  SMALTI_UMIN, SMALTI_SMAX, SMALTI_UMAX, SMALTI_AND, SMALTI_OR, SMALTI_XOR, SMALTI_SHL, SMALTI_LSHR, SMALTI_ASHR
};

/* The kernel's own integer arithmetic, which wraps at `width` bits and never traps. */
SMALTI_HELPER __attribute__((always_inline)) long long smalti_apply(enum smalti_operation operation, int width,
                                                                    long long lhs, long long rhs) {
  smalti_word all = ~0ull >> (64 - width), a = (smalti_word)lhs & all, b = (smalti_word)rhs & all, result = 0;
  long long x = smalti_signed(width, a), y = smalti_signed(width, b);
  switch (operation) {
  case SMALTI_ADD: result = a + b; break;
  case SMALTI_SUB: result = a - b; break;
  case SMALTI_MUL: result = a * b; break;
  case SMALTI_UMULHIGH: result = (smalti_word)(__extension__(unsigned __int128) a * b >> width); break;
  case SMALTI_SDIV: result = y == 0 ? all : y == -1 ? -a : (smalti_word)(x / y); break;
  case SMALTI_UDIV: result = b == 0 ? all : a / b; break;
  case SMALTI_SREM: result = y == 0 ? a : y == -1 ? 0 : (smalti_word)(x % y); break;
  case SMALTI_UREM: result = b == 0 ? a : a % b; break;
  case SMALTI_SMIN: result = x < y ? a : b; break;
  case SMALTI_UMIN: result = a < b ? a : b; break;
  case SMALTI_SMAX: result = x > y ? a : b; break;
  case SMALTI_UMAX: result = a > b ? a : b; break;
  case SMALTI_AND: result = a & b; break;
  case SMALTI_OR: result = a | b; break;
  case SMALTI_XOR: result = a ^ b; break;
  case SMALTI_SHL: result = b < (smalti_word)width ? a << b : 0; break;
  case SMALTI_LSHR: result = b < (smalti_word)width ? a >> b : 0; break;
  case SMALTI_ASHR: result = (smalti_word)(x >> (b < 63 ? b : 63)); break;
  }
  return smalti_signed(width, result);
}
