/* Affine transforms, which also implement rotation and nearest-neighbor resizing. */
#pragma once

#include "image.h"

enum { SPAN_PIXELS = 64 }; /* pixels per call of interpolate_span */

/* Computes each output row's offsets into a plane (-1 if out of bounds) once, and reuses them for every channel. */
VECTORIZED static int apply_affine_nearest(Image in, const double *matrix, const double *fill, Image out) {
    int *offsets = malloc((2 * out.width + out.height) * sizeof *offsets), x_steps[3], y_steps[3];
    if (!offsets) return STATUS_NO_MEMORY;
    int *columns = offsets + out.width, *rows = columns + out.width, is_rotated = matrix[1] || matrix[3];
    const int width = in.width, height = in.height, count = out.width;
    compute_fixed_steps(matrix, x_steps), compute_fixed_steps(matrix + 3, y_steps);
    compute_nearest_indices(matrix[0], matrix[2], width, out.width, columns);
    compute_nearest_indices(matrix[4], matrix[5], height, out.height, rows);
    for (int y = 0; y < out.height; y++) {
        for (int x = 0; x < count; x++) {
            int column = is_rotated ? map_coordinate_fixed(x_steps, x, y) : columns[x],
                row = is_rotated ? map_coordinate_fixed(y_steps, x, y) : rows[y];
            int is_inside = ((unsigned)column < (unsigned)width) & ((unsigned)row < (unsigned)height);
            offsets[x] = is_inside ? row * width + column : -1;
        }
        for (Size channel = 0; channel < in.channels; channel++) {
            const Level *source = get_row(in, channel, 0), fill_level = fill[channel];
            Level *restrict target = get_row(out, channel, y);
            for (int x = 0; x < count; x++) target[x] = offsets[x] < 0 ? fill_level : source[offsets[x]];
        }
    }
    free(offsets);
    return STATUS_OK;
}

enum { MARGIN = 2 }; /* pixels that the bicubic filter reads beyond the image */

/* Returns a copy of `in` with its edges replicated, so a pixel's neighbors in a row are always 4 consecutive bytes. */
static Image pad_with_edges(Image in) {
    Image out = allocate_image(in.channels, in.height + 2 * MARGIN, in.width + 2 * MARGIN);
    for (Size channel = 0; out.data && channel < in.channels; channel++) {
        for (int y = 0; y < out.height; y++) {
            const Level *source = get_row(in, channel, clamp(y - MARGIN, 0, in.height - 1));
            Level *target = get_row(out, channel, y);
            memset(target, source[0], MARGIN);
            memcpy(target + MARGIN, source, in.width);
            memset(target + MARGIN + in.width, source[in.width - 1], MARGIN);
        }
    }
    return out;
}

INLINE double get_byte(uint32_t word, int n) {
    return (int)(word >> 8 * (__BYTE_ORDER__ == __ORDER_BIG_ENDIAN__ ? 3 - n : n) & 255);
}

INLINE double interpolate_cubic_word(uint32_t word, double t) {
    return interpolate_cubic(get_byte(word, 0), get_byte(word, 1), get_byte(word, 2), get_byte(word, 3), t);
}

INLINE double interpolate_linear_word(uint32_t word, double t) {
    return interpolate_linear(get_byte(word, 1), get_byte(word, 2), t);
}

VECTORIZED static void interpolate_span(Image padded, const double *matrix, int filter, const double *fill, Image out,
                                        int y, int left) {
    const int count = min_int(SPAN_PIXELS, out.width - left), pitch = padded.row_stride;
    const double width = padded.width - 2 * MARGIN, height = padded.height - 2 * MARGIN;
    const int first_row = filter == BICUBIC ? 0 : 1;
    double x_fractions[SPAN_PIXELS], y_fractions[SPAN_PIXELS];
    int offsets[SPAN_PIXELS], levels[SPAN_PIXELS];
    uint32_t words[4][SPAN_PIXELS];
    for (int i = 0; i < count; i++) {
        double source_x = map_coordinate(matrix, left + i, y), source_y = map_coordinate(matrix + 3, left + i, y);
        int is_inside = (source_x >= 0) & (source_x < width) & (source_y >= 0) & (source_y < height);
        double column = floor(source_x - 0.5), row = floor(source_y - 0.5);
        x_fractions[i] = source_x - 0.5 - column, y_fractions[i] = source_y - 0.5 - row;
        offsets[i] = is_inside ? ((int)row + MARGIN - 1) * pitch + (int)column + MARGIN - 1 : -1;
    }
    for (Size channel = 0; channel < out.channels; channel++) {
        for (int row = first_row; row < 4 - first_row; row++)
            for (int i = 0; i < count; i++)
                memcpy(&words[row][i], get_row(padded, channel, row) + max_int(offsets[i], 0), 4);
        if (filter == BICUBIC) {
            for (int i = 0; i < count; i++)
                levels[i] = truncate_level(interpolate_cubic(interpolate_cubic_word(words[0][i], x_fractions[i]),
                                                             interpolate_cubic_word(words[1][i], x_fractions[i]),
                                                             interpolate_cubic_word(words[2][i], x_fractions[i]),
                                                             interpolate_cubic_word(words[3][i], x_fractions[i]),
                                                             y_fractions[i]));
        } else {
            for (int i = 0; i < count; i++)
                levels[i] = truncate_level(interpolate_linear(interpolate_linear_word(words[1][i], x_fractions[i]),
                                                              interpolate_linear_word(words[2][i], x_fractions[i]),
                                                              y_fractions[i]));
        }
        Level *restrict target = get_row(out, channel, y) + left, fill_level = fill[channel];
        for (int i = 0; i < count; i++) target[i] = offsets[i] < 0 ? fill_level : levels[i];
    }
}

/* `arguments` holds the 2 x 3 matrix, the filter, and a fill level for each channel. */
static int apply_affine(Image in, Image out, const double *arguments) {
    const double *matrix = arguments, *fill = arguments + 7;
    int filter = arguments[6];
    for (const double *row = matrix; row < matrix + 6; row += 3)
        if (fabs(row[0]) * out.width + fabs(row[1]) * out.height + fabs(row[2]) >= 32767) return STATUS_BAD_ARGUMENTS;
    for (Size channel = 0; channel < in.channels; channel++)
        if (fill[channel] < 0 || fill[channel] > 255) return STATUS_BAD_ARGUMENTS;
    if (filter == NEAREST) return apply_affine_nearest(in, matrix, fill, out);
    Image padded = pad_with_edges(in);
    if (!padded.data) return STATUS_NO_MEMORY;
    for (int y = 0; y < out.height; y++)
        for (int left = 0; left < out.width; left += SPAN_PIXELS)
            interpolate_span(padded, matrix, filter, fill, out, y, left);
    free(padded.data);
    return STATUS_OK;
}
