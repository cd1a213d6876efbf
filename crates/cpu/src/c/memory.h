// Loads and stores of consecutive elements, at any alignment. Narrow elements have 32-bit lanes in registers.

//@ load narrow avx
INLINE $R load_$T(const void *p) {
  $R r;
  __asm__("vpmovzx$wd %1, %0" : "=v"(r) : "m"(*(const struct { char bytes[sizeof($T)]; } *)p));
  return r;
}
//@ load narrow
INLINE $R load_$T(const void *p) { $T r; __builtin_memcpy(&r, p, sizeof r); return convert_$R(r); }
//@ load
INLINE $T load_$T(const void *p) { $T r; __builtin_memcpy(&r, p, sizeof r); return r; }

// Bytes, sign-extended to the lanes.
//@ load_signed avx
INLINE $T load_signed_$T(const void *p) {
  $T r;
  __asm__("vpmovsxb$w %1, %0" : "=v"(r) : "m"(*(const struct { char bytes[$N]; } *)p));
  return r;
}
//@ load_signed
INLINE $T load_signed_$T(const void *p) { return ($T)(($I)(load_u8$x(p) << 24) >> 24); }

//@ pack u16 avx512 x16
INLINE $T pack_$T($R x) { $T r; __asm__("vpmovdw %1, %0" : "=v"(r) : "v"(x)); return r; }
//@ pack u16 avx x8
INLINE $T pack_$T($R x) {
  union { $R whole; u32x4 half[2]; } parts = {x};
  $T r;
  __asm__("vpackusdw %2, %1, %0" : "=x"(r) : "x"(parts.half[0]), "x"(parts.half[1]));
  return r;
}
//@ pack
INLINE $T pack_$T($R x) { return convert_$T(x); }

//@ store narrow avx512
INLINE void store_$T(void *p, $R x) {
  __asm__("vpmovd$w %1, %0" : "=m"(*(struct { char bytes[sizeof($T)]; } *)p) : "v"(x));
}
//@ store u8 avx x8
INLINE void store_$T(void *p, $R x) {
  u16x8 r = pack_u16x8(x);
  __asm__("vpackuswb %0, %0, %0" : "+x"(r));
  __builtin_memcpy(p, &r, 8);
}
//@ store narrow
INLINE void store_$T(void *p, $R x) { $T r = pack_$T(x); __builtin_memcpy(p, &r, sizeof r); }
//@ store
INLINE void store_$T(void *p, $T x) { __builtin_memcpy(p, &x, sizeof x); }

// The masked forms touch no memory in the lanes that are off.
//@ load_some narrow avx512
INLINE $R load_some_$T(const void *p, u32$x m, $R other) {
  __asm__ volatile("vpmovzx$wd (%1), %0%{%2%}" : "+v"(other) : "r"(p), "Yk"(predicate_u32$x(m)) : "memory");
  return other;
}
//@ load_some avx512
INLINE $T load_some_$T(const void *p, u32$x m, $T other) {
  __asm__ volatile("vmovu$p (%1), %0%{%2%}" : "+v"(other) : "r"(p), "Yk"(predicate_u32$x(m)) : "memory");
  return other;
}
//@ load_some narrow
INLINE $R load_some_$T(const void *p, u32$x m, $R other) { return load_lanes_$T(p, m, other); }
//@ load_some avx
INLINE $T load_some_$T(const void *p, u32$x m, $T other) {
  $T r;
  __asm__ volatile("vmaskmov$p (%1), %2, %0" : "=x"(r) : "r"(p), "x"(convert_$I((i32$x)m)) : "memory");
  return select_$T(m, r, other);
}
//@ load_some
INLINE $T load_some_$T(const void *p, u32$x m, $T other) { return load_lanes_$T(p, m, other); }

//@ store_some narrow avx512
INLINE void store_some_$T(void *p, u32$x m, $R x) {
  __asm__ volatile("vpmovd$w %1, (%0)%{%2%}" : : "r"(p), "v"(x), "Yk"(predicate_u32$x(m)) : "memory");
}
//@ store_some avx512
INLINE void store_some_$T(void *p, u32$x m, $T x) {
  __asm__ volatile("vmovu$p %1, (%0)%{%2%}" : : "r"(p), "v"(x), "Yk"(predicate_u32$x(m)) : "memory");
}
//@ store_some narrow
INLINE void store_some_$T(void *p, u32$x m, $R x) { store_lanes_$T(p, m, x); }
//@ store_some avx
INLINE void store_some_$T(void *p, u32$x m, $T x) {
  __asm__ volatile("vmaskmov$p %1, %2, (%0)" : : "r"(p), "x"(x), "x"(convert_$I((i32$x)m)) : "memory");
}
//@ store_some
INLINE void store_some_$T(void *p, u32$x m, $T x) { store_lanes_$T(p, m, x); }

//@ predicate
INLINE u16 predicate_$T($T m) { u16 k; __asm__("vpmovd2m %1, %0" : "=Yk"(k) : "v"(m)); return k; }

//@ load_lanes
INLINE $R load_lanes_$T(const char *p, u32$x m, $R other) {
  for (int l = 0; l < $N; l++) if (m[l]) other[l] = load_$E(p + l * sizeof($E));
  return other;
}

//@ store_lanes
INLINE void store_lanes_$T(char *p, u32$x m, $R x) {
  for (int l = 0; l < $N; l++) if (m[l]) store_$E(p + l * sizeof($E), x[l]);
}

//@ store_zipped
INLINE void store_zipped_$T(char *p, $T a, $T b) {
  store_$T(p, SHUFFLE($U, a, b, $<));
  store_$T(p + sizeof a, SHUFFLE($U, a, b, $>));
}

// Each lane from its own offset in bytes.
//@ gather avx512
INLINE $T gather_$T(const char *p, u32$x at) {
  $T r = {0};
  u16 all = 0xffff;
  __asm__ volatile("vpgatherd$w (%2, %3), %0%{%1%}" : "+&v"(r), "+Yk"(all) : "r"(p), "v"(at) : "memory");
  return r;
}
//@ gather avx
INLINE $T gather_$T(const char *p, u32$x at) {
  $T r = {0};
  $U all = ~($U){0};
  __asm__ volatile("vpgatherd$w %1, (%2, %3), %0" : "+&x"(r), "+&x"(all) : "r"(p), "x"(at) : "memory");
  return r;
}
//@ gather
INLINE $T gather_$T(const char *p, u32$x at) {
  $T r;
  for (int l = 0; l < $N; l++) r[l] = load_$E(p + at[l]);
  return r;
}

// Keeps an address, and after it the one that is as far on as this is from the last.
//@ follow
INLINE void follow_$T(char *trail, $T address) {
  store_$T(trail + sizeof address, 2 * address - load_$T(trail));
  store_$T(trail, address);
}

// Brings rows toward the second-level cache.
//@ prefetch
INLINE void prefetch_$T(u64 start, u64 stride, i64 first, i64 end, i64 bytes) {
  for (i64 row = first; row < end; row++)
    _Pragma("GCC unroll 4") for (i64 at = 0; at < bytes; at += 64)
      __builtin_prefetch((char *)(start + row * stride + at), 0, 2);
}
