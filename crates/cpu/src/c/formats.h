// The narrow float formats, to and from F32. Each is held as a bit pattern in 32 bits.

//@ from_bf16
INLINE $T from_bf16_$T($U h) { return as_$T(h << 16); }

//@ to_bf16
INLINE $U to_bf16_$T($T x) {
  $U b = bits_$T(x);
  return select_$U(holds_$U(x != x), splat_$U(0x7fff), (b + 0x7fff + (b >> 16 & 1)) >> 16);
}

//@ from_half wide
INLINE $T from_half_$T($U h) { return from_halves_$T(pack_u16$x(h)); }
//@ from_half
INLINE $T from_half_$T($U h) {
  $I size = ($I)(h & 0x7fff);
  $U normal = (($U)size << 13) + (112u << 23) | (holds_$U(size >= 0x7c00) & 0x7f800000);
  return as_$T(select_$U(holds_$U(size < 0x400), bits_$T(convert_$T(size) * 0x1p-24f), normal) | (h & 0x8000) << 16);
}

//@ from_halves
INLINE $T from_halves_$T(u16$x h) { $T r; __asm__("vcvtph2ps %1, %0" : "=v"(r) : "v"(h)); return r; }

//@ to_half wide
INLINE $U to_half_$T($T x) { return convert_half_$T(x); }
//@ to_half
INLINE $U to_half_$T($T x) { return to_format_$T(x, 16, 10, 15, 0x7c00); }

//@ convert_half
INLINE $U convert_half_$T($T x) {
  u16$x packed;
  $U r;
  __asm__("vcvtps2ph $=0, %1, %0" : "=v"(packed) : "v"(x));
  __asm__("vpmovzxwd %1, %0" : "=v"(r) : "v"(packed));
  return select_$U(holds_$U(x != x), splat_$U(0x7fff), r);
}

//@ from_e5m2
INLINE $T from_e5m2_$T($U b) { return from_half_$T(b << 8); }

//@ to_e5m2
INLINE $U to_e5m2_$T($T x) { return to_format_$T(x, 8, 2, 15, 0x7b); }

// In an F16's fields the bias is 8 too large, for denormals too. Adding one carries only out of the NaN's pattern,
// and sets the top bit of the F16's exponent.
//@ from_e4m3
INLINE $T from_e4m3_$T($U b) {
  $U size = b & 0x7f;
  return from_half_$T((b & 0x80) << 8 | (size | ((size + 1) & 0x80)) << 7) * 256.0f;
}

//@ to_e4m3
INLINE $U to_e4m3_$T($T x) { return to_format_$T(x, 8, 3, 7, 0x7e); }

// AMD's formats have their one NaN in the place of -0. A denormal is counted in the format's least steps.
//@ from_fnuz
INLINE $T from_fnuz_$T($U b, u32 fraction, u32 bias) {
  $I size = ($I)(b & 0x7f);
  $U normal = (($U)size << (23 - fraction)) + ((127 - bias) << 23);
  $U denormal = bits_$T(convert_$T(size) * as_f32((128 - bias - fraction) << 23));
  $U r = select_$U(holds_$U(size < (i32)(1 << fraction)), denormal, normal) | (b & 0x80) << 24;
  return as_$T(select_$U(holds_$U(b == 0x80), splat_$U(0x7fc00000), r));
}

//@ to_fnuz
INLINE $U to_fnuz_$T($T x, u32 fraction, u32 bias) {
  $U r = to_format_$T(x, 8, fraction, bias, 0x7f);
  return select_$U(holds_$U(x != x), splat_$U(0x80), select_$U(holds_$U(r == 0x80), splat_$U(0), r));
}

//@ from_e4m3fnuz
INLINE $T from_e4m3fnuz_$T($U b) { return from_fnuz_$T(b, 3, 8); }

//@ to_e4m3fnuz
INLINE $U to_e4m3fnuz_$T($T x) { return to_fnuz_$T(x, 3, 8); }

//@ load_e4m3fnuz
INLINE $T load_e4m3fnuz_$T(const void *p) { return from_e4m3fnuz_$T(load_u8$x(p)); }

//@ from_e5m2fnuz
INLINE $T from_e5m2fnuz_$T($U b) { return from_fnuz_$T(b, 2, 16); }

//@ to_e5m2fnuz
INLINE $U to_e5m2fnuz_$T($T x) { return to_fnuz_$T(x, 2, 16); }

