// The operations that C lacks, or leaves undefined for some operands.

// C's conditional, which gives `b` if either is NaN.
//@ min float avx
INLINE $T min_$T($T a, $T b) { $T r; __asm__("vmin$p %2, %1, %0" : "=v"(r) : "v"(a), "v"(b)); return r; }
//@ min scalar
INLINE $T min_$T($T a, $T b) { return a < b ? a : b; }
//@ min
INLINE $T min_$T($T a, $T b) { return select_$T(holds_u32$x(a < b), a, b); }

//@ max float avx
INLINE $T max_$T($T a, $T b) { $T r; __asm__("vmax$p %2, %1, %0" : "=v"(r) : "v"(a), "v"(b)); return r; }
//@ max scalar
INLINE $T max_$T($T a, $T b) { return a > b ? a : b; }
//@ max
INLINE $T max_$T($T a, $T b) { return select_$T(holds_u32$x(a > b), a, b); }

// These ignore a NaN and put -0 below +0. `vrange` does both, once the addition has made a signalling NaN quiet.
//@ fmin avx512
INLINE $T fmin_$T($T a, $T b) {
  $T r;
  __asm__("vrange$p $=4, %2, %1, %0" : "=v"(r) : "v"(quiet_$T(a)), "v"(quiet_$T(b)));
  return r;
}
// Without a NaN, the two orders differ only in the sign of a zero.
//@ fmin avx
INLINE $T fmin_$T($T a, $T b) {
  if (has_nan_$T(a, b)) return fmin_any_$T(a, b);
  return as_$T(bits_$T(min_$T(a, b)) | bits_$T(min_$T(b, a)));
}
//@ fmin
INLINE $T fmin_$T($T a, $T b) { return fmin_any_$T(a, b); }
//@ fmin_any
INLINE $T fmin_any_$T($T a, $T b) {
  b = select_$T(holds_u32$x(b != b), a, b);
  return as_$T(bits_$T(min_$T(a, b)) | bits_$T(select_$T(holds_u32$x(a == b), a, ($T){0})));
}

//@ fmax avx512
INLINE $T fmax_$T($T a, $T b) {
  $T r;
  __asm__("vrange$p $=5, %2, %1, %0" : "=v"(r) : "v"(quiet_$T(a)), "v"(quiet_$T(b)));
  return r;
}
//@ fmax avx
INLINE $T fmax_$T($T a, $T b) {
  if (has_nan_$T(a, b)) return fmax_any_$T(a, b);
  return as_$T(bits_$T(max_$T(a, b)) & bits_$T(max_$T(b, a)));
}
//@ fmax
INLINE $T fmax_$T($T a, $T b) { return fmax_any_$T(a, b); }
//@ fmax_any
INLINE $T fmax_any_$T($T a, $T b) {
  b = select_$T(holds_u32$x(b != b), a, b);
  return as_$T(bits_$T(max_$T(a, b)) & bits_$T(select_$T(holds_u32$x(a == b), a, as_$T(~($U){0}))));
}

//@ unordered
INLINE $U unordered_$T($T a, $T b) { $U m; __asm__("vcmpunord$p %2, %1, %0" : "=x"(m) : "x"(a), "x"(b)); return m; }

//@ has_nan
INLINE int has_nan_$T($T a, $T b) {
  int none;
  __asm__("vtest$p %1, %1" : "=@ccz"(none) : "x"(unordered_$T(a, b)));
  return !LIKELY(none);
}

//@ quiet
INLINE $T quiet_$T($T x) { $T r; __asm__("vsub$p %2, %1, %0" : "=v"(r) : "v"(x), "v"(($T){0})); return r; }

//@ fmin_nan avx2
INLINE $T fmin_nan_$T($T a, $T b) { return as_$T(bits_$T(min_$T(a, b)) | bits_$T(min_$T(b, a))); }
//@ fmin_nan
INLINE $T fmin_nan_$T($T a, $T b) {
  return select_$T(holds_u32$x(a != a) | holds_u32$x(b != b), a + b, fmin_$T(a, b));
}

//@ fmax_nan avx2
INLINE $T fmax_nan_$T($T a, $T b) { return as_$T(bits_$T(max_$T(a, b)) & bits_$T(max_$T(b, a)) | unordered_$T(a, b)); }
//@ fmax_nan
INLINE $T fmax_nan_$T($T a, $T b) {
  return select_$T(holds_u32$x(a != a) | holds_u32$x(b != b), a + b, fmax_$T(a, b));
}

//@ abs float
INLINE $T abs_$T($T x) { return as_$T(bits_$T(x) & (splat_$U(-1) >> 1)); }
//@ abs
INLINE $T abs_$T($T x) { $T sign = x >> ($B - 1); return (x ^ sign) - sign; }

