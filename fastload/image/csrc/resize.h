/* Separable resize: a horizontal and a vertical pass, each of which rounds to 8 bits. */
#pragma once

#include "layout.h"
#include "taps.h"

enum { CHUNK_SIZE = 32, CACHE_LINE_BYTES = 64 }; /* CHUNK_SIZE levels are blended per iteration */

/* Validated taps, with their weights split for 16-bit multiplies. */
typedef struct {
    Taps taps;
    Size first;             /* index of the first input line used */
    int16_t *split_weights; /* per pair of weights: the high parts, then the low parts; 2 * pitch per line */
    int low_bits, has_low_parts;
} ResizePass;

INLINE void blend_partial_chunk(const Level *in, Size stride, const int *taps, Level *restrict out, int length) {
    int32_t sums[CHUNK_SIZE];
    for (int i = 0; i < length; i++) sums[i] = 0;
    for (int tap = 0; tap < taps[1]; tap++, in += stride) {
#pragma GCC unroll 1
        for (int i = 0; i < length; i++) sums[i] += taps[2 + tap] * in[i];
    }
    for (int i = 0; i < length; i++) out[i] = round_weighted_sum(sums[i]);
}

typedef int32_t Sums __attribute__((vector_size(32)));

/* Like blend_partial_chunk, for CHUNK_SIZE levels. Each lane handles four levels, so the sums stay in registers. */
INLINE void blend_full_chunk(const Level *in, Size stride, const int *taps, Level *restrict out) {
    typedef uint32_t Words __attribute__((vector_size(CHUNK_SIZE)));
    Sums sums[4] = {0};
    Words words;
    for (int tap = 0; tap < taps[1]; tap++, in += stride) {
        memcpy(&words, in, CHUNK_SIZE);
        for (int i = 0; i < 4; i++) sums[i] += (Sums)(words >> 8 * i & 255) * taps[2 + tap];
    }
    int32_t lane_sums[4][CHUNK_SIZE / 4];
    uint32_t packed[CHUNK_SIZE / 4];
    memcpy(lane_sums, sums, sizeof lane_sums);
#pragma GCC unroll 1
    for (int x = 0; x < CHUNK_SIZE / 4; x++)
        packed[x] = round_weighted_sum(lane_sums[0][x]) | round_weighted_sum(lane_sums[1][x]) << 8 |
                    round_weighted_sum(lane_sums[2][x]) << 16 | (uint32_t)round_weighted_sum(lane_sums[3][x]) << 24;
    memcpy(out, packed, CHUNK_SIZE);
}

#define SIMD_HEADER "blend.h"
#include "x86/each_width.h"

/* Each output line of `length` levels is a weighted sum of input lines. */
static void blend_lines(const Level *in, Size stride, Size length, ResizePass pass, Level *out) {
#ifdef __x86_64__
    if (length >= 64 && HAS_AVX512) return blend_lines_avx512(in, stride, length, pass, out);
    if (length >= 32 && __builtin_cpu_supports("avx2")) return blend_lines_avx2(in, stride, length, pass, out);
#endif
    for (Size line = 0; line < pass.taps.line_count; line++, out += length) {
        const int32_t *line_taps = pass.taps.values + line * pass.taps.pitch;
        const Level *top = in + (line_taps[0] - pass.first) * stride;
        if (length < CHUNK_SIZE) {
            blend_partial_chunk(top, stride, line_taps, out, length);
            continue;
        }
        for (Size next = 0; next < length; next += CHUNK_SIZE) {
            /* The last chunk overlaps the previous one. */
            Size offset = next + CHUNK_SIZE > length ? length - CHUNK_SIZE : next;
            blend_full_chunk(top + offset, stride, line_taps, out + offset);
        }
    }
}

static int resize_vertically(Image in, ResizePass pass, Image out) {
    if (in.column_stride == 1) {
        for (Size channel = 0; channel < in.channels; channel++)
            blend_lines(get_row(in, channel, 0), in.row_stride, in.width, pass, get_row(out, channel, 0));
    } else {
        blend_lines(in.data, in.row_stride, in.width * in.channels, pass, out.data);
    }
    return STATUS_OK;
}

/* Transposes strips of rows and resizes them vertically. Transposing them back also deinterleaves the channels. */
static int resize_horizontally(Image in, ResizePass pass, Image out) {
    Size strip_height = in.height > CHUNK_SIZE ? 2 * CHUNK_SIZE : CHUNK_SIZE, line_bytes = in.channels * strip_height;
    Level *memory = malloc((in.width + out.width) * line_bytes + CACHE_LINE_BYTES);
    if (!memory) return STATUS_NO_MEMORY;
    Level *strip_in = memory + -(uintptr_t)memory % CACHE_LINE_BYTES, *strip_out = strip_in + in.width * line_bytes;
    if (in.height < strip_height) memset(strip_in, 0, in.width * line_bytes);
    for (Size top = 0; top < in.height; top += strip_height) {
        if (top && in.height - top <= CHUNK_SIZE) strip_height = CHUNK_SIZE, line_bytes = in.channels * strip_height;
        /* The last strip overlaps the previous one. */
        if (top && in.height - top < strip_height) top = in.height - strip_height;
        Size rows = min_int(in.height, strip_height);
        if (in.column_stride != 1)
            transpose_bytes(get_row(in, 0, top), in.row_stride, rows, in.width * in.channels, strip_in, strip_height);
        for (Size channel = 0; in.column_stride == 1 && channel < in.channels; channel++)
            transpose_bytes(get_row(in, channel, top), in.row_stride, rows, in.width, strip_in + channel * strip_height,
                            line_bytes);
        blend_lines(strip_in, line_bytes, line_bytes, pass, strip_out);
        for (Size channel = 0; channel < in.channels; channel++)
            transpose_bytes(strip_out + channel * strip_height, line_bytes, out.width, rows, get_row(out, channel, top),
                            out.row_stride);
    }
    free(memory);
    return STATUS_OK;
}

