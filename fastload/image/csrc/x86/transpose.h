/* Transposes one tile per 128-bit lane. The tiles are vertically adjacent, so each store writes a whole vector. */

TARGET INLINE void NAME(interleave_rows)(const Vector *in, Vector *out) {
    for (int i = 0; i < TILE_SIZE / 2; i++)
        out[2 * i] = SIMD(unpacklo_epi8)(in[i], in[TILE_SIZE / 2 + i]),
                out[2 * i + 1] = SIMD(unpackhi_epi8)(in[i], in[TILE_SIZE / 2 + i]);
}

TARGET static void NAME(transpose_bytes)(const Level *in, Size in_stride, Size rows, Size columns, Level *out,
                                         Size out_stride) {
    for (Size next_y = 0; next_y < rows; next_y += VECTOR_BYTES) {
        for (Size next_x = 0; next_x < columns; next_x += TILE_SIZE) {
            Size y = next_y + VECTOR_BYTES > rows ? rows - VECTOR_BYTES : next_y;
            Size x = next_x + TILE_SIZE > columns ? columns - TILE_SIZE : next_x;
            const Level *source = in + y * in_stride + x;
            Vector a[TILE_SIZE], b[TILE_SIZE];
            for (int i = 0; i < TILE_SIZE; i++) a[i] = LOAD_LANES(source + i * in_stride, TILE_SIZE * in_stride);
            NAME(interleave_rows)(a, b), NAME(interleave_rows)(b, a), NAME(interleave_rows)(a, b),
                NAME(interleave_rows)(b, a);
            for (int i = 0; i < TILE_SIZE; i++) memcpy(out + (x + i) * out_stride + y, a + i, VECTOR_BYTES);
        }
    }
}
