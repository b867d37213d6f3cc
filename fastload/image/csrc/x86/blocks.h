/* The inverse DCT of ../blocks.h in 16 bits, with a third of the instructions. A block uses 32 bytes of a vector. */

/* Runs one pass, and stores outputs 2i and 2i + 1 in `packed[i]`, saturated to 16 bits. */
TARGET INLINE void NAME(run_dct_pass)(const Vector *pairs, uint32_t weights[4][4], int shift, Vector *packed) {
    Vector v[8];
    for (int i = 0; i < 4; i++) {
        Vector even = ADD_PRODUCTS(SIMD(set1_epi32)(1 << (shift - 1)), pairs[0], SIMD(set1_epi32)(weights[i][0]));
        Vector odd = SIMD(madd_epi16)(pairs[1], SIMD(set1_epi32)(weights[i][1]));
        even = ADD_PRODUCTS(even, pairs[2], SIMD(set1_epi32)(weights[i][2]));
        odd = ADD_PRODUCTS(odd, pairs[3], SIMD(set1_epi32)(weights[i][3]));
        v[i] = SIMD(srai_epi32)(SIMD(add_epi32)(even, odd), shift),
        v[7 - i] = SIMD(srai_epi32)(SIMD(sub_epi32)(even, odd), shift);
    }
    for (int i = 0; i < 4; i++) packed[i] = SIMD(packs_epi32)(v[2 * i], v[2 * i + 1]);
}

/* Returns a nonzero vector unless every value is in [-`limit`, `limit`). `limit` is a power of two. */
TARGET INLINE Vector NAME(find_out_of_range)(const Vector *v, short limit) {
    Vector overflow_bits = {0};
    for (int i = 0; i < 4; i++) overflow_bits |= SIMD(add_epi16)(v[i], SIMD(set1_epi16)(limit));
    return overflow_bits & SIMD(set1_epi16)(-2 * limit);
}

/* Transposes the packed outputs of the first pass into the paired inputs of the second. */
TARGET INLINE void NAME(transpose_pairs)(const Vector *v, Vector *pairs) {
    typedef float Floats __attribute__((vector_size(VECTOR_BYTES)));
    Vector half[4];
    for (int i = 0; i < 4; i += 2) {
        half[i] = (Vector)SIMD(shuffle_ps)((Floats)v[i], (Floats)v[i + 1], 0x88);
        half[i + 1] = (Vector)SIMD(shuffle_ps)((Floats)v[i], (Floats)v[i + 1], 0xDD);
    }
    for (int i = 0; i < 2; i++)
        pairs[i] = EVEN_LANES(half[i], half[i + 2]), pairs[i + 2] = ODD_LANES(half[i], half[i + 2]);
}

/* Each 128-bit lane of `left` and `right` is a quarter of a block, transposed until `shuffle_mask` is applied. */
TARGET INLINE void NAME(write_blocks)(const Vector *v, Level *out, int out_step, Size stride) {
    static const Level indices[16] = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    Vector shuffle_mask = LOAD_LANES(indices, 0), sign_bits = SIMD(set1_epi8)(-128);
    Vector left = SIMD(shuffle_epi8)(SIMD(packs_epi16)(v[0], v[1]) ^ sign_bits, shuffle_mask);
    Vector right = SIMD(shuffle_epi8)(SIMD(packs_epi16)(v[2], v[3]) ^ sign_bits, shuffle_mask);
    Vector lines[2] = {SIMD(unpacklo_epi32)(left, right), SIMD(unpackhi_epi32)(left, right)};
    __asm__("" : "+m"(lines)); /* extracting the rows from memory keeps the vector units free */
    for (int y = 0; y < 8; y++)
        for (int i = 0; i < VECTOR_BYTES / 32; i++)
            memcpy(out + i * out_step + y * stride, (Level *)(lines + y / 2 % 2) + 32 * i + y / 4 * 16 + y % 2 * 8, 8);
}

TARGET static int NAME(to_levels)(int16_t *block, Size block_stride, int count, const int16_t *quantizers, Level *out,
                                  int out_step, Size stride) {
    Vector pairs[4], v[4], overflow = {0};
    uint32_t weights[4][4];
    compute_pair_weights(weights);
    for (int first = 0; first < count; first += VECTOR_BYTES / 32) {
        int16_t *first_block = block + first * block_stride;
        for (int i = 0; i < 4; i++) {
            Vector values = LOAD_LANE_PAIRS(first_block + 16 * i, block_stride),
                   scale = LOAD_LANE_PAIRS(quantizers + 16 * i, 0);
            for (int j = 0; j < VECTOR_BYTES / 32; j++)
                _mm256_storeu_si256((__m256i *)(first_block + j * block_stride) + i, _mm256_setzero_si256());
            pairs[i] = SIMD(mullo_epi16)(values, scale);
            overflow |= SIMD(mulhi_epi16)(values, scale) ^ SIMD(srai_epi16)(pairs[i], 15);
        }
        NAME(run_dct_pass)(pairs, weights, COLUMN_SHIFT, v);
        overflow |= NAME(find_out_of_range)(pairs, 16384) | NAME(find_out_of_range)(v, 16384);
        NAME(transpose_pairs)(v, pairs);
        NAME(run_dct_pass)(pairs, weights, ROW_SHIFT, v);
        overflow |= NAME(find_out_of_range)(v, 512);
        NAME(write_blocks)(v, out + first * out_step, out_step, stride);
    }
    long long overflow_bits = 0;
    for (int i = 0; i < VECTOR_BYTES / 8; i++) overflow_bits |= overflow[i];
    return !overflow_bits;
}
