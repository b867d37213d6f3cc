/* Re-encodes a baseline JPEG's entropy-coded data with a new restart interval and optimal Huffman codes.
 *
 * The data is parsed into tokens, which determine the pixels and are independent of codes and markers. Two files with
 * the same frame and the same tokens therefore have the same pixels.
 */
#pragma once

#include "decode.h"

/* From the most significant bit: the DC flag, the component (bits 24 and 25), the AC symbol, and a 16-bit value. */
typedef uint32_t Token;
#define DC_TOKEN (1u << 31)

enum { MAX_DC = 2047, MAX_CODE_LENGTH = 16, TABLE_COUNT = 4 }; /* DC and AC for luma, then for chroma */

/* Writes at most 64 tokens to `out`. Returns the end of them, or NULL for corrupt data. */
INLINE Token *tokenize_block(BitReader *bits, const HuffmanTable *dc_table, const HuffmanTable *ac_table, int *dc,
                             Token tag, Token *out) {
    int last = 0;
    if (!read_dc(bits, dc_table, dc, MAX_DC)) return NULL;
    *out++ = DC_TOKEN | tag | (uint16_t)*dc;
    for (int should_refill = 0; last < 63; should_refill ^= 1) {
        if (should_refill) refill_bits(bits);
        const Symbol *symbol = peek_symbol(ac_table, bits->buffer);
        Token value_bits = bits->buffer << symbol->code_bits >> 1 >> (63 - symbol->size);
        skip_bits(bits, symbol->bits);
        last += symbol->advance;
        *out++ = tag | (((symbol->advance - 1) << 4 & 0xF0) | symbol->size) << 16 | value_bits;
    }
    if (last == 63) return out;
    out[-1] = tag; /* end-of-block symbol */
    return END_OF_BLOCK <= last && last < INVALID ? out : NULL;
}

/* Returns the number of tokens written, or 0 if the file is corrupt or needs more than `capacity` tokens. */
VECTORIZED static Size tokenize_scan(const JpegFrame *frame, const uint8_t *file, Size length, Token *tokens,
                                     Size capacity) {
    JpegDecoder decoder;
    int luma_blocks = frame->h_sampling * frame->v_sampling, count = luma_blocks + frame->components - 1;
    int mcu_count =
        ((frame->width - 1) / (8 * frame->h_sampling) + 1) * ((frame->height - 1) / (8 * frame->v_sampling) + 1);
    int interval = frame->restart_interval ? frame->restart_interval : mcu_count;
    uint8_t *scratch = read_tables(frame, file, length, &decoder) ? malloc(length + SCAN_PADDING_BYTES) : NULL;
    const uint8_t *cursor = file + frame->scan_offset;
    Token *out = scratch ? tokens : NULL;
    for (int start = 0; out && start < mcu_count; start += interval) {
        Size interval_length = read_interval(&cursor, file + length, scratch);
        if (interval_length < 0) out = NULL;
        else memset(scratch + interval_length, 0, 8);
        BitReader bits = {scratch, 0, 0};
        int dc[3] = {0};
        for (int mcu = start; out && mcu < min_int(start + interval, mcu_count); mcu++) {
            if (out - tokens + 64 * count > capacity) out = NULL;
            for (int i = 0; out && i < count; i++) {
                int c = max_int(i - luma_blocks + 1, 0);
                out = tokenize_block(&bits, decoder.dc[c], decoder.ac[c], dc + c, (Token)c << 24, out);
            }
            if (8 * (bits.next - scratch) - bits.count > 8 * interval_length) out = NULL;
        }
    }
    free(scratch);
    return out ? out - tokens : 0;
}

typedef struct {
    uint64_t frequencies[256];
    uint32_t code[256];
    uint8_t length[256];
} EncoderTable;

/* Computes Huffman code lengths for the 256 symbols and a dummy, which reserves the all-ones code that JPEG forbids.
 * Returns the maximum length. `bias` is added to each nonzero frequency; a larger one reduces that maximum.
 */
static int compute_code_lengths(const uint64_t *frequencies, uint64_t bias, uint8_t *lengths) {
    uint64_t weights[2 * 257] = {0};
    int parents[2 * 257], roots[257], count = 0, next = 257, max_length = 0;
    for (int i = 0; i < 257; i++) {
        parents[i] = -1;
        if (i < 256 && frequencies[i]) weights[i] = frequencies[i] + bias;
        if (weights[i] || i == 256) roots[count++] = i;
    }
    while (count > 1) {
        for (int child = 0; child < 2; child++) {
            int min_index = 0;
            for (int i = 1; i < count; i++)
                if (weights[roots[i]] < weights[roots[min_index]]) min_index = i;
            weights[next] += weights[roots[min_index]];
            parents[roots[min_index]] = next;
            roots[min_index] = roots[--count];
        }
        parents[next] = -1;
        roots[count++] = next++;
    }
    for (int i = 0; i < 256; i++) {
        int depth = 0;
        for (int node = i; parents[node] >= 0; node = parents[node]) depth++;
        lengths[i] = depth, max_length = max_int(max_length, depth);
    }
    return max_length;
}

