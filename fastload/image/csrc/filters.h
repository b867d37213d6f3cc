/* Operations that blend each pixel with its neighbors. */
#pragma once

#include "layout.h"

/* Border pixels have no smoothed level, and are copied unchanged. */
VECTORIZED static int adjust_sharpness(Image in, Image out, const double *arguments) {
    float factor = arguments[0], bias = arguments[1];
    memcpy(out.data, in.data, in.channels * in.plane_stride);
    for (Size channel = 0; channel < in.channels; channel++) {
        for (Size y = 1; y < in.height - 1; y++) {
            const Level *restrict b = get_row(in, channel, y), *restrict a = b - in.row_stride,
                                  *restrict c = b + in.row_stride;
            Level *restrict target = get_row(out, channel, y);
            for (Size x = 1; x < in.width - 1; x++) {
                int window_sum = a[x - 1] + a[x] + a[x + 1] + b[x - 1] + b[x] + b[x + 1] + c[x - 1] + c[x] + c[x + 1];
                target[x] = enhance_level(smooth_level(window_sum, b[x]), b[x], factor, bias);
            }
        }
    }
    return STATUS_OK;
}

/* Moves the box down one row and writes that output row. `sums` holds each column's sum inside the box. */
VECTORIZED static void slide_box(const Level *above, const Level *last, const Level *below, Size width, BoxFilter box,
                                 unsigned *restrict sums, Level *restrict out) {
    for (Size x = 0; x < width; x++) {
        sums[x] += last[x] - above[x];
        out[x] = apply_box_filter(box, sums[x], above[x] + below[x]);
    }
}

/* Applies `box` vertically to a plane, replicating its first and last rows. */
static void run_box_pass(const Level *in, int height, Size width, BoxFilter box, unsigned *restrict sums, Level *out) {
    memset(sums, 0, width * sizeof *sums);
    for (int y = -box.radius - 1; y < box.radius; y++) {
        const Level *row = in + clamp(y, 0, height - 1) * width;
        for (Size x = 0; x < width; x++) sums[x] += row[x];
    }
    for (int y = 0; y < height; y++, out += width)
        slide_box(in + max_int(y - box.radius - 1, 0) * width, in + min_int(y + box.radius, height - 1) * width,
                  in + min_int(y + box.radius + 1, height - 1) * width, width, box, sums, out);
}

/* Blurs `in` into `out`, and overwrites `in`. Relies on BLUR_PASSES being odd. */
static void blur_vertically(Level *in, int height, Size width, float sigma, unsigned *sums, Level *out) {
    BoxFilter box = create_box_filter(sigma);
    for (int pass = 0; pass < BLUR_PASSES; pass++)
        run_box_pass(pass & 1 ? out : in, height, width, box, sums, pass & 1 ? in : out);
}

/* `arguments` holds the horizontal and the vertical standard deviation. */
static int apply_gaussian_blur(Image in, Image out, const double *arguments) {
    if (arguments[0] < 0 || arguments[1] < 0 || arguments[0] > 1e4 || arguments[1] > 1e4) return STATUS_BAD_ARGUMENTS;
    Size max_side = max_int(in.height, in.width);
    unsigned *sums = malloc(max_side * sizeof *sums + in.plane_stride);
    if (!sums) return STATUS_NO_MEMORY;
    Level *scratch = (Level *)(sums + max_side);
    for (Size channel = 0; channel < in.channels; channel++) {
        Level *plane = get_row(out, channel, 0);
        transpose_bytes(get_row(in, channel, 0), in.width, in.height, in.width, scratch, in.height);
        blur_vertically(scratch, in.width, in.height, arguments[0], sums, plane);
        transpose_bytes(plane, in.height, in.width, in.height, scratch, in.width);
        blur_vertically(scratch, in.height, in.width, arguments[1], sums, plane);
    }
    free(sums);
    return STATUS_OK;
}
