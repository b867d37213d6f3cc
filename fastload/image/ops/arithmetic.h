/* Per-pixel arithmetic of each image operation, bit-identical to Pillow.
 *
 * Compiles as C for the extension and as CUDA C++ for the GPU. The result depends on the mix of float and double and
 * on the order of the terms, so fused multiply-add must be disabled in both compilers. A level is the 8-bit value of
 * one channel of a pixel.
 */
#pragma once

#ifdef __CUDACC__
#define INLINE __device__ __forceinline__
#else
#include <math.h>
#define INLINE static inline __attribute__((always_inline))
#endif

enum { NEAREST, LANCZOS, BILINEAR, BICUBIC, BOX, HAMMING }; /* values of PIL.Image.Resampling */

INLINE int min_int(int a, int b) { return a < b ? a : b; }
INLINE int max_int(int a, int b) { return a > b ? a : b; }
INLINE int clamp(int value, int low, int high) { return min_int(max_int(value, low), high); }

/* Color */

/* ITU-R 601, in 16-bit fixed point. */
INLINE int compute_luma(int r, int g, int b) { return (19595 * r + 38470 * g + 7471 * b + 32768) >> 16; }

/* Scales the distance of `level` from `neutral` by `factor`, whose magnitude is at most 1e6. `bias` is 0.5 to round
 * the result, or 0 to truncate it.
 */
INLINE int enhance_level(int neutral, int level, float factor, float bias) {
    return clamp((int)(neutral + factor * (level - neutral) + bias), 0, 255);
}

INLINE int compute_mean_level(unsigned long long sum, long long count) { return (int)((double)sum / count + 0.5); }

/* `*hue` ranges from 0 to 255. `*value` is the maximum of `r`, `g` and `b`. */
INLINE void rgb_to_hsv(int r, int g, int b, int *hue, int *saturation, int *value) {
    int max_level = max_int(r, max_int(g, b)), range = max_level - min_int(r, min_int(g, b));
    int is_red = r == max_level, is_green = !is_red & (g == max_level);
    int previous = is_red ? b : is_green ? r : g, next = is_red ? g : is_green ? b : r;
    float span = (float)max_int(range, 1);
    float previous_distance = (float)(max_level - previous) / span, next_distance = (float)(max_level - next) / span;
    float sixths = (float)((double)(is_red ? 0 : is_green ? 2 : 4) + previous_distance - next_distance);
    double turns = sixths / 6.0 + 1.0;
    *hue = (int)((float)(turns - (int)turns) * 255.0);
    *saturation = (int)((float)range / (float)max_int(max_level, 1) * 255.0);
    *value = max_level;
}

/* Returns one channel's level. `max_mask` and `mid_mask` have a bit for each hue sector in which that channel is the
 * maximum or the median. Sector 6 equals sector 0. Branch-free, so that loops over it vectorize.
 */
INLINE int select_by_sector(int sector, int max_mask, int mid_mask, int max_level, int mid_level, int min_level) {
    return min_level + (-(max_mask >> sector & 1) & (max_level - min_level)) +
           (-(mid_mask >> sector & 1) & (mid_level - min_level));
}

INLINE void hsv_to_rgb(int hue, int saturation, int value, int *r, int *g, int *b) {
    /* No result is close enough to a rounding tie for float and integer arithmetic to differ. */
    int sector = hue * 6 / 255, sector_offset = hue * 6 - sector * 255;
    int min_level = (value * (255 - saturation) + 127) / 255;
    int reduction = saturation * (sector_offset ^ (255 & ((sector & 1) - 1))); /* 255 - along, in even sectors */
    int mid_level = (value * (65025 - reduction) + 32512) / 65025;
    *r = select_by_sector(sector, 0x61, 0x12, value, mid_level, min_level);
    *g = select_by_sector(sector, 0x06, 0x49, value, mid_level, min_level);
    *b = select_by_sector(sector, 0x18, 0x24, value, mid_level, min_level);
}

/* Lookup tables, built from one channel's histogram */

/* `uses_integers` selects exact integer division. The floating-point formula can give one level less. */
INLINE void build_autocontrast_table(const unsigned *counts, int uses_integers, unsigned char *table) {
    int min_level = 0, max_level = 255;
    while (min_level < 255 && !counts[min_level]) min_level++;
    while (max_level > 0 && !counts[max_level]) max_level--;
    int range = max_int(max_level - min_level, 1);
    double scale = 255.0 / range, offset = -min_level * scale;
    for (int level = 0; level < 256; level++) {
        int scaled = uses_integers ? (level - min_level) * 255 / range : (int)(level * scale + offset);
        table[level] = max_level <= min_level ? level : clamp(scaled, 0, 255);
    }
}

INLINE void build_equalize_table(const unsigned *counts, unsigned char *table) {
    long long total = 0, last_bin_count = 0;
    for (int level = 0; level < 256; level++) {
        total += counts[level];
        last_bin_count = counts[level] ? counts[level] : last_bin_count;
    }
    long long step = (total - last_bin_count) / 255, cumulative = step / 2;
    for (int level = 0; level < 256; cumulative += counts[level++])
        table[level] = !step ? level : cumulative / step > 255 ? 255 : cumulative / step;
}

/* Resizing */

enum { WEIGHT_BITS = 22 }; /* Pillow's fixed-point precision; any other would round differently */

