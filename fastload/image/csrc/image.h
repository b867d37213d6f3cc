/* Types and macros shared by the extension's headers, which are plain C written for auto-vectorization. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "../ops/arithmetic.h"

#if defined(__x86_64__) && defined(__GLIBC__) && __GNUC__ >= 12
#define VECTORIZED __attribute__((target_clones("arch=x86-64-v3", "default"))) /* AVX2 and BMI2 shifts */
#elif defined(__x86_64__) && defined(__GLIBC__)
#define VECTORIZED __attribute__((target_clones("avx2", "default")))
#else
#define VECTORIZED
#endif

#ifdef __x86_64__
#include <immintrin.h>
#define AVX2 __attribute__((target("avx2"))) /* for code that compilers do not auto-vectorize */
#define AVX512 __attribute__((target("avx512bw,avx512vbmi,avx512vnni")))
/* True from Ice Lake and Zen 4 on. Earlier processors reduce their clock frequency for 512-bit vectors. */
#define HAS_AVX512 (__builtin_cpu_supports("avx512vbmi") && __builtin_cpu_supports("avx512vnni"))
#endif

#ifdef __clang__
#define SHUFFLE __builtin_shufflevector
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (__typeof__(a)){__VA_ARGS__})
#endif

typedef ptrdiff_t Size;
typedef uint8_t Level;

/* A strided (channels, height, width) array. The strides are in bytes. */
typedef struct {
    Level *data;
    Size channels, height, width;
    Size plane_stride, row_stride, column_stride;
} Image;

INLINE Level *get_row(Image image, Size channel, Size y) {
    return image.data + channel * image.plane_stride + y * image.row_stride;
}

/* Returns a contiguous, uninitialized image. The caller frees `data`, which is NULL if the allocation failed. */
INLINE Image allocate_image(Size channels, Size height, Size width) {
    return (Image){malloc(channels * height * width), channels, height, width, height * width, width, 1};
}

enum { STATUS_OK, STATUS_NO_MEMORY, STATUS_BAD_ARGUMENTS, STATUS_UNSUPPORTED };

/* Fills `out` and returns a status code. `in` and `out` are contiguous. */
typedef int OperationFn(Image in, Image out, const double *arguments);
