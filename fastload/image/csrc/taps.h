/* Computes the taps of one resize pass: the input lines that each output line blends, and their weights. */
#pragma once

#include "image.h"

/* `values` has `pitch` integers per output line: the index of its first tap, its tap count, and the weights. */
typedef struct {
    Size line_count, pitch;
    int32_t *values;
} Taps;

INLINE double compute_sinc(double x) { return x ? sin(x * M_PI) / (x * M_PI) : 1; }

INLINE double evaluate_filter(double x, int filter) {
    if (filter == LANCZOS) return -3 <= x && x < 3 ? compute_sinc(x) * compute_sinc(x / 3) : 0;
    if (filter == BOX) return -0.5 < x && x <= 0.5;
    if (filter == HAMMING) return !x ? 1 : fabs(x) < 1 ? compute_sinc(x) * (0.54f + 0.46f * cos(x * M_PI)) : 0;
    return evaluate_polynomial_filter(x, filter);
}

/* Stores each line's tap range in `taps` and its normalized weights in `weights`. Returns the maximum weight. */
static double compute_weights(Axis axis, int filter, Taps taps, double *weights) {
    double max_weight = 0;
    for (Size line = 0; line < taps.line_count; line++, weights += taps.pitch) {
        double center = get_center(axis, line), total = 0;
        int first = min_int(get_first_tap(axis, center), axis.length - 1);
        int count = clamp(get_end_tap(axis, center) - first, 0, taps.pitch - 2);
        for (int i = 0; i < count; i++)
            total += weights[i] = evaluate_filter(get_tap_distance(axis, center, first + i), filter);
        for (int i = 0; total && i < count; i++)
            weights[i] /= total, max_weight = weights[i] > max_weight ? weights[i] : max_weight;
        taps.values[line * taps.pitch] = first, taps.values[line * taps.pitch + 1] = count;
    }
    return max_weight;
}

/* Returns whether rounding `weight` to `bits` fractional bits depends on the last bits of the double. */
INLINE int is_near_tie(double weight, int bits) {
    return fabs(weight * (1 << bits) - quantize_weight(weight, bits)) > 0.5 - 1e-6;
}

static void compute_nearest_taps(Axis axis, Taps taps) {
    compute_nearest_indices(axis.step, axis.start, axis.length, taps.line_count, taps.values);
    for (Size line = taps.line_count; line--;) { /* in reverse, because the entries are expanded in place */
        int32_t index = taps.values[line], *line_taps = taps.values + line * taps.pitch;
        line_taps[0] = index < 0 ? axis.length - 1 : index, line_taps[1] = index >= 0, line_taps[2] = 1 << WEIGHT_BITS;
    }
}

/* Fills zeroed `taps`. With `uses_int16`, as in torch, weights have the highest precision at which all fit in int16.
 *
 * At that precision a weight can be a rounding tie. torch's result then depends on whether its compiler fused a
 * multiply-add, so the function returns STATUS_UNSUPPORTED.
 */
static int compute_taps(Axis axis, int filter, int uses_int16, Taps taps) {
    if (filter == NEAREST) return compute_nearest_taps(axis, taps), STATUS_OK;
    double *weights = malloc(taps.line_count * taps.pitch * sizeof *weights);
    if (!weights) return STATUS_NO_MEMORY;
    double max_weight = compute_weights(axis, filter, taps, weights);
    int bits = WEIGHT_BITS, is_ambiguous = 0;
    while (uses_int16 && quantize_weight(max_weight, bits) > INT16_MAX) bits--;
    if (uses_int16)
        is_ambiguous = is_near_tie(max_weight, bits + 1) && quantize_weight(max_weight, bits + 1) <= INT16_MAX + 1;
    for (Size offset = 0; offset < taps.line_count * taps.pitch; offset += taps.pitch) {
        for (int i = 0; i < taps.values[offset + 1]; i++) {
            taps.values[offset + 2 + i] = quantize_weight(weights[offset + i], bits) * (1 << (WEIGHT_BITS - bits));
            is_ambiguous |= uses_int16 && is_near_tie(weights[offset + i], bits);
        }
    }
    free(weights);
    return is_ambiguous ? STATUS_UNSUPPORTED : STATUS_OK;
}
