// What lets one text serve scalars and vectors. A mask has 32-bit lanes of all zeros or all ones.

//@ type scalar
//@ type
typedef $E $T __attribute__((vector_size($N * sizeof($E))));

//@ splat
INLINE $T splat_$T($E x) { return ($T){$*}; }

//@ iota
INLINE $T iota_$T(void) { return ($T){$#}; }

// The mask of a comparison.
//@ holds scalar
#define holds_$T(c) (-(u32)(c))
//@ holds
#define holds_$T(c) ((u32$x)__builtin_convertvector(c, i32$x))

// The mask of the lanes from `lo` up to `hi`.
//@ span
INLINE $T span_$T(i32 lo, i32 hi) { return ($T)((iota_$I() >= lo) & (iota_$I() < hi)); }

// C's conversion, lane by lane.
//@ convert scalar
#define convert_$T(x) (($T)(x))
//@ convert
#define convert_$T(x) __builtin_convertvector(x, $T)

//@ bits scalar
INLINE $U bits_$T($T x) { $U r; __builtin_memcpy(&r, &x, sizeof r); return r; }
//@ bits
INLINE $U bits_$T($T x) { return ($U)x; }

//@ as scalar
INLINE $T as_$T($U x) { $T r; __builtin_memcpy(&r, &x, sizeof r); return r; }
//@ as
INLINE $T as_$T($U x) { return ($T)x; }

//@ select scalar
INLINE $T select_$T(u32 m, $T a, $T b) { return m ? a : b; }
//@ select
INLINE $T select_$T(u32$x m, $T a, $T b) {
  $I wide = convert_$I((i32$x)m);
  return ($T)((wide & ($I)a) | (~wide & ($I)b));
}

// AVX2's shuffles are quick only within a half, so the loads swap the square's quarters and each is turned in its place.
//@ transpose avx2 x8
static void transpose_$T(char *to, i64 to_stride, const char *from, i64 from_stride) {
  _Pragma("GCC unroll 2") for (int side = 0; side < 2; side++, from += 16) {
    $T rows[4], zipped[4];
    _Pragma("GCC unroll 4") for (int r = 0; r < 4; r++)
      __asm__("vinsertf128 $=1, %2, %t1, %0" : "=x"(rows[r])
        : "x"(load_$H(from + r * from_stride)), "m"(*(const struct { char bytes[16]; } *)(from + (r + 4) * from_stride)));
    _Pragma("GCC unroll 2") for (int r = 0; r < 4; r += 2) {
      zipped[r] = SHUFFLE($U, rows[r], rows[r + 1], 0, 8, 1, 9, 4, 12, 5, 13);
      zipped[r + 1] = SHUFFLE($U, rows[r], rows[r + 1], 2, 10, 3, 11, 6, 14, 7, 15);
    }
    _Pragma("GCC unroll 2") for (int r = 0; r < 2; r++, to += 2 * to_stride) {
      store_$T(to, SHUFFLE($U, zipped[r], zipped[r + 2], 0, 1, 8, 9, 4, 5, 12, 13));
      store_$T(to + to_stride, SHUFFLE($U, zipped[r], zipped[r + 2], 2, 3, 10, 11, 6, 7, 14, 15));
    }
  }
}

// Transposes a square of as many rows as a vector has lanes. Zipping its two halves rotates the bits of each element's
// row and column number by one, so doing that once for each bit of a lane number swaps the two.
//@ transpose
static void transpose_$T(char *to, i64 to_stride, const char *from, i64 from_stride) {
  $T rows[$N], zipped[$N];
  _Pragma("GCC unroll 16") for (int r = 0; r < $N; r++) rows[r] = load_$T(from + r * from_stride);
  _Pragma("GCC unroll 4") for (int round = 0; round < __builtin_ctz($N); round++) {
    _Pragma("GCC unroll 8") for (int r = 0; r < $N / 2; r++) {
      zipped[2 * r] = SHUFFLE($U, rows[r], rows[r + $N / 2], $<);
      zipped[2 * r + 1] = SHUFFLE($U, rows[r], rows[r + $N / 2], $>);
    }
    _Pragma("GCC unroll 16") for (int r = 0; r < $N; r++) rows[r] = zipped[r];
  }
  _Pragma("GCC unroll 16") for (int r = 0; r < $N; r++) store_$T(to + r * to_stride, rows[r]);
}

//@ any scalar
INLINE int any_$T($T m) { return m != 0; }
//@ any
INLINE int any_$T($T m) { $T none = {0}; return __builtin_memcmp(&m, &none, sizeof m) != 0; }

// Records which assertion failed in which program, unless an earlier failure has been recorded.
//@ fail
static __attribute__((cold)) void fail_$T($T *failure, $T assertion, $T id0, $T id1, $T id2) {
  $T none = 0;
  if (__atomic_compare_exchange_n(failure, &none, assertion, 0, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
    failure[1] = id0, failure[2] = id1, failure[3] = id2;
}
