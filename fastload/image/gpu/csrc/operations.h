/* The operations of an ImagePlan, applied to a Canvas. Their arithmetic is in ops/arithmetic.h. */
#pragma once

enum { CONSTANT, EDGE, REFLECT, SYMMETRIC }; /* same order as PADDING_MODES in ops/geometry.py */
enum { SUM_PARTS = 256, HISTOGRAM_PARTS = 8 };

struct ImageStatistics { /* atomics are not allowed, so each work item accumulates its own part of the image */
    u64 sums[SUM_PARTS];
    u32 counts[3][HISTOGRAM_PARTS][256];
    u8 tables[3][256];
    int mean;
};

/* Geometry */

INLINE void transpose_image(StridedImage &image, bool swaps_axes, bool flips_vertically, bool flips_horizontally) {
    if (swaps_axes) image = {image.origin, image.width, image.height, image.column_stride, image.row_stride};
    if (flips_vertically) image.origin += (image.height - 1) * image.row_stride, image.row_stride = -image.row_stride;
    if (flips_horizontally)
        image.origin += (image.width - 1) * image.column_stride, image.column_stride = -image.column_stride;
}

INLINE void pad_image(Canvas &canvas, int left, int top, int right, int bottom, int mode, u32 fill) {
    const StridedImage in = canvas.image;
    /* A reflected margin is narrower than the image. */
    auto reflect_index = [&](int index, int length) {
        int repeats_edge = mode == SYMMETRIC;
        return mode == EDGE      ? index
               : index < 0       ? -index - repeats_edge
               : index >= length ? 2 * length - 2 + repeats_edge - index
                                 : index;
    };
    render_image(canvas, top + in.height + bottom, left + in.width + right, [&](int y, int x) {
        if (mode == CONSTANT && !in.contains(y - top, x - left)) return fill;
        return in.get_clamped_pixel(reflect_index(y - top, in.height), reflect_index(x - left, in.width));
    });
}

/* `all_taps` has `pitch` integers per output line: the index of its first tap, its tap count, and the weights. */
INLINE void run_blend_pass(Canvas &canvas, bool is_vertical, int output_size, const int *all_taps, int pitch) {
    const StridedImage in = canvas.image;
    const int stride = is_vertical ? in.row_stride : in.column_stride;
    render_image(
        canvas, is_vertical ? output_size : in.height, is_vertical ? in.width : output_size, [&](int y, int x) {
            const int *taps = all_taps + (is_vertical ? y : x) * pitch, count = taps[1];
            const u32 *first = in.origin + (is_vertical ? x * in.column_stride : y * in.row_stride) + taps[0] * stride;
            int r = 0, g = 0, b = 0;
            for (int tap = 0; tap < count; tap++) {
                u32 pixel = first[tap * stride];
                int weight = taps[2 + tap];
                r += get_level(pixel, 0) * weight, g += get_level(pixel, 1) * weight, b += get_level(pixel, 2) * weight;
            }
            return pack_pixel(round_weighted_sum(r), round_weighted_sum(g), round_weighted_sum(b));
        });
}

INLINE void compute_taps(Axis axis, int filter, int line, int *taps) {
    const double center = get_center(axis, line);
    const int first = get_first_tap(axis, center), end = get_end_tap(axis, center);
    auto get_weight = [&](int tap) { return evaluate_polynomial_filter(get_tap_distance(axis, center, tap), filter); };
    double total = 0;
    for (int tap = first; tap < end; tap++) total += get_weight(tap);
    for (int tap = first; tap < end; tap++)
        taps[2 + tap - first] = quantize_weight(get_weight(tap) / total, WEIGHT_BITS);
    taps[0] = first, taps[1] = end - first;
}

INLINE void run_resize_pass(Canvas &canvas, bool is_vertical, int output_size, int filter) {
    const int input_size = is_vertical ? canvas.image.height : canvas.image.width;
    if (input_size == output_size) return;
    const Axis axis = create_axis(input_size, 0, input_size, output_size, filter);
    const int pitch = get_max_tap_count(axis) + 2;
    PARALLEL_FOR(line, output_size) compute_taps(axis, filter, line, canvas.spare + line * pitch);
    BARRIER;
    run_blend_pass(canvas, is_vertical, output_size, canvas.spare, pitch);
}

