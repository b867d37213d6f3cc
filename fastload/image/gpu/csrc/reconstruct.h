/* Converts a JPEG's coefficients to the pixels of its crop. */
#pragma once

/* Applies the inverse DCT. Each block's 64 levels overwrite the first half of its coefficients. */
KERNEL(samples)(const Jpeg *jpegs, u8 *scratch, int *flags) {
    const Jpeg &jpeg = jpegs[IMAGE_INDEX];
    PARALLEL_FOR(block_index, count_crop_blocks(jpeg)) {
        BlockRow *block = (BlockRow *)(scratch + jpeg.blocks_offset) + 8 * (i64)block_index;
        int v[64];
        bool is_in_range = true; /* false for values that overflow libjpeg's arithmetic, which no valid image has */
        for (int y = 0; y < 8; y++) {
            BlockRow row = block[y];
            for (int x = 0; x < 8; x++) v[8 * y + x] = row.values[x];
        }
        for (int x = 0; x < 8; x++) apply_inverse_dct(v + x, 8, COLUMN_SHIFT);
        for (int i = 0; i < 64; i++)
            if (!fits_in_bits(v[i], 15)) v[i] = 0, is_in_range = false;
        for (int y = 0; y < 8; y++) apply_inverse_dct(v + 8 * y, 1, ROW_SHIFT);
        for (int i = 0; i < 64; i++) is_in_range &= fits_in_bits(v[i], 10), v[i] = clamp(v[i] + 128, 0, 255);
        for (int y = 0; y < 4; y++) {
            BlockRow levels;
            for (int x = 0; x < 8; x++) levels.values[x] = v[16 * y + 2 * x] | v[16 * y + 2 * x + 1] << 8;
            block[y] = levels;
        }
        if (!is_in_range) flags[IMAGE_INDEX] = 1;
    }
}

/* Upsamples chroma as libjpeg does, and converts to RGB. */
KERNEL(colour)(const Jpeg *jpegs, u8 *scratch) {
    const Jpeg &jpeg = jpegs[IMAGE_INDEX];
    const int x_shift = jpeg.h_sampling - 1, y_shift = jpeg.v_sampling - 1,
              luma_blocks = jpeg.h_sampling * jpeg.v_sampling, blocks_per_mcu = get_blocks_per_mcu(jpeg);
    const int top = jpeg.top, left = jpeg.left, rows = jpeg.rows, columns = jpeg.columns, height = jpeg.height,
              width = jpeg.width;
    const int mcu_top = jpeg.mcu_top, mcu_left = jpeg.mcu_left, mcu_columns = jpeg.mcu_columns;
    /* Libjpeg replicates the chroma of a narrow image. */
    const bool is_gray = jpeg.components == 1, is_interpolated = x_shift ? width > 4 : y_shift;
    const u8 *blocks = scratch + jpeg.blocks_offset;
    u32 *pixels = (u32 *)(scratch + jpeg.pixels_offset);
    auto get_sample = [&](int mcu_y, int mcu_x, int block, int y, int x) -> int {
        return blocks[(((mcu_y - mcu_top) * mcu_columns + mcu_x - mcu_left) * blocks_per_mcu + block) * 128 +
                      (y & 7) * 8 + (x & 7)];
    };
    PARALLEL_FOR(i, rows * columns) {
        const int y = top + i / columns, x = left + i % columns;
        const int luma = get_sample(y >> (3 + y_shift), x >> (3 + x_shift),
                                    ((y >> 3 & y_shift) << x_shift) + (x >> 3 & x_shift), y, x);
        const int near_y = y >> y_shift,
                  far_y = clamp(near_y + (y & 1 ? y_shift : -y_shift), 0, (height - 1) >> y_shift);
        const int near_x = x >> x_shift,
                  far_x = clamp(near_x + (x & 1 ? x_shift : -x_shift), 0, (width - 1) >> x_shift);
        auto upsample_chroma = [&](int block) {
            auto get_chroma = [&](int row, int column) {
                return get_sample(row >> 3, column >> 3, block, row, column);
            };
            auto blend_rows = [&](int column) {
                return upsample_chroma_vertical(get_chroma(near_y, column), get_chroma(far_y, column));
            };
            if (!is_interpolated) return get_chroma(near_y, near_x);
            return x_shift ? upsample_chroma_horizontal(blend_rows(near_x), blend_rows(far_x), x & 1, y_shift)
                           : (blend_rows(x) + 1 + (y & 1)) >> 2;
        };
        const int cb = is_gray ? 128 : upsample_chroma(luma_blocks),
                  cr = is_gray ? 128 : upsample_chroma(luma_blocks + 1);
        pixels[i] = pack_pixel(compute_red(luma, cr), compute_green(luma, cb, cr), compute_blue(luma, cb));
    }
}
