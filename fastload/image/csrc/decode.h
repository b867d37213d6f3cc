/* Decodes a crop of a baseline JPEG, bit-identical to libjpeg-turbo.
 *
 * Blocks outside the crop are only entropy-decoded, and restart intervals outside it are skipped. Data that libjpeg
 * would repair, or on which its 16-bit arithmetic would overflow, is rejected.
 */
#pragma once

#include "chroma.h"
#include "huffman.h"

enum { SCAN_PADDING_BYTES = 2048 }; /* exceeds the bytes that one MCU can read past the end of its data */
enum { MCU_BATCH_SIZE = 8 };

typedef struct {
    int height, width, components, h_sampling, v_sampling; /* the last two are the luma sampling factors */
    int restart_interval, top, left;
    Size scan_offset, quantization_offsets[3], huffman_offsets[3][2]; /* file offsets; DC, then AC */
} JpegFrame;

typedef struct {
    HuffmanTable tables[3][2];
    const HuffmanTable *dc[3], *ac[3];
    int16_t quantizers[3][64];
    int mcus_per_row, first_row, end_row, first_column, end_column; /* the MCUs that cover the crop and its margin */
    Image planes[3];       /* ring buffers of two MCU rows, which stay in the CPU cache */
    uint16_t *line_buffer; /* 4 bytes per column of the luma plane, plus 4 bytes */
    Image out;
    int16_t blocks[6 * MCU_BATCH_SIZE][BLOCK_CAPACITY] __attribute__((aligned(32))); /* zeroed between uses */
} JpegDecoder;

INLINE Level *get_ring_row(Image plane, int y) { return get_row(plane, 0, y & (plane.height - 1)); }

/* Writes the crop rows that MCU row `row` completes. Its last pixel row may need the next MCU row's chroma. */
static void write_rows(const JpegFrame *frame, const JpegDecoder *decoder, int row) {
    const Image *planes = decoder->planes, out = decoder->out;
    int left = frame->left - 8 * frame->h_sampling * decoder->first_column, v_shift = frame->v_sampling - 1;
    Size count = min_int(planes[0].width / 2, (frame->width + 1) / 2 - 8 * decoder->first_column);
    int start = 8 * frame->v_sampling * row - v_shift, end = frame->top + out.height;
    if (row + 1 < decoder->end_row) end = min_int(end, start + 8 * frame->v_sampling);
    for (int y = max_int(start, frame->top); y < end; y++) {
        const Level *luma = get_ring_row(planes[0], y) + left, *chroma[2];
        Level *target = get_row(out, 0, y - frame->top);
        if (frame->components == 1) {
            memcpy(target, luma, out.width);
            continue;
        }
        int near = y >> v_shift, far = clamp(near + (y & 1 ? v_shift : -v_shift), 0, (frame->height - 1) >> v_shift);
        for (int c = 0; c < 2; c++) {
            chroma[c] = get_ring_row(planes[c + 1], near);
            if (frame->h_sampling == 1) continue;
            Level *line = (Level *)(decoder->line_buffer + count + 2) + c * planes[0].width;
            upsample_chroma_row(chroma[c], get_ring_row(planes[c + 1], far), count, v_shift, decoder->line_buffer,
                                line);
            chroma[c] = line;
        }
        ycbcr_to_rgb(luma, chroma[0] + left, chroma[1] + left, out.width, target, target + out.plane_stride,
                     target + 2 * out.plane_stride);
    }
}

/* Decoding state within one restart interval. */
typedef struct {
    BitReader bits;
    const uint8_t *end;
    int dc[3], count; /* `count` is the number of blocks per MCU */
    struct {
        const HuffmanTable *dc_table, *ac_table;
        int *dc, component;
    } blocks[6];
} McuReader;

/* Reads `mcu_count` MCUs into zeroed `blocks`, or skips them if `blocks` is NULL. Returns 0 for corrupt data. */
INLINE int read_mcus(McuReader *reader, int mcu_count, int16_t (*blocks)[BLOCK_CAPACITY]) {
    BitReader bits = reader->bits;
    while (mcu_count--) {
        for (int i = 0; i < reader->count; i++) {
            const HuffmanTable *dc_table = reader->blocks[i].dc_table, *ac_table = reader->blocks[i].ac_table;
            if (!read_block(&bits, dc_table, ac_table, reader->blocks[i].dc, blocks ? *blocks++ : NULL)) return 0;
        }
        if (8 * (bits.next - reader->end) > (Size)bits.count) return 0;
    }
    reader->bits = bits;
    return 1;
}