INLINE void apply_affine_nearest(Canvas &canvas, int height, int width, const double *matrix, u32 fill) {
    const StridedImage in = canvas.image;
    const bool is_rotated = matrix[1] || matrix[3];
    int *columns = canvas.spare, *rows = columns + width, x_steps[3] = {}, y_steps[3] = {};
    if (is_rotated) {
        compute_fixed_steps(matrix, x_steps), compute_fixed_steps(matrix + 3, y_steps);
    } else {
        PARALLEL_FOR(is_vertical, 2) {
            if (is_vertical) compute_nearest_indices(matrix[4], matrix[5], in.height, height, rows);
            else compute_nearest_indices(matrix[0], matrix[2], in.width, width, columns);
        }
        BARRIER;
    }
    render_image(canvas, height, width, [&](int y, int x) {
        int row = is_rotated ? map_coordinate_fixed(y_steps, x, y) : rows[y],
            column = is_rotated ? map_coordinate_fixed(x_steps, x, y) : columns[x];
        return in.contains(row, column) ? in.get_pixel(row, column) : fill;
    });
}

INLINE void apply_affine_interpolated(Canvas &canvas, int height, int width, const double *matrix, int filter,
                                      u32 fill) {
    const StridedImage in = canvas.image;
    render_image(canvas, height, width, [&](int y, int x) {
        const double source_x = map_coordinate(matrix, x, y), source_y = map_coordinate(matrix + 3, x, y);
        if (!(source_x >= 0 && source_x < in.width && source_y >= 0 && source_y < in.height)) return fill;
        const int column = (int)floor(source_x - 0.5), row = (int)floor(source_y - 0.5);
        const double x_fraction = source_x - 0.5 - column, y_fraction = source_y - 0.5 - row;
        u32 pixel = 0;
        for (int channel = 0; channel < 3; channel++) {
            auto interpolate_row = [&](int dy) {
                auto get_neighbor = [&](int dx) -> double {
                    return get_level(in.get_clamped_pixel(row + dy, column + dx), channel);
                };
                return filter == BICUBIC ? interpolate_cubic(get_neighbor(-1), get_neighbor(0), get_neighbor(1),
                                                             get_neighbor(2), x_fraction)
                                         : interpolate_linear(get_neighbor(0), get_neighbor(1), x_fraction);
            };
            double value = filter == BICUBIC ? interpolate_cubic(interpolate_row(-1), interpolate_row(0),
                                                                 interpolate_row(1), interpolate_row(2), y_fraction)
                                             : interpolate_linear(interpolate_row(0), interpolate_row(1), y_fraction);
            pixel |= truncate_level(value) << 8 * channel;
        }
        return pixel;
    });
}

/* Color */

template <class NeutralFn> INLINE void enhance_image(Canvas &canvas, float factor, float bias, NeutralFn get_neutral) {
    map_pixels(canvas, [&](u32 pixel) {
        return map_channels(
            [&](int channel) { return enhance_level(get_neutral(pixel), get_level(pixel, channel), factor, bias); });
    });
}

INLINE int compute_mean_luma(const StridedImage &in, ImageStatistics &statistics) {
    PARALLEL_FOR(part, SUM_PARTS) {
        u64 sum = 0;
        for (int i = part; i < in.height * in.width; i += SUM_PARTS)
            sum += get_pixel_luma(in.get_pixel(i / in.width, i % in.width));
        statistics.sums[part] = sum;
    }
    BARRIER;
    PARALLEL_FOR(unused, 1) {
        u64 sum = 0;
        for (int part = 0; part < SUM_PARTS; part++) sum += statistics.sums[part];
        statistics.mean = compute_mean_level(sum, in.height * in.width);
    }
    BARRIER;
    return statistics.mean;
}

INLINE u32 shift_hue(u32 pixel, int shift) {
    int hue, saturation, value, r, g, b;
    rgb_to_hsv(get_level(pixel, 0), get_level(pixel, 1), get_level(pixel, 2), &hue, &saturation, &value);
    hsv_to_rgb((hue + shift) & 255, saturation, value, &r, &g, &b);
    return pack_pixel(r, g, b);
}