// With its builtin, gcc may overwrite any operand and take another from memory, which matters with only 16 registers.
//@ fma avx2 f32 x8
#ifdef __clang__
INLINE $T fma_$T($T a, $T b, $T c) { __asm__("vfmadd231$p %2, %1, %0" : "+v"(c) : "v"(a), "v"(b)); return c; }
#else
INLINE $T fma_$T($T a, $T b, $T c) { return __builtin_ia32_vfmaddps256(a, b, c); }
#endif
//@ fma avx
INLINE $T fma_$T($T a, $T b, $T c) { __asm__("vfmadd231$p %2, %1, %0" : "+v"(c) : "v"(a), "v"(b)); return c; }
//@ fma scalar
INLINE $T fma_$T($T a, $T b, $T c) { return __builtin_fma$f(a, b, c); }
//@ fma
INLINE $T fma_$T($T a, $T b, $T c) { for (int l = 0; l < $N; l++) c[l] = fma_$E(a[l], b[l], c[l]); return c; }

// `a * b + c`, fused or not, whichever is quicker.
//@ mad float fma
INLINE $T mad_$T($T a, $T b, $T c) { return fma_$T(a, b, c); }
//@ mad
INLINE $T mad_$T($T a, $T b, $T c) { return a * b + c; }

// `c` plus the products of the signed 16-bit halves of `a` and `b`.
//@ mad_pairs avx
INLINE $T mad_pairs_$T($T a, $T b, $T c) {
  $T products;
  __asm__("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+v"(c), "=&v"(products) : "v"(a), "v"(b));
  return c;
}
//@ mad_pairs
INLINE $T mad_pairs_$T($T a, $T b, $T c) {
  return c + ($T)((($I)(a << 16) >> 16) * (($I)(b << 16) >> 16) + (($I)a >> 16) * (($I)b >> 16));
}

// Of all lanes.
//@ sum scalar
INLINE $T sum_$T($T x) { return x; }
//@ sum
INLINE $E sum_$T($T x) { union { $T whole; $H half[2]; } parts = {x}; return sum_$H(parts.half[0] + parts.half[1]); }

//@ sqrt avx
INLINE $T sqrt_$T($T x) { $T r; __asm__("vsqrt$p %1, %0" : "=v"(r) : "v"(x)); return r; }
//@ sqrt scalar
INLINE $T sqrt_$T($T x) { return __builtin_sqrt$f(x); }
//@ sqrt
INLINE $T sqrt_$T($T x) { for (int l = 0; l < $N; l++) x[l] = sqrt_$E(x[l]); return x; }

//@ round avx512
INLINE $T round_$T($T x) { $T r; __asm__("vrndscale$p $=8, %1, %0" : "=v"(r) : "v"(x)); return r; }
//@ round avx
INLINE $T round_$T($T x) { $T r; __asm__("vround$p $=8, %1, %0" : "=x"(r) : "x"(x)); return r; }
//@ round
INLINE $T round_$T($T x) {
  // From this number on, floats are integers, so adding it rounds.
  const $E big = $B == 32 ? 0x1p23 : 0x1p52;
  $T size = abs_$T(x), rounded = select_$T(holds_u32$x(size < big), size + big - big, size);
  return as_$T(bits_$T(rounded) | (bits_$T(x) ^ bits_$T(size)));
}

//@ floor avx512
INLINE $T floor_$T($T x) { $T r; __asm__("vrndscale$p $=9, %1, %0" : "=v"(r) : "v"(x)); return r; }
//@ floor avx
INLINE $T floor_$T($T x) { $T r; __asm__("vround$p $=9, %1, %0" : "=x"(r) : "x"(x)); return r; }
//@ floor
INLINE $T floor_$T($T x) { $T r = round_$T(x); return select_$T(holds_u32$x(r > x), r - 1, r); }

// Two to an integer from -127 to 128, whose ends give zero and infinity. The sum has the exponent in its low bits.
//@ power
INLINE $T power_$T($T n) { return as_$T(bits_$T(n + (0x1p23f + 127)) << 23); }

// 1 + c1 x + ... + c6 x^6. The coefficients below are minimax fits, in relative error, over what `floor` leaves.
//@ series
INLINE $T series_$T($T x, f32 c1, f32 c2, f32 c3, f32 c4, f32 c5, f32 c6) {
  $T sum = mad_$T(splat_$T(c6), x, splat_$T(c5));
  sum = mad_$T(mad_$T(sum, x, splat_$T(c4)), x, splat_$T(c3));
  sum = mad_$T(mad_$T(sum, x, splat_$T(c2)), x, splat_$T(c1));
  return mad_$T(sum, x, splat_$T(1));
}