/* Separate functions, so that each specialization of read_mcus can use all registers. */
VECTORIZED static int skip_mcus(McuReader *reader, int mcu_count) { return read_mcus(reader, mcu_count, NULL); }
VECTORIZED __attribute__((nonnull)) static int decode_mcus(McuReader *reader, int mcu_count,
                                                           int16_t (*blocks)[BLOCK_CAPACITY]) {
    return read_mcus(reader, mcu_count, blocks);
}

/* Transforms `mcu_count` MCUs of one row into the planes. Returns 0 for values that no valid image has. */
static int transform_mcus(const JpegFrame *frame, const JpegDecoder *decoder, const McuReader *reader, int row,
                          int column, int mcu_count, int16_t (*blocks)[BLOCK_CAPACITY]) {
    int is_in_range = 1;
    for (int i = 0; i < reader->count; i++) {
        int c = reader->blocks[i].component, step = c ? 8 : 8 * frame->h_sampling;
        int y = c ? row : row * frame->v_sampling + (i >> 1),
            x = (column - decoder->first_column) * step + (c ? 0 : 8 * (i & 1));
        Image plane = decoder->planes[c];
        is_in_range &= to_levels(blocks[i], reader->count * BLOCK_CAPACITY, mcu_count, decoder->quantizers[c],
                                 get_ring_row(plane, 8 * y) + x, step, plane.row_stride);
    }
    return is_in_range;
}

/* Decodes the MCUs in [`mcu`, `end`) from the restart interval that starts at `data`. */
static int decode_interval(const JpegFrame *frame, JpegDecoder *decoder, const uint8_t *data, Size length, int mcu,
                           int end) {
    int luma_blocks = frame->h_sampling * frame->v_sampling;
    McuReader reader = {{data, 0, 0}, data + length, {0}, luma_blocks + frame->components - 1};
    for (int i = 0; i < reader.count; i++) {
        int c = reader.blocks[i].component = max_int(i - luma_blocks + 1, 0);
        reader.blocks[i].dc_table = decoder->dc[c], reader.blocks[i].ac_table = decoder->ac[c],
        reader.blocks[i].dc = reader.dc + c;
    }
    while (mcu < end) {
        int row = mcu / decoder->mcus_per_row, column = mcu % decoder->mcus_per_row;
        int next_crop_row = max_int(row + (column >= decoder->end_column), decoder->first_row);
        int skip_count = min_int(next_crop_row * decoder->mcus_per_row + decoder->first_column, end) - mcu;
        if (skip_count > 0) {
            if (!skip_mcus(&reader, skip_count)) return 0;
            mcu += skip_count;
            continue;
        }
        int mcu_count = min_int(min_int(decoder->end_column - column, end - mcu), MCU_BATCH_SIZE);
        if (!decode_mcus(&reader, mcu_count, decoder->blocks) ||
            !transform_mcus(frame, decoder, &reader, row, column, mcu_count, decoder->blocks))
            return 0;
        if (column + mcu_count == decoder->end_column) write_rows(frame, decoder, row);
        mcu += mcu_count;
    }
    return 1;
}

/* Advances `*cursor` past one restart interval and its marker. If `out` is not NULL, copies the interval to it
 * without stuffed bytes. Returns the unstuffed length, or -1 if there is no marker.
 */
static Size read_interval(const uint8_t **cursor, const uint8_t *end, uint8_t *out) {
    for (Size length = 0; end - *cursor >= 2;) {
        const uint8_t *prefix = memchr(*cursor, 0xFF, end - 1 - *cursor);
        if (!prefix) break;
        Size byte_count = prefix - *cursor + !prefix[1];
        if (out) memcpy(out + length, *cursor, byte_count);
        length += byte_count, *cursor = prefix + 2;
        if (prefix[1]) return length;
    }
    return -1;
}

/* Returns one past the last MCU in [`start`, `end`) that the crop needs, or 0 if it needs none. */
static int find_crop_end(const JpegDecoder *decoder, int start, int end) {
    int row = min_int((end - 1) / decoder->mcus_per_row, decoder->end_row - 1);
    if (row * decoder->mcus_per_row + decoder->first_column >= end) row--;
    int last = min_int(end, row * decoder->mcus_per_row + decoder->end_column);
    return row >= decoder->first_row && last > start ? last : 0;
}

/* Returns the number of MCUs read, or -1 on failure. `scratch` holds `length` + SCAN_PADDING_BYTES bytes. */
static Size decode_scan(const JpegFrame *frame, JpegDecoder *decoder, const uint8_t *file, Size length,
                        uint8_t *scratch) {
    const uint8_t *cursor = file + frame->scan_offset;
    int end_mcu = decoder->end_row * decoder->mcus_per_row,
        interval = frame->restart_interval ? frame->restart_interval : end_mcu;
    Size decoded_count = 0;
    for (int start = 0; start < end_mcu; start += interval) {
        int end = find_crop_end(decoder, start, start + interval);
        Size interval_length = read_interval(&cursor, file + length, end ? scratch : NULL);
        if (interval_length < 0) return -1;
        if (!end) continue;
        memset(scratch + interval_length, 0, 8); /* an interval that reads beyond this padding is rejected */
        if (!decode_interval(frame, decoder, scratch, interval_length, start, end)) return -1;
        decoded_count += end - start;
    }
    return decoded_count;
}