/* `tables` has 256 levels for each of the three channels. */
INLINE void apply_lookup_tables(Canvas &canvas, const u8 *tables) {
    map_pixels(canvas, [&](u32 pixel) {
        return map_channels([&](int channel) { return tables[256 * channel + get_level(pixel, channel)]; });
    });
}

INLINE void remap_by_histogram(Canvas &canvas, bool should_equalize, bool uses_integers, ImageStatistics &statistics) {
    const StridedImage in = canvas.image;
    PARALLEL_FOR(i, 3 * HISTOGRAM_PARTS) {
        const int channel = i % 3, part = i / 3;
        u32 *counts = statistics.counts[channel][part];
        for (int value = 0; value < 256; value++) counts[value] = 0;
        for (int y = part; y < in.height; y += HISTOGRAM_PARTS)
            for (int x = 0; x < in.width; x++) counts[get_level(in.get_pixel(y, x), channel)]++;
    }
    BARRIER;
    PARALLEL_FOR(i, 3 * 256)
        for (int part = 1; part < HISTOGRAM_PARTS; part++)
            statistics.counts[i >> 8][0][i & 255] += statistics.counts[i >> 8][part][i & 255];
    BARRIER;
    PARALLEL_FOR(channel, 3) {
        if (should_equalize) build_equalize_table(statistics.counts[channel][0], statistics.tables[channel]);
        else build_autocontrast_table(statistics.counts[channel][0], uses_integers, statistics.tables[channel]);
    }
    BARRIER;
    apply_lookup_tables(canvas, (const u8 *)statistics.tables);
}

/* Filters */

/* Border pixels have no smoothed level, and are copied unchanged. */
INLINE void adjust_sharpness(Canvas &canvas, float factor, float bias) {
    const StridedImage in = canvas.image;
    render_image(canvas, in.height, in.width, [&](int y, int x) {
        if (!in.contains(y - 1, x - 1) || !in.contains(y + 1, x + 1)) return in.get_pixel(y, x);
        return map_channels([&](int channel) {
            int window_sum = 0, center = get_level(in.get_pixel(y, x), channel);
            for (int i = 0; i < 9; i++) window_sum += get_level(in.get_pixel(y + i / 3 - 1, x + i % 3 - 1), channel);
            return enhance_level(smooth_level(window_sum, center), center, factor, bias);
        });
    });
}

/* Each work item slides the box over a segment of `box.radius` pixels, so the cost is independent of the radius. */
INLINE void run_box_pass(Canvas &canvas, bool is_vertical, BoxFilter box) {
    const StridedImage in = canvas.image;
    const int length = is_vertical ? in.height : in.width, segment_length = max_int(box.radius, 1),
              segment_count = (length - 1) / segment_length + 1;
    const int columns = is_vertical ? in.width : segment_count;
    PARALLEL_FOR(i, (is_vertical ? segment_count : in.height) * columns) {
        const int line = is_vertical ? i % columns : i / columns,
                  start = segment_length * (is_vertical ? i / columns : i % columns);
        auto get_line_pixel = [&](int index) {
            return is_vertical ? in.get_clamped_pixel(index, line) : in.get_clamped_pixel(line, index);
        };
        u32 sums[3] = {};
        for (int index = start - box.radius - 1; index < start + box.radius; index++)
            for (int channel = 0; channel < 3; channel++) sums[channel] += get_level(get_line_pixel(index), channel);
        for (int index = start; index < min_int(start + segment_length, length); index++) {
            const u32 before = get_line_pixel(index - box.radius - 1), last = get_line_pixel(index + box.radius),
                      after = get_line_pixel(index + box.radius + 1);
            canvas.back_buffer[is_vertical ? index * in.width + line : line * in.width + index] =
                map_channels([&](int channel) {
                    sums[channel] += get_level(last, channel) - get_level(before, channel);
                    return apply_box_filter(box, sums[channel], get_level(before, channel) + get_level(after, channel));
                });
        }
    }
    swap_buffers(canvas, in.height, in.width);
}