//@ exp2
INLINE $T exp2_$T($T x) {
  x = min_$T(splat_$T(128), max_$T(splat_$T(-127), x));
  $T n = floor_$T(x);
  return power_$T(n) * series_$T(x - n,
    6.931470633e-01f, 2.402293086e-01f, 5.548528209e-02f, 9.675451554e-03f, 1.246784348e-03f, 2.161292650e-04f);
}

//@ exp
INLINE $T exp_$T($T x) {
  x = min_$T(splat_$T(89), max_$T(splat_$T(-87.75f), x));
  $T n = floor_$T(x * 1.44269504f);
  // The logarithm of two in two parts, the first short enough for an exact product.
  $T rest = mad_$T(n, splat_$T(-1.42860677e-6f), mad_$T(n, splat_$T(-0.693145752f), x));
  return power_$T(n) * series_$T(rest,
    9.999998212e-01f, 5.000058413e-01f, 1.666101366e-01f, 4.191499576e-02f, 7.792270742e-03f, 1.948771067e-03f);
}

//@ shl
INLINE $T shl_$T($T a, $T n) { return select_$T(holds_u32$x(n < $B), a << (n & ($B - 1)), ($T){0}); }

//@ shr
INLINE $T shr_$T($T a, $T n) { return select_$T(holds_u32$x(n < $B), a >> (n & ($B - 1)), ($T){0}); }

//@ sar
INLINE $T sar_$T($T a, $U n) { return a >> ($T)min_$U(n, splat_$U($B - 1)); }

//@ mul_high u64 scalar
INLINE u64 mul_high_u64(u64 a, u64 b) { return (unsigned __int128)a * b >> 64; }
//@ mul_high u32 scalar
INLINE u32 mul_high_u32(u32 a, u32 b) { return (u64)a * b >> 32; }
//@ mul_high u32 avx
INLINE $T mul_high_$T($T a, $T b) {
  typedef u64 pairs __attribute__((vector_size(sizeof a)));
  pairs even, odd;
  __asm__("vpmuludq %2, %1, %0" : "=v"(even) : "v"(a), "v"(b));
  __asm__("vpmuludq %2, %1, %0" : "=v"(odd) : "v"((pairs)a >> 32), "v"((pairs)b >> 32));
  return ($T)(even >> 32 | (odd & 0xffffffff00000000ull));
}
//@ mul_high
INLINE $T mul_high_$T($T a, $T b) { for (int l = 0; l < $N; l++) a[l] = mul_high_$E(a[l], b[l]); return a; }

// `~b == 0` is -1, by which the least integer overflows; for unsigned types the second test is off.
//@ div scalar
INLINE $T div_$T($T a, $T b) { return b == 0 ? -1 : ($T)-1 < 0 && ~b == 0 ? -a : a / b; }
//@ div
INLINE $T div_$T($T a, $T b) { for (int l = 0; l < $N; l++) a[l] = div_$E(a[l], b[l]); return a; }

// Indices are mostly below their modulus already, which saves the division.
//@ rem scalar
INLINE $T rem_$T($T a, $T b) { return (a >= 0 && a < b) || b == 0 ? a : ($T)-1 < 0 && ~b == 0 ? 0 : a % b; }
//@ rem
INLINE $T rem_$T($T a, $T b) { for (int l = 0; l < $N; l++) a[l] = rem_$E(a[l], b[l]); return a; }

//@ fmod scalar
INLINE $T fmod_$T($T a, $T b) { return __builtin_fmod$f(a, b); }
//@ fmod
INLINE $T fmod_$T($T a, $T b) { for (int l = 0; l < $N; l++) a[l] = fmod_$E(a[l], b[l]); return a; }

// The length of Python's `range`.
//@ trips
INLINE u64 trips_$T($T start, $T end, $T step) {
  if (step > 0 && start < end) return ($U)(($U)end - ($U)start - 1) / ($U)step + 1ull;
  if (step < 0 && start > end) return ($U)(($U)start - ($U)end - 1) / -($U)step + 1ull;
  return 0;
}

// Whether `start + distance` is within the type.
//@ reaches
INLINE int reaches_$T($T start, i64 distance) { $T end; return !__builtin_add_overflow(start, distance, &end); }

// How many of `start`, `start + 1`, ... are below `bound`, or at most `limit`. With `or_equal` it counts `bound` too.
//@ count_below i32
INLINE i64 count_below_$T($T start, $T bound, int or_equal, i64 limit) {
  return min_i64(max_i64((i64)bound - start + or_equal, 0), limit);
}
//@ count_below
INLINE i64 count_below_$T($T start, $T bound, int or_equal, i64 limit) {
  return start > bound ? 0 : min_i64(min_u64((u64)bound - (u64)start, limit) + or_equal, limit);
}
