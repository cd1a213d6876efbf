
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif

#if SMALTI_VECTOR_BITS > 128 && !defined(__x86_64__)
#error "this kernel is for x86-64; make it again with --arch cpu:portable"
#endif
#if defined(__FAST_MATH__) || __FINITE_MATH_ONLY__ || defined(__ASSOCIATIVE_MATH__) || defined(__RECIPROCAL_MATH__)
#error "-ffast-math and its parts would change this kernel's results"
#endif
#if defined(__clang__) && !defined(SMALTI_CLANG_FLAGS)
#error "clang has no pragma for what this kernel needs; pass -fwrapv -fno-strict-aliasing -DSMALTI_CLANG_FLAGS"
#endif

#pragma GCC diagnostic push
#ifdef __clang__
#pragma clang diagnostic ignored "-Weverything"
#else
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wmisleading-indentation"
#pragma GCC diagnostic ignored "-Wparentheses"
#pragma GCC diagnostic ignored "-Wpedantic"
#pragma GCC diagnostic ignored "-Wpsabi"
#pragma GCC diagnostic ignored "-Wsign-compare"
#pragma GCC diagnostic ignored "-Wtype-limits"
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wunused-but-set-variable"
#pragma GCC diagnostic ignored "-Wunused-function"
#pragma GCC diagnostic ignored "-Wunused-parameter"
#pragma GCC diagnostic ignored "-Wunused-variable"
#endif