/* Assigns the codes of `table`, and writes its DHT segment (at most 277 bytes). Returns the end of the segment. */
static uint8_t *write_table(EncoderTable *table, int table_index, uint8_t *out) {
    for (uint64_t bias = 0; compute_code_lengths(table->frequencies, bias, table->length) > MAX_CODE_LENGTH;)
        bias = 4 * bias + 1;
    uint8_t *counts = out + 5, *next = counts + MAX_CODE_LENGTH;
    for (int length = 1, code = 0; length <= MAX_CODE_LENGTH; length++, code *= 2) {
        counts[length - 1] = 0;
        for (int symbol = 0; symbol < 256; symbol++)
            if (table->length[symbol] == length) table->code[symbol] = code++, *next++ = symbol, counts[length - 1]++;
    }
    Size size = next - out - 2;
    memcpy(out, (uint8_t[]){0xFF, 0xC4, size >> 8, size, table_index % 2 << 4 | table_index / 2}, 5);
    return next;
}

typedef struct {
    uint8_t *next;
    uint64_t buffer; /* the lowest `count` bits are pending */
    int count;
} BitWriter;

INLINE void flush_bytes(BitWriter *writer) {
    for (; writer->count >= 8; writer->count -= 8)
        if ((*writer->next++ = writer->buffer >> (writer->count - 8)) == 0xFF) *writer->next++ = 0;
}

INLINE void write_bits(BitWriter *writer, uint32_t bits, int count) {
    writer->buffer = writer->buffer << count | bits;
    if ((writer->count += count) < 32) return;
    uint32_t word = writer->buffer >> (writer->count - 32);
    /* `word` has a 0xFF byte, which needs stuffing. */
    if ((~word - 0x01010101) & word & 0x80808080) return flush_bytes(writer);
    for (int i = 0; i < 4; i++) *writer->next++ = word >> (24 - 8 * i);
    writer->count -= 32;
}

INLINE void write_marker(BitWriter *writer, uint8_t marker) {
    int padding = -writer->count & 7;
    write_bits(writer, (1 << padding) - 1, padding);
    flush_bytes(writer);
    *writer->next++ = 0xFF, *writer->next++ = marker;
}

/* Writes the tokens, or only counts symbol frequencies if `writer` is NULL. Returns 0 if a DC difference exceeds the
 * baseline range, or if the output passes `end`.
 */
INLINE int encode_tokens(const Token *tokens, Size count, Size blocks_per_interval, EncoderTable *tables,
                         BitWriter *writer, const uint8_t *end) {
    int dc[4] = {0}, restart_count = 0;
    Size block_count = 0;
    for (Size i = 0; i < count; i++) {
        Token token = tokens[i], value_bits = token & 0xFFFF;
        int c = token >> 24 & 3, symbol = token >> 16 & 0xFF;
        EncoderTable *table = tables + (c ? 3 : 1);
        if (token & DC_TOKEN) {
            if (block_count++ == blocks_per_interval) {
                block_count = 1, dc[0] = dc[1] = dc[2] = 0;
                if (writer) write_marker(writer, 0xD0 + restart_count++ % 8);
            }
            int difference = (int16_t)value_bits - dc[c];
            if (abs(difference) > MAX_DC) return 0;
            dc[c] += difference, table--;
            symbol = difference ? 32 - __builtin_clz(abs(difference)) : 0;
            value_bits = (difference - (difference < 0)) & ((1 << symbol) - 1);
        }
        if (!writer) {
            table->frequencies[symbol]++;
            continue;
        }
        if (writer->next > end) return 0;
        write_bits(writer, table->code[symbol] << (symbol & 15) | value_bits, table->length[symbol] + (symbol & 15));
    }
    return 1;
}

/* Writes the DHT segments, `header_suffix`, the entropy-coded data and the EOI marker. Returns the length, or 0 if
 * the tokens cannot be encoded in `capacity` bytes.
 */
VECTORIZED static Size write_scan(const Token *tokens, Size count, Size blocks_per_interval,
                                  const uint8_t *header_suffix, Size suffix_length, uint8_t *out, Size capacity) {
    enum { MAX_TOKEN_BYTES = 64 }; /* includes a preceding restart marker and the EOI marker */
    EncoderTable tables[TABLE_COUNT] = {0};
    if (capacity < TABLE_COUNT * 277 + suffix_length + MAX_TOKEN_BYTES ||
        !encode_tokens(tokens, count, blocks_per_interval, tables, NULL, NULL))
        return 0;
    BitWriter writer = {out, 0, 0};
    for (int table_index = 0; table_index < TABLE_COUNT; table_index++) {
        uint64_t is_used = 0;
        for (int symbol = 0; symbol < 256; symbol++) is_used |= tables[table_index].frequencies[symbol];
        if (is_used) writer.next = write_table(tables + table_index, table_index, writer.next);
    }
    memcpy(writer.next, header_suffix, suffix_length);
    writer.next += suffix_length;
    if (!encode_tokens(tokens, count, blocks_per_interval, tables, &writer, out + capacity - MAX_TOKEN_BYTES)) return 0;
    write_marker(&writer, 0xD9);
    return writer.next - out;
}
