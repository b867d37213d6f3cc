/* Applies lookup tables to the levels of an image. */
#pragma once

#include "image.h"

INLINE void look_up_plane(Image in, Size in_step, const char *table, size_t item_size, Image out, Size out_step) {
    for (Size y = 0; y < in.height; y++) {
        const Level *source = get_row(in, 0, y);
        Level *target = get_row(out, 0, y);
#pragma GCC unroll 8
        for (Size x = 0; x < in.width; x++)
            memcpy(target + x * out_step, table + source[x * in_step] * item_size, item_size);
    }
}

#ifdef __x86_64__
/* Splits `table` into one 256-byte table per item byte, each of which fits in four registers. `item_size` is 1, 2 or
 * 4.
 */
AVX512 INLINE void permute_plane(Image in, const char *table, int item_size, Image out) {
    Level bytes[4][256], indices[64];
    for (int level = 0; level < 256; level++)
        for (int i = 0; i < item_size; i++) bytes[i][level] = table[level * item_size + i];
    for (int i = 0, items_per_lane = 16 / item_size; i < 64; i++) { /* compensates for unpacking within 128-bit lanes */
        int index = i % 16 / items_per_lane * 4 * items_per_lane + i / 16 * items_per_lane + i % items_per_lane;
        indices[i] = in.column_stride == 1 ? index : 63 - index;
    }
    __m512i parts[4][4], order = _mm512_loadu_si512(indices);
    for (int i = 0; i < 4 * item_size; i++) parts[i / 4][i % 4] = _mm512_loadu_si512(bytes[i / 4] + i % 4 * 64);
    for (Size y = 0; y < in.height; y++) {
        for (Size next = 0; next < in.width; next += 64) {
            Size x = next + 64 > in.width ? in.width - 64 : next; /* the last vector overlaps the previous one */
            __m512i levels = _mm512_loadu_si512(get_row(in, 0, y) + (in.column_stride == 1 ? x : -x - 63)), v[4],
                    pairs[4];
            levels = _mm512_permutexvar_epi8(order, levels);
            for (int i = 0; i < item_size; i++)
                v[i] = _mm512_mask_blend_epi8(_mm512_movepi8_mask(levels),
                                              _mm512_permutex2var_epi8(parts[i][0], levels, parts[i][1]),
                                              _mm512_permutex2var_epi8(parts[i][2], levels, parts[i][3]));
            for (int i = 0; i + 1 < item_size; i += 2)
                pairs[i] = _mm512_unpacklo_epi8(v[i], v[i + 1]), pairs[i + 1] = _mm512_unpackhi_epi8(v[i], v[i + 1]);
            for (int i = 0; i < item_size; i++) {
                if (item_size == 2) v[i] = pairs[i];
                if (item_size == 4 && i % 2 == 0) v[i] = _mm512_unpacklo_epi16(pairs[i / 2], pairs[i / 2 + 2]);
                if (item_size == 4 && i % 2 == 1) v[i] = _mm512_unpackhi_epi16(pairs[i / 2], pairs[i / 2 + 2]);
                _mm512_storeu_si512(get_row(out, 0, y) + x * item_size + 64 * i, v[i]);
            }
        }
    }
}

AVX512 static void look_up_avx512(Image in, const char *table, int item_size, Image out) {
    if (item_size == 1) permute_plane(in, table, 1, out);
    else if (item_size == 2) permute_plane(in, table, 2, out);
    else permute_plane(in, table, 4, out);
}
#endif

/* Has specialized loops for an input column stride of 1 or -1 with a dense output. */
INLINE void look_up_items(Image in, const char *table, Size item_size, Image out) {
    if (out.column_stride != item_size || (in.column_stride != 1 && in.column_stride != -1))
        return look_up_plane(in, in.column_stride, table, item_size, out, out.column_stride);
#ifdef __x86_64__
    if (in.width >= 64 && HAS_AVX512) return look_up_avx512(in, table, item_size, out);
#endif
    if (in.column_stride == 1) look_up_plane(in, 1, table, item_size, out, item_size);
    else look_up_plane(in, -1, table, item_size, out, item_size);
}

/* `tables` has 256 items of `item_size` bytes for each channel. */
static void apply_lookup_tables(Image in, const char *tables, Size item_size, Image out) {
    for (Size channel = 0; channel < in.channels; channel++) {
        Image source = in, target = out;
        source.data = get_row(in, channel, 0), target.data = get_row(out, channel, 0);
        const char *table = tables + 256 * item_size * channel;
        if (item_size == 1) look_up_items(source, table, 1, target);
        else if (item_size == 2) look_up_items(source, table, 2, target);
        else if (item_size == 4) look_up_items(source, table, 4, target);
        else if (item_size == 8) look_up_plane(source, in.column_stride, table, 8, target, out.column_stride);
        else look_up_plane(source, in.column_stride, table, item_size, target, out.column_stride);
    }
}
