/* Blur that is bit-identical to torch's float convolution after rounding.
 *
 * torch sums the products of a 2D kernel sequentially. Two 1D passes are much faster, and differ from that sum by a
 * bounded error. Only sums within that bound of a rounding tie are recomputed in torch's order.
 */
#pragma once

#include "image.h"

enum { CHUNK_FLOATS = 32 }; /* sums computed per iteration */

typedef struct {
    const float *values;
    int count;
} Weights;

/* Checks that `weights` fit in `length`, are odd in count, are non-negative and sum to 1, so every sum is below 256. */
static int are_valid_weights(Weights weights, Size length) {
    double total = 0;
    for (int i = 0; i < weights.count; i++) total += weights.values[i] >= 0 ? weights.values[i] : NAN;
    return weights.count % 2 && weights.count / 2 < length && fabs(total - 1) < 1e-4;
}

/* Counts the weights at each end that are too small to affect the 1D passes. Such tiny floats can be very slow. */
static int count_negligible_weights(Weights weights) {
    int count = 0;
    while (weights.values[count] < 0x1p-30 && weights.values[weights.count - 1 - count] < 0x1p-30) count++;
    return count;
}

/* Returns the maximum difference between the separable sum and torch's. Below 256, the error of one addition is at
 * most `max_rounding_error`, and at most the term added.
 */
static float compute_error_bound(Weights horizontal, Weights vertical) {
    double max_rounding_error = 0x1p-17, total = (3 * (horizontal.count + vertical.count) + 8) * max_rounding_error;
    for (int y = 0; y < vertical.count; y++) {
        for (int x = 0; x < horizontal.count; x++) {
            double max_term = 256.0 * vertical.values[y] * horizontal.values[x];
            total += max_term < max_rounding_error ? max_term : max_rounding_error;
        }
    }
    return total;
}

/* Reads and writes whole chunks, so it accesses up to CHUNK_FLOATS elements past `length`. */
INLINE void compute_weighted_sums(const float *in, Size stride, Weights weights, int skip_count, Size length,
                                  float *out) {
    typedef float Floats __attribute__((vector_size(CHUNK_FLOATS)));
    for (Size x = 0; x < length; x += CHUNK_FLOATS) {
        Floats sums[4] = {0}, values;
        for (int tap = skip_count; tap < weights.count - skip_count; tap++) {
            for (int i = 0; i < 4; i++) {
                memcpy(&values, in + tap * stride + x + i * CHUNK_FLOATS / 4, sizeof values);
                sums[i] += values * weights.values[tap];
            }
        }
        for (int i = 0; i < 4; i++) memcpy(out + x + i * CHUNK_FLOATS / 4, sums + i, sizeof values);
    }
}

INLINE int convolve_in_torch_order(const float *in, Size stride, Weights horizontal, Weights vertical) {
    float sum = 0;
    for (int y = 0; y < vertical.count; y++)
        for (int x = 0; x < horizontal.count; x++)
            sum = fmaf(in[y * stride + x], vertical.values[y] * horizontal.values[x], sum);
    return (int)nearbyintf(sum);
}

/* Converts a plane to floats, with margins reflected about its border pixels. */
INLINE void pad_with_reflection(const Level *in, Size height, Size width, int y_margin, int x_margin,
                                float *restrict out, Size stride) {
    for (Size y = -y_margin; y < height + y_margin; y++, out += stride) {
        const Level *restrict row = in + (y < 0 ? -y : y < height ? y : 2 * height - 2 - y) * width;
        for (Size x = 0; x < width; x++) out[x_margin + x] = row[x];
        for (int x = 1; x <= x_margin; x++)
            out[x_margin - x] = row[x], out[x_margin + width - 1 + x] = row[width - 1 - x];
    }
}

INLINE void round_row(const float *restrict sums, Size width, float limit, Level *restrict out,
                      Level *restrict is_near_tie) {
    for (Size x = 0; x < width; x++) {
        int level = (int)(sums[x] + 0.5f);
        out[x] = level, is_near_tie[x] = fabsf(sums[x] - level) > limit;
    }
}

/* `in` and `out` are contiguous and have the same shape. */
VECTORIZED static int convolve_image(Image in, Weights horizontal, Weights vertical, Image out) {
    if (!are_valid_weights(horizontal, in.width) || !are_valid_weights(vertical, in.height))
        return STATUS_BAD_ARGUMENTS;
    Size padded_width = in.width + horizontal.count - 1, stride = padded_width + CHUNK_FLOATS,
         rows = in.height + vertical.count - 1;
    float *padded = calloc((rows + 3) * stride, sizeof(float)),
          limit = 0.5f - compute_error_bound(horizontal, vertical);
    if (!padded) return STATUS_NO_MEMORY;
    float *intermediate = padded + rows * stride, *sums = intermediate + stride;
    Level *is_near_tie = (Level *)(sums + stride);
    int horizontal_skip = count_negligible_weights(horizontal), vertical_skip = count_negligible_weights(vertical);
    for (Size channel = 0; channel < in.channels; channel++) {
        pad_with_reflection(get_row(in, channel, 0), in.height, in.width, vertical.count / 2, horizontal.count / 2,
                            padded, stride);
        for (Size y = 0; y < in.height; y++) {
            Level *target = get_row(out, channel, y);
            compute_weighted_sums(padded + y * stride, stride, vertical, vertical_skip, padded_width, intermediate);
            compute_weighted_sums(intermediate, 1, horizontal, horizontal_skip, in.width, sums);
            round_row(sums, in.width, limit, target, is_near_tie);
            for (Level *flag = is_near_tie; (flag = memchr(flag, 1, is_near_tie + in.width - flag)); flag++)
                target[flag - is_near_tie] =
                    convolve_in_torch_order(padded + y * stride + (flag - is_near_tie), stride, horizontal, vertical);
        }
    }
    free(padded);
    return STATUS_OK;
}