//@ load_e5m2fnuz
INLINE $T load_e5m2fnuz_$T(const void *p) { return from_e5m2fnuz_$T(load_u8$x(p)); }

// Loads that widen. They stay in 16-bit lanes up to the conversion, which saves packing.
//@ load_bf16
INLINE $T load_bf16_$T(const void *p) { return from_bf16_$T(load_u16$x(p)); }

//@ load_half wide
INLINE $T load_half_$T(const void *p) { u16$x h; __builtin_memcpy(&h, p, sizeof h); return from_halves_$T(h); }
//@ load_half
INLINE $T load_half_$T(const void *p) { return from_half_$T(load_u16$x(p)); }

//@ load_e5m2 wide
INLINE $T load_e5m2_$T(const void *p) { return from_halves_$T(load_signed_u16$x(p) << 8); }
//@ load_e5m2
INLINE $T load_e5m2_$T(const void *p) { return from_e5m2_$T(load_u8$x(p)); }

// The top bit of the F16's exponent starts as a copy of the sign. The sum has it too, flipped if the number is NaN.
//@ load_e4m3 wide
INLINE $T load_e4m3_$T(const void *p) {
  u16$x h = load_signed_u16$x(p) << 7;
  return from_halves_$T(h ^ ((h + 0x80) & 0x4000)) * 256.0f;
}
//@ load_e4m3
INLINE $T load_e4m3_$T(const void *p) { return from_e4m3_$T(load_u8$x(p)); }

// Rounds to nearest even. A denormal result is rounded by adding a number whose last place is the format's least.
//@ to_format
INLINE $U to_format_$T($T x, u32 width, u32 fraction, u32 bias, i32 overflow) {
  const u32 dropped = 23 - fraction, magic = (127 + 24 - bias - fraction) << 23;
  $U size = bits_$T(x) & 0x7fffffff;
  $U normal = (size - ((127 - bias) << 23) + ((1u << (dropped - 1)) - 1) + (size >> dropped & 1)) >> dropped;
  $U denormal = bits_$T(as_$T(size) + as_f32(magic)) - magic;
  $U r = select_$U(holds_$U(($I)size < (i32)((128 - bias) << 23)), denormal, normal);
  r = ($U)min_$I(($I)r, splat_$I(overflow)) | bits_$T(x) >> 31 << (width - 1);
  return select_$U(holds_$U(x != x), splat_$U((1u << (width - 1)) - 1), r);
}

// Rounding to odd keeps what a second rounding, to a format at least two bits shorter, needs in order to be correct.
//@ to_odd f64
INLINE f32$x to_odd_$T($T x) {
  f32$x nearest = convert_f32$x(x);
  $T back = convert_$T(nearest);
  return as_f32$x(bits_f32$x(nearest) + holds_u32$x(abs_$T(back) > abs_$T(x)) | (holds_u32$x(back != x) & 1));
}
//@ to_odd i32 scalar
INLINE f32 to_odd_$T($T x) { return to_odd_f64(x); }
//@ to_odd u32 scalar
INLINE f32 to_odd_$T($T x) { return to_odd_f64(x); }
//@ to_odd scalar
INLINE f32 to_odd_$T($T x) {
  int is_long = x >= 1ll << 53 || (x < 0 && (i64)x < -(1ll << 53));
  return to_odd_f64(is_long ? (x & ~($T)0x7ff) | ($T)((x & 0x7ff) != 0) << 11 : x);
}
//@ to_odd
INLINE f32$x to_odd_$T($T x) { f32$x r = {0}; for (int l = 0; l < $N; l++) r[l] = to_odd_$E(x[l]); return r; }

// `a * b + c` rounded to odd, for operands with at most 12 bits, whose product is exact.
//@ fma_to_odd scalar
INLINE f32 fma_to_odd_f32(f32 a, f32 b, f32 c) {
  f64 product = (f64)a * b, sum = product + c, c_part = sum - product;
  f64 error = (product - (sum - c_part)) + (c - c_part);
  if (error < 0 || error > 0) sum = as_f64(bits_f64(sum) - ((error < 0) != (sum < 0)) | 1);
  return to_odd_f64(sum);
}
//@ fma_to_odd
INLINE $T fma_to_odd_$T($T a, $T b, $T c) {
  for (int l = 0; l < $N; l++) c[l] = fma_to_odd_f32(a[l], b[l], c[l]);
  return c;
}
