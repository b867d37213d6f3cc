/* Interprets the bytecode of one TensorPlan, and writes the result into its row of a batch tensor. */
#pragma once

/* kernel_source.py defines the OP_ constants. Each operation's `get_gpu_instruction` returns its operands. */

struct RowSpec { /* GpuProgramBuilder writes these fields in this order */
    i64 row, bytecode_offset;                /* `row` indexes the batch; the offset is into `bytecode` */
    i64 channels, height, width, item_bytes; /* shape and element size of the output row */
    i64 origin_offset, rows, columns, pitch; /* the input image, in `scratch` */
    i64 buffer_offsets[2], workspace_offset; /* into `scratch` */
};

INLINE void copy_item(const u8 *source, i64 source_index, u8 *target, i64 target_index, int item_bytes) {
    if (item_bytes == 4) ((u32 *)target)[target_index] = ((const u32 *)source)[source_index];
    else if (item_bytes == 2) ((u16 *)target)[target_index] = ((const u16 *)source)[source_index];
    else if (item_bytes == 8) ((u64 *)target)[target_index] = ((const u64 *)source)[source_index];
    else target[target_index] = source[source_index];
}

KERNEL(transform)(const RowSpec *specs, const double *bytecode, const u8 *data, u8 *scratch, u8 *batch) {
    const RowSpec &spec = specs[IMAGE_INDEX];
    SHARED ImageStatistics statistics;
    const int channels = spec.channels, height = spec.height, width = spec.width, item_bytes = spec.item_bytes;
    u8 *out = batch + spec.row * channels * height * width * item_bytes;
    Canvas canvas = {
        {(const u32 *)(scratch + spec.origin_offset), (int)spec.rows, (int)spec.columns, (int)spec.pitch, 1},
        (u32 *)(scratch + spec.buffer_offsets[0]),
        (u32 *)(scratch + spec.buffer_offsets[1]),
        (int *)(scratch + spec.workspace_offset)};
    const double *cursor = bytecode + spec.bytecode_offset;
    auto consume_operands = [&](int count) { return (cursor += count) - count; };
    for (int opcode; (opcode = (int)*consume_operands(1)) != OP_END;) {
        const double *operands = cursor;
        switch (opcode) {
        case OP_CROP:
            consume_operands(4);
            canvas.image.origin +=
                (int)operands[0] * canvas.image.row_stride + (int)operands[1] * canvas.image.column_stride;
            canvas.image.height = (int)operands[2], canvas.image.width = (int)operands[3];
            break;
        case OP_FLIP:
            consume_operands(3), transpose_image(canvas.image, operands[0], operands[1] < 0, operands[2] < 0);
            break;
        case OP_PAD:
            consume_operands(6), pad_image(canvas, (int)operands[0], (int)operands[1], (int)operands[2],
                                           (int)operands[3], (int)operands[4], (u32)operands[5]);
            break;
        case OP_RESIZE:
            consume_operands(4);
            for (int pass = 0; pass < 2; pass++) {
                bool is_vertical = pass != (int)operands[3];
                run_resize_pass(canvas, is_vertical, (int)operands[is_vertical ? 0 : 1], (int)operands[2]);
            }
            break;
        case OP_BLEND:
            consume_operands(4), run_blend_pass(canvas, operands[0], (int)operands[1],
                                                (const int *)(data + (i64)operands[3]), (int)operands[2]);
            break;
        case OP_AFFINE:
            consume_operands(10);
            if (operands[2] == (int)NEAREST)
                apply_affine_nearest(canvas, (int)operands[0], (int)operands[1], operands + 4, (u32)operands[3]);
            else
                apply_affine_interpolated(canvas, (int)operands[0], (int)operands[1], operands + 4, (int)operands[2],
                                          (u32)operands[3]);
            break;
        case OP_GREY:
            map_pixels(canvas, [](u32 pixel) { return pack_pixel(1, 1, 1) * get_pixel_luma(pixel); });
            break;
        case OP_BRIGHTNESS:
        case OP_CONTRAST: {
            int neutral = opcode == OP_CONTRAST ? compute_mean_luma(canvas.image, statistics) : 0;
            consume_operands(2),
                enhance_image(canvas, (float)operands[0], (float)operands[1], [&](u32) { return neutral; });
            break;
        }
        case OP_SATURATION:
            consume_operands(2), enhance_image(canvas, (float)operands[0], (float)operands[1],
                                               [](u32 pixel) { return get_pixel_luma(pixel); });
            break;
        case OP_SHARPNESS:
            consume_operands(2), adjust_sharpness(canvas, (float)operands[0], (float)operands[1]);
            break;
        case OP_HUE: {
            int shift = (int)*consume_operands(1);
            map_pixels(canvas, [&](u32 pixel) { return shift_hue(pixel, shift); });
            break;
        }
        case OP_LOOK_UP:
            apply_lookup_tables(canvas, data + (i64)*consume_operands(1));
            break;
        case OP_AUTOCONTRAST:
        case OP_EQUALIZE: {
            bool uses_integers = opcode == OP_AUTOCONTRAST && *consume_operands(1) != 0;
            remap_by_histogram(canvas, opcode == OP_EQUALIZE, uses_integers, statistics);
            break;
        }
        case OP_GAUSSIAN_BLUR:
            consume_operands(2);
            for (int pass = 0; pass < 2 * BLUR_PASSES; pass++)
                run_box_pass(canvas, pass >= BLUR_PASSES, create_box_filter((float)operands[pass / BLUR_PASSES]));
            break;
        case OP_STORE: {
            const u8 *tables = data + (i64)*consume_operands(1);
            PARALLEL_FOR(i, height * width) {
                u32 pixel = canvas.image.get_pixel(i / width, i % width);
                for (int channel = 0; channel < channels; channel++)
                    copy_item(tables, 256 * channel + get_level(pixel, channel), out, (i64)channel * height * width + i,
                              item_bytes);
            }
            break;
        }
        case OP_ERASE: {
            consume_operands(7);
            const u8 *values = data + (i64)operands[0];
            const int first_channel = (int)operands[1], top = (int)operands[2], left = (int)operands[3],
                      rows = (int)operands[5], columns = (int)operands[6];
            BARRIER; /* overwrites values that OP_STORE wrote */
            PARALLEL_FOR(i, (int)operands[4] * rows * columns) {
                i64 line = (i64)(first_channel + i / columns / rows) * height + top + i / columns % rows;
                copy_item(values, i, out, line * width + left + i % columns, item_bytes);
            }
            break;
        }
        }
    }
}
