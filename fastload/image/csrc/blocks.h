/* Dequantizes a JPEG block and applies the inverse DCT, which produces 8 x 8 levels. */
#pragma once

#include "image.h"

typedef int32_t Lanes __attribute__((vector_size(32))); /* one row of a block */
#include "../jpeg/arithmetic.h"

/* Maps a coefficient's zigzag index to its index in the block. Row r is interleaved with row r + 4, and the columns
 * are ordered 0, 4, 1, 5, 2, 6, 3, 7, so that the two operands of each multiply-add are adjacent in both passes.
 * Index 64 absorbs writes past the end of the block, which saves a branch in the Huffman decoder.
 */
static const uint8_t COEFFICIENT_INDICES[65] = {0,  4,  16, 32, 20, 8,  12, 24, 36, 48, 1,  52, 40, 28, 2,  6,  18,
                                                44, 56, 5,  17, 33, 21, 9,  60, 34, 22, 10, 14, 26, 38, 50, 13, 25,
                                                37, 49, 53, 41, 29, 3,  54, 42, 30, 46, 58, 7,  19, 45, 57, 61, 35,
                                                23, 11, 62, 15, 27, 39, 51, 55, 43, 31, 47, 59, 63, 64};
enum { BLOCK_CAPACITY = 80 }; /* 65, rounded up to whole vectors */

INLINE void transpose_lanes(Lanes *v) {
    Lanes a[8], b[8];
    for (int i = 0; i < 8; i += 2) {
        a[i] = SHUFFLE(v[i], v[i + 1], 0, 8, 1, 9, 4, 12, 5, 13);
        a[i + 1] = SHUFFLE(v[i], v[i + 1], 2, 10, 3, 11, 6, 14, 7, 15);
    }
    for (int i = 0; i < 4; i++) {
        int first = i / 2 * 4 + i % 2;
        b[2 * i] = SHUFFLE(a[first], a[first + 2], 0, 1, 8, 9, 4, 5, 12, 13);
        b[2 * i + 1] = SHUFFLE(a[first], a[first + 2], 2, 3, 10, 11, 6, 7, 14, 15);
    }
    for (int i = 0; i < 4; i++) {
        v[i] = SHUFFLE(b[i], b[i + 4], 0, 1, 2, 3, 8, 9, 10, 11);
        v[i + 4] = SHUFFLE(b[i], b[i + 4], 4, 5, 6, 7, 12, 13, 14, 15);
    }
}

/* Transforms `block` into `out`, and zeroes `block`. Returns 0 for values that no valid image has, on which libjpeg
 * would overflow.
 */
INLINE int to_levels_portably(int16_t *block, const int16_t *quantizers, Level *out, Size stride) {
    Lanes v[8], columns[8], column_overflow = {0}, row_overflow = {0};
    int32_t values[64];
    Level levels[64];
    for (int i = 0; i < 32; i++)
        values[i] = block[2 * i] * quantizers[2 * i], values[32 + i] = block[2 * i + 1] * quantizers[2 * i + 1];
    memset(block, 0, 64 * sizeof *block);
    memcpy(v, values, sizeof v);
    for (int i = 0; i < 8; i++) column_overflow |= v[i] + 16384, v[i] = v[i] << 17 >> 17;
    apply_inverse_dct(v, 1, COLUMN_SHIFT);
    for (int i = 0; i < 8; i++) column_overflow |= v[i] + 16384, v[i] = v[i] << 17 >> 17;
    transpose_lanes(v);
    for (int i = 0; i < 8; i++) columns[i / 2 + i % 2 * 4] = v[i];
    apply_inverse_dct(columns, 1, ROW_SHIFT);
    for (int i = 0; i < 8; i++) row_overflow |= columns[i] + 512;
    transpose_lanes(columns);
    memcpy(values, columns, sizeof columns);
    for (int i = 0; i < 64; i++) levels[i] = clamp(values[i] + 128, 0, 255);
    for (int y = 0; y < 8; y++) memcpy(out + y * stride, levels + 8 * y, 8);
    int overflow = 0;
    for (int i = 0; i < 8; i++) overflow |= column_overflow[i] >> 15 | row_overflow[i] >> 10;
    return !overflow;
}

/* Sets `weights[output][i]` to the two 16-bit weights of inputs i and i + 4, for each of the first four outputs. The
 * compiler folds this to constants.
 */
INLINE void compute_pair_weights(uint32_t weights[4][4]) {
    Lanes unit[8] = {{2},
                     {0, 2},
                     {0, 0, 2},
                     {0, 0, 0, 2},
                     {0, 0, 0, 0, 2},
                     {0, 0, 0, 0, 0, 2},
                     {0, 0, 0, 0, 0, 0, 2},
                     {0, 0, 0, 0, 0, 0, 0, 2}};
    apply_inverse_dct(unit, 1, 1);
    for (int output = 0; output < 4; output++)
        for (int i = 0; i < 4; i++)
            weights[output][i] = (uint16_t)unit[output][i] | (uint32_t)unit[output][i + 4] << 16;
}

#define SIMD_HEADER "blocks.h"
#include "x86/each_width.h"

/* Transforms `count` blocks that are `block_stride` elements apart into outputs that are `out_step` bytes apart. */
static int to_levels(int16_t *block, Size block_stride, int count, const int16_t *quantizers, Level *out, int out_step,
                     Size stride) {
#ifdef __x86_64__
    if (count % 2 == 0 && HAS_AVX512)
        return to_levels_avx512(block, block_stride, count, quantizers, out, out_step, stride);
    if (__builtin_cpu_supports("avx2"))
        return to_levels_avx2(block, block_stride, count, quantizers, out, out_step, stride);
#endif
    int is_in_range = 1;
    for (int i = 0; i < count; i++)
        is_in_range &= to_levels_portably(block + i * block_stride, quantizers, out + i * out_step, stride);
    return is_in_range;
}