static int run_passes(Image in, ResizePass vertical, ResizePass horizontal, int is_vertical_first, Image out) {
    if (!vertical.split_weights && !horizontal.split_weights) return copy_image(in, out), STATUS_OK;
    if (!vertical.split_weights) return resize_horizontally(in, horizontal, out);
    if (!horizontal.split_weights && in.column_stride == 1) return resize_vertically(in, vertical, out);
    is_vertical_first |= !horizontal.split_weights;
    Image intermediate = is_vertical_first ? allocate_image(in.channels, out.height, in.width)
                                           : allocate_image(in.channels, in.height, out.width);
    if (!intermediate.data) return STATUS_NO_MEMORY;
    int status;
    if (is_vertical_first) {
        if (in.column_stride != 1)
            intermediate.plane_stride = 1, intermediate.column_stride = in.channels,
            intermediate.row_stride *= in.channels;
        resize_vertically(in, vertical, intermediate);
        status = run_passes(intermediate, (ResizePass){0}, horizontal, 0, out);
    } else {
        status = resize_horizontally(in, horizontal, intermediate);
        if (status == STATUS_OK) resize_vertically(intermediate, vertical, out);
    }
    free(intermediate.data);
    return status;
}

/* Validates `taps` against `*length` input lines, fills `*pass`, and reduces `*length` to the range of lines used. */
static int prepare_pass(Taps taps, Size *length, ResizePass *pass) {
    int first = INT32_MAX, end = 0, all_bits = 0, magnitude_bits = 0;
    for (const int32_t *line_taps = taps.values; line_taps < taps.values + taps.line_count * taps.pitch;
         line_taps += taps.pitch) {
        if (line_taps[0] < 0 || line_taps[0] >= *length || line_taps[1] < 0 || line_taps[1] > taps.pitch - 2 ||
            line_taps[1] > *length - line_taps[0])
            return STATUS_BAD_ARGUMENTS;
        first = min_int(first, line_taps[0]), end = max_int(end, line_taps[0] + max_int(line_taps[1], 1));
        for (int i = 0; i < line_taps[1]; i++)
            all_bits |= line_taps[2 + i], magnitude_bits |= line_taps[2 + i] ^ line_taps[2 + i] >> 31;
    }
    int low_bits = 0;
    while (magnitude_bits >> low_bits > INT16_MAX) low_bits++;
    int low_mask = (1 << low_bits) - 1;
    *pass = (ResizePass){taps, first, calloc(2 * taps.line_count * taps.pitch, sizeof(int16_t)), low_bits,
                         (all_bits & low_mask) != 0};
    if (!pass->split_weights) return STATUS_NO_MEMORY;
    for (Size offset = 0; offset < taps.line_count * taps.pitch; offset += taps.pitch) {
        for (int i = 0; i < taps.values[offset + 1]; i++) {
            int16_t *split_weights = pass->split_weights + 2 * offset + 2 * i - i % 2;
            split_weights[0] = taps.values[offset + 2 + i] >> low_bits,
            split_weights[2] = taps.values[offset + 2 + i] & low_mask;
        }
    }
    *length = end - first;
    return STATUS_OK;
}

/* An axis whose taps have a `line_count` of 0 is not resized. The rows of `in` are dense: planar or interleaved. */
static int resize_image(Image in, Taps vertical_taps, Taps horizontal_taps, int is_vertical_first, Image out) {
    if (out.height != (vertical_taps.line_count ? vertical_taps.line_count : in.height) ||
        out.width != (horizontal_taps.line_count ? horizontal_taps.line_count : in.width))
        return STATUS_BAD_ARGUMENTS;
    ResizePass vertical = {0}, horizontal = {0};
    int status = vertical_taps.line_count ? prepare_pass(vertical_taps, &in.height, &vertical) : STATUS_OK;
    if (status == STATUS_OK && horizontal_taps.line_count)
        status = prepare_pass(horizontal_taps, &in.width, &horizontal);
    in.data += vertical.first * in.row_stride + horizontal.first * in.column_stride;
    if (status == STATUS_OK) status = run_passes(in, vertical, horizontal, is_vertical_first, out);
    free(vertical.split_weights), free(horizontal.split_weights);
    return status;
}
