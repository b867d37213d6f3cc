/* Arithmetic from JPEG coefficients to levels, bit-identical to libjpeg-turbo with its default settings.
 *
 * Like ops/arithmetic.h, it also compiles for the GPU. The including file defines `Lanes` as int or a vector of int.
 */
#pragma once

#include "../ops/arithmetic.h"

enum { COLUMN_SHIFT = 11, ROW_SHIFT = 18 }; /* the column pass runs first */

/* Applies one pass of the accurate integer inverse DCT in place, with its butterflies expanded into a matrix. */
INLINE void apply_inverse_dct(Lanes *v, int step, int shift) {
    Lanes a = v[0], b = v[step], c = v[2 * step], d = v[3 * step];
    Lanes e = v[4 * step], f = v[5 * step], g = v[6 * step], h = v[7 * step];
    Lanes sum = (a + e) * 8192 + (1 << (shift - 1)), difference = (a - e) * 8192 + (1 << (shift - 1));
    Lanes outer = 10703 * c + 4433 * g, inner = 4433 * c - 10704 * g;
    Lanes even[4] = {sum + outer, difference + inner, difference - inner, sum - outer};
    Lanes odd[4] = {11363 * b + 9633 * d + 6437 * f + 2260 * h, 9633 * b - 2259 * d - 11362 * f - 6436 * h,
                    6437 * b - 11362 * d + 2261 * f + 9633 * h, 2260 * b - 6436 * d + 9633 * f - 11363 * h};
    for (int i = 0; i < 4; i++)
        v[i * step] = (even[i] + odd[i]) >> shift, v[(7 - i) * step] = (even[i] - odd[i]) >> shift;
}

/* Chroma is upsampled by a triangle filter: first vertically, which scales levels by 4, then horizontally. */
INLINE int upsample_chroma_vertical(int near, int far) { return 3 * near + far; }

INLINE int upsample_chroma_horizontal(int near, int far, int is_odd, int is_v_subsampled) {
    return (3 * near + far + (is_v_subsampled ? 8 - is_odd : 4 + 4 * is_odd)) >> 4;
}

INLINE int compute_red(int y, int cr) { return clamp(y + ((91881 * (cr - 128) + 32768) >> 16), 0, 255); }

INLINE int compute_green(int y, int cb, int cr) {
    return clamp(y + ((32768 - 22554 * (cb - 128) - 46802 * (cr - 128)) >> 16), 0, 255);
}

INLINE int compute_blue(int y, int cb) { return clamp(y + ((116130 * (cb - 128) + 32768) >> 16), 0, 255); }
