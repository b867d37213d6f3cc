/* Color operations, which do not move pixels. */
#pragma once

#include "layout.h"
#include "look_up.h"

VECTORIZED static int convert_to_gray(Image in, Image out, const double *arguments) {
    const Level *restrict r = in.data, *restrict g = r + in.plane_stride, *restrict b = g + in.plane_stride;
    Level *restrict levels = out.data;
    for (Size i = 0; i < in.plane_stride; i++) levels[i] = compute_luma(r[i], g[i], b[i]);
    return STATUS_OK;
}

/* For every enhancer, `arguments` holds the `factor` and `bias` of enhance_level. */
INLINE void enhance_levels(const Level *restrict in, Size count, int neutral, const double *arguments,
                           Level *restrict out) {
    float factor = arguments[0], bias = arguments[1];
    for (Size i = 0; i < count; i++) out[i] = enhance_level(neutral, in[i], factor, bias);
}

VECTORIZED static int adjust_brightness(Image in, Image out, const double *arguments) {
    enhance_levels(in.data, in.channels * in.plane_stride, 0, arguments, out.data);
    return STATUS_OK;
}

VECTORIZED static int adjust_contrast(Image in, Image out, const double *arguments) {
    if (in.channels == 3) convert_to_gray(in, out, NULL);
    const Level *levels = in.channels == 3 ? out.data : in.data;
    unsigned long long sum = 0;
    for (Size y = 0; y < in.height; y++, levels += in.width) {
        unsigned row_sum = 0;
        for (Size x = 0; x < in.width; x++) row_sum += levels[x];
        sum += row_sum;
    }
    enhance_levels(in.data, in.channels * in.plane_stride, compute_mean_level(sum, in.plane_stride), arguments,
                   out.data);
    return STATUS_OK;
}

VECTORIZED static int adjust_saturation(Image in, Image out, const double *arguments) {
    Image neutral = allocate_image(1, in.height, in.width);
    if (!neutral.data) return STATUS_NO_MEMORY;
    convert_to_gray(in, neutral, NULL);
    float factor = arguments[0], bias = arguments[1];
    for (Size channel = 0; channel < 3; channel++) {
        const Level *restrict source = get_row(in, channel, 0), *restrict gray_levels = neutral.data;
        Level *restrict target = get_row(out, channel, 0);
        for (Size i = 0; i < in.plane_stride; i++) target[i] = enhance_level(gray_levels[i], source[i], factor, bias);
    }
    free(neutral.data);
    return STATUS_OK;
}

/* Runs separate loops over chunks of pixels: a single loop that mixed bytes and doubles would spill registers. */
VECTORIZED static int adjust_hue(Image in, Image out, const double *arguments) {
    enum { CHUNK_PIXELS = 256 };
    int shift = arguments[0], rgb[3][CHUNK_PIXELS], hsv[3][CHUNK_PIXELS];
    for (Size start = 0; start < in.plane_stride; start += CHUNK_PIXELS) {
        int count = in.plane_stride - start < CHUNK_PIXELS ? in.plane_stride - start : CHUNK_PIXELS;
        for (int c = 0; c < 3; c++)
            for (int i = 0; i < count; i++) rgb[c][i] = in.data[c * in.plane_stride + start + i];
        for (int i = 0; i < count; i++) rgb_to_hsv(rgb[0][i], rgb[1][i], rgb[2][i], &hsv[0][i], &hsv[1][i], &hsv[2][i]);
        for (int i = 0; i < count; i++)
            hsv_to_rgb((hsv[0][i] + shift) & 255, hsv[1][i], hsv[2][i], &rgb[0][i], &rgb[1][i], &rgb[2][i]);
        for (int c = 0; c < 3; c++)
            for (int i = 0; i < count; i++) out.data[c * in.plane_stride + start + i] = rgb[c][i];
    }
    return STATUS_OK;
}

static int remap_by_histogram(Image in, Image out, int should_equalize, int uses_integers) {
    Level tables[3][256];
    for (Size channel = 0; channel < in.channels; channel++) {
        unsigned counts[4][256] = {0}; /* four histograms, so that repeated levels do not form one dependency chain */
        const Level *levels = get_row(in, channel, 0);
        for (Size i = 0; i < in.plane_stride; i++) counts[i & 3][levels[i]]++;
        for (int level = 0; level < 256; level++)
            counts[0][level] += counts[1][level] + counts[2][level] + counts[3][level];
        if (should_equalize) build_equalize_table(counts[0], tables[channel]);
        else build_autocontrast_table(counts[0], uses_integers, tables[channel]);
    }
    apply_lookup_tables(in, (const char *)tables, 1, out);
    return STATUS_OK;
}

static int apply_autocontrast(Image in, Image out, const double *arguments) {
    return remap_by_histogram(in, out, 0, arguments[0] != 0);
}

static int equalize_histogram(Image in, Image out, const double *arguments) {
    return remap_by_histogram(in, out, 1, 0);
}
