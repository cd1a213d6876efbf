// Registers are unsigned integers. These give their bits a meaning, where C alone would leave it undefined.
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long u64;
typedef short i16;
typedef int i32;
typedef long i64;
typedef _Float16 f16;
typedef float f32;
typedef double f64;
#define VECTOR(type, count) typedef type type##x##count __attribute__((vector_size(count * sizeof(type))))
VECTOR(u16, 2); VECTOR(u16, 4); VECTOR(u32, 2); VECTOR(u32, 4); VECTOR(u64, 2);
VECTOR(i16, 4); VECTOR(i32, 4); VECTOR(f16, 4); VECTOR(f32, 4);
#define GLOBAL __attribute__((address_space(1)))
#define SHARED __attribute__((address_space(3)))
#define INLINE static inline __attribute__((always_inline, unused))
#define AS(to, from, ...) (((union { from given; to taken; }){__VA_ARGS__}).taken)

INLINE f16 as_f16(u16 bits) { return AS(f16, u16, bits); }
INLINE f32 as_bf16(u16 bits) { return AS(f32, u32, (u32)bits << 16); }
INLINE f32 as_f32(u32 bits) { return AS(f32, u32, bits); }
INLINE f64 as_f64(u64 bits) { return AS(f64, u64, bits); }
INLINE u16 of_f16(f16 x) { return AS(u16, f16, x); }
INLINE u32 of_f32(f32 x) { return AS(u32, f32, x); }
INLINE u64 of_f64(f64 x) { return AS(u64, f64, x); }
INLINE u16 of_bf16(f32 x) { return x != x ? 0x7fff : (of_f32(x) + 0x7fff + (of_f32(x) >> 16 & 1)) >> 16; }

// Each rounds to nearest, and steps back if that went outward.
INLINE u16 toward_zero_f16(f32 x) { return of_f16(x) - (__builtin_fabsf((f16)x) > __builtin_fabsf(x)); }
INLINE u16 toward_zero_bf16(f32 x) { return of_bf16(x) - (__builtin_fabsf(as_bf16(of_bf16(x))) > __builtin_fabsf(x)); }
INLINE u32 toward_zero_f32(f64 x) { return of_f32(x) - (__builtin_fabs((f32)x) > __builtin_fabs(x)); }

// Rounding to odd on the way leaves one rounding that counts.
INLINE f32 fma_bf16(f64 a, f64 b, f64 c) {
  f64 sum = __builtin_fma(a, b, c);
  return as_f32(toward_zero_f32(sum) | (as_f32(toward_zero_f32(sum)) != sum));
}

#define INTEGERS(bits) \
  INLINE u##bits shl##bits(u##bits x, u32 by) { return by < bits ? x << by : 0; } \
  INLINE u##bits lshr##bits(u##bits x, u32 by) { return by < bits ? x >> by : 0; } \
  INLINE u##bits ashr##bits(i##bits x, u32 by) { return x >> (by < bits ? by : bits - 1); } \
  INLINE u##bits udiv##bits(u##bits a, u##bits b) { return b ? a / b : -1; } \
  INLINE u##bits urem##bits(u##bits a, u##bits b) { return b ? a % b : a; } \
  INLINE u##bits sdiv##bits(i##bits a, i##bits b) { return b == -1 ? -(u##bits)a : b ? a / b : -1; } \
  INLINE u##bits srem##bits(i##bits a, i##bits b) { return b == -1 ? 0 : b ? a % b : a; }
INTEGERS(16) INTEGERS(32) INTEGERS(64)

INLINE u32 shuffle(u32 value, u32 lane) { return __builtin_amdgcn_ds_bpermute(4 * (lane & 63), value); }

// Work that drifted across a barrier would keep all that it read from shared memory in registers.
INLINE void barrier(void) {
  __builtin_amdgcn_sched_barrier(0);
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
