typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;
typedef int i32;
typedef long long i64;
typedef float f32;
typedef double f64;
#define INLINE static inline __attribute__((always_inline))
#define LIKELY(c) __builtin_expect(!!(c), 1)
#define UNROLLED _Pragma("GCC unroll 8")
#define FALL(slope) ((slope) < 0 ? (slope) : 0)
#define RISE(slope) ((slope) > 0 ? (slope) : 0)
#ifdef __clang__
#define SHUFFLE(U, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(U, a, b, ...) __builtin_shuffle(a, b, (U){__VA_ARGS__})
#endif
