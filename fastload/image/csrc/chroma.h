/* Upsamples chroma, and converts a row of YCbCr to RGB. */
#pragma once

#include "blocks.h"

/* Upsamples `count` chroma samples to 2 * `count`, replicating the edges. `sums` holds `count` + 2 elements. */
VECTORIZED static void upsample_chroma_row(const Level *near, const Level *far, Size count, int is_v_subsampled,
                                           uint16_t *restrict sums, Level *restrict out) {
    for (Size x = 0; x < count; x++) sums[x + 1] = upsample_chroma_vertical(near[x], far[x]);
    sums[0] = sums[1], sums[count + 1] = sums[count];
    for (Size x = 0; x < count; x++) {
        out[2 * x] = upsample_chroma_horizontal(sums[x + 1], sums[x], 0, is_v_subsampled);
        out[2 * x + 1] = upsample_chroma_horizontal(sums[x + 1], sums[x + 2], 1, is_v_subsampled);
    }
}

#ifdef __x86_64__
/* Converts 16 pixels of 16 bits each. The weights are those of jpeg/arithmetic.h, halved, with their integer parts
 * added separately.
 */
AVX2 INLINE void ycbcr_to_rgb_int16(__m256i y, __m256i cb, __m256i cr, __m256i *rgb) {
    cb = _mm256_sub_epi16(cb, _mm256_set1_epi16(128)), cr = _mm256_sub_epi16(cr, _mm256_set1_epi16(128));
    __m256i green[2] = {_mm256_unpacklo_epi16(cb, cr), _mm256_unpackhi_epi16(cb, cr)};
    __m256i weights = _mm256_unpacklo_epi16(_mm256_set1_epi16(-11277), _mm256_set1_epi16(-23401));
    for (int i = 0; i < 2; i++) green[i] = (__m256i)(((Lanes)_mm256_madd_epi16(green[i], weights) + 16384) >> 15);
    /* Rounding the halved weight changes no result. */
    rgb[0] = _mm256_add_epi16(_mm256_mulhrs_epi16(cr, _mm256_set1_epi16(13172)), cr);
    rgb[1] = _mm256_packs_epi32(green[0], green[1]);
    rgb[2] = _mm256_add_epi16(_mm256_mulhrs_epi16(cb, _mm256_set1_epi16(-7471)), _mm256_add_epi16(cb, cb));
    for (int c = 0; c < 3; c++) rgb[c] = _mm256_add_epi16(rgb[c], y);
}

AVX2 static void ycbcr_to_rgb_avx2(const Level *y, const Level *cb, const Level *cr, Size width, Level *const *out) {
    for (Size next = 0; next < width; next += 32) {
        Size x = next + 32 > width ? width - 32 : next; /* the last vector overlaps the previous one */
        __m256i in[3], low[3], high[3], zero = _mm256_setzero_si256();
        memcpy(in, y + x, 32), memcpy(in + 1, cb + x, 32), memcpy(in + 2, cr + x, 32);
        for (int c = 0; c < 3; c++)
            low[c] = _mm256_unpacklo_epi8(in[c], zero), high[c] = _mm256_unpackhi_epi8(in[c], zero);
        ycbcr_to_rgb_int16(low[0], low[1], low[2], low), ycbcr_to_rgb_int16(high[0], high[1], high[2], high);
        for (int c = 0; c < 3; c++) _mm256_storeu_si256((__m256i *)(out[c] + x), _mm256_packus_epi16(low[c], high[c]));
    }
}
#endif

static void ycbcr_to_rgb(const Level *restrict y, const Level *restrict cb, const Level *restrict cr, Size width,
                         Level *restrict r, Level *restrict g, Level *restrict b) {
#ifdef __x86_64__
    if (width >= 32 && __builtin_cpu_supports("avx2")) return ycbcr_to_rgb_avx2(y, cb, cr, width, (Level *[]){r, g, b});
#endif
    for (Size x = 0; x < width; x++)
        r[x] = compute_red(y[x], cr[x]), g[x] = compute_green(y[x], cb[x], cr[x]), b[x] = compute_blue(y[x], cb[x]);
}