/* Evaluates the BILINEAR or BICUBIC `filter` at `distance`. */
INLINE double evaluate_polynomial_filter(double distance, int filter) {
    double x = fabs(distance);
    if (x < 1) return filter == BICUBIC ? (1.5 * x - 2.5) * x * x + 1 : 1 - x;
    return filter == BICUBIC && x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
}

/* Maps output lines (rows or columns) to `length` input lines. `support` is the filter's radius in input lines. */
typedef struct {
    int length;
    double start, step, inverse_scale, support;
} Axis;

INLINE Axis create_axis(int length, float start, float end, int line_count, int filter) {
    double step = (double)(end - start) / line_count, filter_scale = step > 1 ? step : 1;
    double support = filter == LANCZOS ? 3 : filter == BICUBIC ? 2 : filter == BOX ? 0.5 : 1;
    Axis axis = {length, start, step, 1 / filter_scale, support * filter_scale};
    return axis;
}

/* A tap is an input line that contributes to an output line. */
INLINE int get_max_tap_count(Axis axis) { return 2 * (int)ceil(axis.support) + 1; }
INLINE double get_center(Axis axis, int line) { return axis.start + (line + 0.5) * axis.step; }
INLINE int get_first_tap(Axis axis, double center) { return max_int((int)(center - axis.support + 0.5), 0); }
INLINE int get_end_tap(Axis axis, double center) { return min_int((int)(center + axis.support + 0.5), axis.length); }
INLINE double get_tap_distance(Axis axis, double center, int tap) { return (tap - center + 0.5) * axis.inverse_scale; }

INLINE int quantize_weight(double weight, int bits) { return (int)(weight * (1 << bits) + (weight < 0 ? -0.5 : 0.5)); }

INLINE int round_weighted_sum(int sum) { return clamp((sum + (1 << (WEIGHT_BITS - 1))) >> WEIGHT_BITS, 0, 255); }

/* Filters */

/* `window_sum` is the sum of the 3 x 3 levels around `center`, including `center`. */
INLINE int smooth_level(int window_sum, int center) { return (window_sum + 4 * center + 6) / 13; }

enum { BLUR_PASSES = 3 };

/* A box of 2 * `radius` + 1 levels with `inner_weight`, plus one level on each side with the smaller `edge_weight`. */
typedef struct {
    int radius;
    unsigned inner_weight, edge_weight;
} BoxFilter;

/* Returns the box whose BLUR_PASSES passes have the variance `sigma` squared (Gwosdek et al., 2011). */
INLINE BoxFilter create_box_filter(float sigma) {
    float variance = sigma * sigma / BLUR_PASSES;
    float length = (float)sqrt(12.0 * variance + 1.0), integer_radius = (float)floor((length - 1.0) / 2.0);
    float fraction = (2 * integer_radius + 1) * (integer_radius * (integer_radius + 1) - 3 * variance);
    float radius = integer_radius + fraction / (6 * (variance - (integer_radius + 1) * (integer_radius + 1)));
    BoxFilter box;
    box.radius = (int)radius;
    box.inner_weight = (unsigned)((float)(1 << 24) / (radius * 2 + 1));
    box.edge_weight = ((1u << 24) - (2 * box.radius + 1) * box.inner_weight) / 2;
    return box;
}

INLINE int apply_box_filter(BoxFilter box, unsigned inner_sum, unsigned edge_sum) {
    return (inner_sum * box.inner_weight + edge_sum * box.edge_weight + (1u << 23)) >> 24;
}

/* Affine transforms. A matrix has two rows of three, and maps output coordinates to input coordinates. */

INLINE double map_coordinate(const double *row, int x, int y) {
    return row[0] * (x + 0.5) + row[1] * (y + 0.5) + row[2];
}

INLINE int to_fixed_point(double value) { return (int)floor(value * 65536.0 + 0.5); }

/* The NEAREST filter maps a rotated or sheared image in 16.16 fixed point, so the magnitude of every coordinate must
 * be below 32,767.
 */
INLINE void compute_fixed_steps(const double *row, int *steps) {
    steps[0] = to_fixed_point(row[0]), steps[1] = to_fixed_point(row[1]);
    steps[2] = to_fixed_point(row[2] + row[0] * 0.5 + row[1] * 0.5);
}

INLINE int map_coordinate_fixed(const int *steps, int x, int y) {
    return (steps[0] * x + steps[1] * y + steps[2]) >> 16;
}

/* Fills `indices` with the input index of each output line, or -1 if it is out of bounds. For an image that is only
 * scaled and translated, the coordinate is accumulated by repeated addition.
 */
INLINE void compute_nearest_indices(double scale, double shift, int input_size, int output_size, int *indices) {
    double position = shift + scale * 0.5;
    for (int line = 0; line < output_size; line++, position += scale)
        indices[line] = position < 0 || position >= input_size ? -1 : (int)position;
}

INLINE double interpolate_linear(double a, double b, double t) { return a + (b - a) * t; }

INLINE double interpolate_cubic(double a, double b, double c, double d, double t) {
    return b + t * ((c - a) + t * ((2 * (a - b) + c - d) + t * (b - a - c + d)));
}

INLINE int truncate_level(double value) { return clamp((int)value, 0, 255); }