static int read_tables(const JpegFrame *frame, const uint8_t *file, Size length, JpegDecoder *decoder) {
    for (int c = 0; c < frame->components; c++) {
        if (frame->quantization_offsets[c] < 0 || frame->quantization_offsets[c] > length - 64) return 0;
        for (int i = 0; i < 64; i++)
            decoder->quantizers[c][COEFFICIENT_INDICES[i]] = file[frame->quantization_offsets[c] + i];
        for (int is_ac = 0; is_ac < 2; is_ac++) {
            const HuffmanTable **tables = is_ac ? decoder->ac : decoder->dc;
            Size offset = frame->huffman_offsets[c][is_ac];
            int is_new = !c || offset != frame->huffman_offsets[c - 1][is_ac];
            if (is_new && (offset < 0 || offset > length ||
                           !build_huffman_table(file + offset, length - offset, is_ac, &decoder->tables[c][is_ac])))
                return 0;
            if (is_new && is_ac) build_symbol_pairs(&decoder->tables[c][is_ac]);
            tables[c] = is_new ? &decoder->tables[c][is_ac] : tables[c - 1];
        }
    }
    return 1;
}

static int is_valid_frame(const JpegFrame *frame, Size length) {
    return (frame->components == 1 || frame->components == 3) && (frame->h_sampling == 1 || frame->h_sampling == 2) &&
           (frame->v_sampling == 1 || frame->v_sampling == 2) && 0 < frame->height && frame->height < 1 << 16 &&
           0 < frame->width && frame->width < 1 << 16 && 0 <= frame->restart_interval &&
           frame->restart_interval < 1 << 16 && 0 <= frame->scan_offset && frame->scan_offset < length;
}

static int is_supported(const JpegFrame *frame, Size length, Image out) {
    int is_subsampled = frame->components == 3 && frame->h_sampling == 2 &&
                        frame->width > 4; /* libjpeg upsamples narrower images differently */
    return (is_subsampled || (frame->h_sampling == 1 && frame->v_sampling == 1)) && frame->components == out.channels &&
           is_valid_frame(frame, length) && frame->top >= 0 && frame->left >= 0 &&
           frame->top + out.height <= frame->height && frame->left + out.width <= frame->width;
}

/* Fills contiguous `out`. Returns the number of pixels entropy-decoded, or 0 for an unsupported or corrupt file. */
static Size decode_jpeg(const JpegFrame *frame, const uint8_t *file, Size length, Image out) {
    JpegDecoder decoder;
    if (!is_supported(frame, length, out) || !read_tables(frame, file, length, &decoder)) return 0;
    int mcu_height = 8 * frame->v_sampling, mcu_width = 8 * frame->h_sampling;
    /* Pixels that upsampling reads outside the crop. */
    int y_margin = frame->v_sampling - 1, x_margin = frame->h_sampling - 1;
    decoder.mcus_per_row = (frame->width - 1) / mcu_width + 1;
    decoder.first_row = max_int(frame->top - y_margin, 0) / mcu_height;
    decoder.first_column = max_int(frame->left - x_margin, 0) / mcu_width;
    decoder.end_row = (min_int(frame->top + out.height + y_margin, frame->height) - 1) / mcu_height + 1;
    decoder.end_column = (min_int(frame->left + out.width + x_margin, frame->width) - 1) / mcu_width + 1;
    Size height = 2 * 8, width = 8 * (decoder.end_column - decoder.first_column);
    Size luma_bytes = height * frame->v_sampling * width * frame->h_sampling,
         line_bytes = 4 * width * frame->h_sampling + 4;
    uint8_t *memory = malloc(line_bytes + luma_bytes + 2 * height * width + length + SCAN_PADDING_BYTES),
            *next = memory + line_bytes;
    if (!memory) return 0;
    for (int c = 0; c < 3; c++) {
        Size rows = c ? height : height * frame->v_sampling, columns = c ? width : width * frame->h_sampling;
        decoder.planes[c] = (Image){next, 1, rows, columns, rows * columns, columns, 1};
        next += rows * columns;
    }
    decoder.line_buffer = (uint16_t *)memory, decoder.out = out;
    memset(decoder.blocks, 0, sizeof decoder.blocks);
    Size mcu_count = decode_scan(frame, &decoder, file, length, next);
    free(memory);
    return mcu_count > 0 ? mcu_count * mcu_height * mcu_width : 0;
}
