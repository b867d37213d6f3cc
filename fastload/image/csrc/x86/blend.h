/* One resize pass with x86's paired 16-bit multiply-add. Wider weights are split into a high and a low part. */

TARGET INLINE void NAME(add_two_taps)(const Level *first, const Level *second, const int16_t *split_weights,
                                      int part_count, Vector sums[2][4]) {
    Vector a, b, zero = {0};
    memcpy(&a, first, VECTOR_BYTES), memcpy(&b, second, VECTOR_BYTES);
    Vector interleaved[2] = {SIMD(unpacklo_epi8)(a, b), SIMD(unpackhi_epi8)(a, b)};
    for (int i = 0; i < 4; i++) {
        Vector pairs =
            i & 1 ? SIMD(unpackhi_epi8)(interleaved[i / 2], zero) : SIMD(unpacklo_epi8)(interleaved[i / 2], zero);
        for (int part = 0; part < part_count; part++) {
            int32_t weights;
            memcpy(&weights, split_weights + 2 * part, sizeof weights);
            sums[part][i] = ADD_PRODUCTS(sums[part][i], pairs, SIMD(set1_epi32)(weights));
        }
    }
}

TARGET INLINE void NAME(blend_line)(const Level *in, Size stride, Size length, const int16_t *split_weights, int count,
                                    int part_count, int low_bits, Level *out) {
    Vector half = SIMD(set1_epi32)(1 << (WEIGHT_BITS - 1 - low_bits));
    Vector low_shift = SIMD(set1_epi32)(low_bits), shift = SIMD(set1_epi32)(WEIGHT_BITS - low_bits);
    for (Size next = 0; next < length; next += VECTOR_BYTES) {
        /* The last vector overlaps the previous one. */
        Size offset = next + VECTOR_BYTES > length ? length - VECTOR_BYTES : next, tap = 0;
        Vector sums[2][4] = {{half, half, half, half}}, v[4];
        const Level *source = in + offset;
        for (; tap + 1 < count; tap += 2)
            NAME(add_two_taps)(source + tap * stride, source + (tap + 1) * stride, split_weights + 2 * tap, part_count,
                               sums);
        if (tap < count)
            NAME(add_two_taps)(source + tap * stride, source + tap * stride, split_weights + 2 * tap, part_count, sums);
        for (int i = 0; i < 4; i++) {
            if (part_count == 2) sums[0][i] = SIMD(add_epi32)(sums[0][i], SIMD(srav_epi32)(sums[1][i], low_shift));
            v[i] = SIMD(srav_epi32)(sums[0][i], shift);
        }
        Vector levels = SIMD(packus_epi16)(SIMD(packs_epi32)(v[0], v[1]), SIMD(packs_epi32)(v[2], v[3]));
        memcpy(out + offset, &levels, VECTOR_BYTES);
    }
}

TARGET INLINE void NAME(blend_in_parts)(const Level *in, Size stride, Size length, ResizePass pass, int part_count,
                                        Level *out) {
    for (Size line = 0; line < pass.taps.line_count; line++, out += length) {
        const int32_t *line_taps = pass.taps.values + line * pass.taps.pitch;
        const Level *top = in + (line_taps[0] - pass.first) * stride;
        const int16_t *split_weights = pass.split_weights + 2 * line * pass.taps.pitch;
        switch (line_taps[1]) { /* the most common tap counts have specialized, unrolled loops */
        case 2: NAME(blend_line)(top, stride, length, split_weights, 2, part_count, pass.low_bits, out); break;
        case 3: NAME(blend_line)(top, stride, length, split_weights, 3, part_count, pass.low_bits, out); break;
        case 4: NAME(blend_line)(top, stride, length, split_weights, 4, part_count, pass.low_bits, out); break;
        default: NAME(blend_line)(top, stride, length, split_weights, line_taps[1], part_count, pass.low_bits, out);
        }
    }
}

TARGET static void NAME(blend_lines)(const Level *in, Size stride, Size length, ResizePass pass, Level *out) {
    if (pass.has_low_parts) NAME(blend_in_parts)(in, stride, length, pass, 2, out);
    else NAME(blend_in_parts)(in, stride, length, pass, 1, out);
}
