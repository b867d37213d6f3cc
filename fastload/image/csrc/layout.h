/* Copies and transposes levels between memory layouts. */
#pragma once

#include "image.h"

enum { TILE_SIZE = 16 }; /* side of the square tile that is transposed in registers */

INLINE void copy_row(const Level *restrict in, Size step, Size width, Level *restrict out) {
    for (Size x = 0; x < width; x++) out[x] = in[x * step];
}

INLINE void deinterleave_channels(const Level *restrict in, Size width, Level *restrict r, Level *restrict g,
                                  Level *restrict b) {
    for (Size x = 0; x < width; x++) r[x] = in[3 * x], g[x] = in[3 * x + 1], b[x] = in[3 * x + 2];
}

INLINE void interleave_channels(const Level *restrict r, const Level *restrict g, const Level *restrict b, Size width,
                                Level *restrict out) {
    for (Size x = 0; x < width; x++) out[3 * x] = r[x], out[3 * x + 1] = g[x], out[3 * x + 2] = b[x];
}

INLINE int is_interleaved(Image image) {
    return image.channels == 3 && image.plane_stride == 1 && image.column_stride == 3;
}

/* Supports any strides. Common layouts have specialized loops, which vectorize. */
VECTORIZED static void copy_image(Image in, Image out) {
    for (Size y = 0; y < in.height; y++) {
        if (is_interleaved(in) && out.column_stride == 1) {
            deinterleave_channels(get_row(in, 0, y), in.width, get_row(out, 0, y), get_row(out, 1, y),
                                  get_row(out, 2, y));
        } else if (in.column_stride == 1 && is_interleaved(out)) {
            interleave_channels(get_row(in, 0, y), get_row(in, 1, y), get_row(in, 2, y), in.width, get_row(out, 0, y));
        } else if (is_interleaved(in) && is_interleaved(out)) {
            memcpy(get_row(out, 0, y), get_row(in, 0, y), 3 * in.width);
        } else {
            for (Size channel = 0; channel < in.channels; channel++) {
                const Level *source = get_row(in, channel, y);
                Level *target = get_row(out, channel, y);
                if (out.column_stride == 1 && in.column_stride == 1) memcpy(target, source, in.width);
                else if (out.column_stride == 1 && in.column_stride == -1) copy_row(source, -1, in.width, target);
                else for (Size x = 0; x < in.width; x++) target[x * out.column_stride] = source[x * in.column_stride];
            }
        }
    }
}

typedef Level TileRow __attribute__((vector_size(TILE_SIZE)));

INLINE void interleave_rows(const TileRow *in, TileRow *out) {
    for (int i = 0; i < TILE_SIZE / 2; i++) {
        out[2 * i] = SHUFFLE(in[i], in[TILE_SIZE / 2 + i], 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
        out[2 * i + 1] =
            SHUFFLE(in[i], in[TILE_SIZE / 2 + i], 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
    }
}

#define SIMD_HEADER "transpose.h"
#include "x86/each_width.h"

VECTORIZED static void transpose_bytes(const Level *in, Size in_stride, Size rows, Size columns, Level *out,
                                       Size out_stride) {
#ifdef __x86_64__
    if (rows >= 4 * TILE_SIZE && columns >= TILE_SIZE && HAS_AVX512)
        return transpose_bytes_avx512(in, in_stride, rows, columns, out, out_stride);
    if (rows >= 2 * TILE_SIZE && columns >= TILE_SIZE && __builtin_cpu_supports("avx2"))
        return transpose_bytes_avx2(in, in_stride, rows, columns, out, out_stride);
#endif
    if (rows < TILE_SIZE || columns < TILE_SIZE) {
        for (Size y = 0; y < rows; y++)
            for (Size x = 0; x < columns; x++) out[x * out_stride + y] = in[y * in_stride + x];
        return;
    }
    for (Size next_y = 0; next_y < rows; next_y += TILE_SIZE) {
        for (Size next_x = 0; next_x < columns; next_x += TILE_SIZE) {
            Size y = next_y + TILE_SIZE > rows ? rows - TILE_SIZE : next_y;
            Size x = next_x + TILE_SIZE > columns ? columns - TILE_SIZE : next_x;
            TileRow a[TILE_SIZE], b[TILE_SIZE];
            for (int i = 0; i < TILE_SIZE; i++) memcpy(a + i, in + (y + i) * in_stride + x, TILE_SIZE);
            /* Each interleave rotates a byte's 8-bit index by one bit, so four of them swap row and column. */
            interleave_rows(a, b), interleave_rows(b, a), interleave_rows(a, b), interleave_rows(b, a);
            for (int i = 0; i < TILE_SIZE; i++) memcpy(out + (x + i) * out_stride + y, a + i, TILE_SIZE);
        }
    }
}
