/* Huffman-decodes a baseline JPEG's coefficients, with the chunks of the scan in parallel.
 *
 * Data that libjpeg would repair, or on which its 16-bit arithmetic would overflow, sets the image's error flag.
 * Every address and loop count that depends on the file's bytes is masked or bounded here.
 */
#pragma once

enum { MAX_CHUNKS = 512, MIN_CHUNK_BYTES = 128, LOOKAHEAD_BITS = 10, MAX_VALUE_BITS = 12 };
enum { MAX_BLOCK_BYTES = 256 }; /* 64 codes of 16 bits, each with 15 value bits */

struct Jpeg { /* GpuProgramBuilder writes these fields in this order */
    i64 file_offset, file_bytes, scan_offset; /* file_offset is into `data`; scan_offset is into the file */
    i64 height, width, components, h_sampling, v_sampling; /* the last two are the luma sampling factors */
    i64 restart_interval, table_offsets[3][3];             /* into the file; per component: quantization, DC, AC */
    i64 top, left, rows, columns;                          /* the crop */
    i64 mcu_top, mcu_left, mcu_rows, mcu_columns;          /* the MCUs that cover the crop and its margin */
    i64 stream_offset, restarts_offset, blocks_offset, pixels_offset; /* into `scratch` */
};

INLINE int get_blocks_per_mcu(const Jpeg &jpeg) { return jpeg.h_sampling * jpeg.v_sampling + jpeg.components - 1; }

INLINE int get_mcus_per_row(const Jpeg &jpeg) { return (jpeg.width - 1) / (8 * jpeg.h_sampling) + 1; }

INLINE int count_crop_blocks(const Jpeg &jpeg) { return jpeg.mcu_rows * jpeg.mcu_columns * get_blocks_per_mcu(jpeg); }

INLINE bool fits_in_bits(int value, int bits) { return -(1 << (bits - 1)) <= value && value < 1 << (bits - 1); }

struct alignas(16) BlockRow {
    short values[8];
};

/* Maps a coefficient's zigzag index to its row-major index in the block. */
CONSTANT_TABLE u8 NATURAL_ORDER[64] = {0,  1,  8,  16, 9,  2,  3,  10, 17, 24, 32, 25, 18, 11, 4,  5,
                                       12, 19, 26, 33, 40, 48, 41, 34, 27, 20, 13, 6,  7,  14, 21, 28,
                                       35, 42, 49, 56, 57, 50, 43, 36, 29, 22, 15, 23, 30, 37, 44, 51,
                                       58, 59, 52, 45, 38, 31, 39, 46, 53, 60, 61, 54, 47, 55, 62, 63};

struct DecodeTables {                      /* three DC tables, then three AC tables */
    u16 lookahead[6][1 << LOOKAHEAD_BITS]; /* length << 8 | symbol, or 0 for a longer code */
    int limit[6][17], base[6][17];
    u8 symbols[6][256];
    u16 quantizers[3][64];
};

struct ScanState { /* decoder state at a block boundary */
    u32 bit;
    int block_in_mcu; /* index of the next block within its MCU */
    /* Block count, then each component's sum of DC differences; may wrap after a wrong speculative start. */
    u32 sums[4];
};

INLINE int find_symbol(const DecodeTables &tables, int table, int next_bits, int min_length, int max_length) {
    for (int length = min_length; length <= max_length; length++)
        if (next_bits < tables.limit[table][length])
            return length << 8 |
                   tables.symbols[table][(tables.base[table][length] + (next_bits >> (16 - length))) & 255];
    return 0;
}

/* Decodes whole blocks from `state`, until a block starts at or after `end_bit` or has the index `end_block`. If
 * WRITE is true, stores the blocks that cover the crop, and sets `*error_flag` for corrupt data.
 */
template <bool WRITE>
INLINE ScanState decode_blocks(const Jpeg &jpeg, const DecodeTables &tables, u8 *scratch, ScanState state, u32 end_bit,
                               u32 end_block, int *error_flag) {
    const u32 *words = (const u32 *)(scratch + jpeg.stream_offset);
    const int luma_blocks = jpeg.h_sampling * jpeg.v_sampling, blocks_per_mcu = get_blocks_per_mcu(jpeg),
              mcus_per_row = get_mcus_per_row(jpeg);
    const int top = jpeg.mcu_top, left = jpeg.mcu_left, rows = jpeg.mcu_rows, columns = jpeg.mcu_columns;
    short *blocks = (short *)(scratch + jpeg.blocks_offset), *block = 0;
    u32 word = state.bit >> 5;
    u64 window = (u64)words[word] << 32 | words[word + 1];
    int k = 0, component = 0;
    bool is_corrupt = false;
    while (k || (state.bit < end_bit && state.sums[0] < end_block)) {
        if (state.bit >> 5 != word) window = window << 32 | words[++word + 1];
        u32 bits = window << (state.bit & 31) >> 32;
        if (!k) component = max_int(state.block_in_mcu - luma_blocks + 1, 0);
        int table = component + (k ? 3 : 0), code = tables.lookahead[table][bits >> (32 - LOOKAHEAD_BITS)];
        if (!code && !(code = find_symbol(tables, table, bits >> 16, LOOKAHEAD_BITS + 1, 16)))
            code = 16 << 8, is_corrupt = true;
        int length = code >> 8, size = code & 15, zero_run = code >> 4 & 15;
        int value = size ? bits << length >> (32 - size) : 0;
        if (size && value < 1 << (size - 1)) value -= (1 << size) - 1;
        state.bit += length + size;
        is_corrupt |= size > MAX_VALUE_BITS;
        if (!k) {
            value = component == 0   ? state.sums[1] += value
                    : component == 1 ? state.sums[2] += value
                                     : state.sums[3] += value;
            if (!fits_in_bits(value, 16)) value = 0, is_corrupt = true;
            if (WRITE) {
                int mcu = state.sums[0] / blocks_per_mcu, y = mcu / mcus_per_row - top, x = mcu % mcus_per_row - left;
                bool is_in_crop = y >= 0 && y < rows && x >= 0 && x < columns;
                block = is_in_crop ? blocks + 64 * ((i64)(y * columns + x) * blocks_per_mcu + state.block_in_mcu) : 0;
            }
        } else {
            k = size || zero_run == 15 ? k + zero_run : 63;
        }
        is_corrupt |= k > 63;
        if (WRITE && block && value && k <= 63) {
            value *= tables.quantizers[component][k];
            if (fits_in_bits(value, 15)) block[NATURAL_ORDER[k]] = value;
            else is_corrupt = true;
        }
        if (++k > 63)
            k = 0, state.sums[0]++,
            state.block_in_mcu = state.block_in_mcu + 1 == blocks_per_mcu ? 0 : state.block_in_mcu + 1;
    }
    if (WRITE && is_corrupt) *error_flag = 1;
    return state;
}

/* Removes stuffed zeros and restart markers from `in[start:end]`. Adds to the counts `bytes` and `markers`, and if
 * WRITE is true also fills `out` and `restart_bits`. Returns whether the chunk contains the EOI marker.
 */
template <bool WRITE>
INLINE bool unstuff_chunk(const u8 *in, int start, int end, int length, int &bytes, int &markers, u8 *out,
                          u32 *restart_bits) {
    int previous = start && start < end ? in[start - 1] : 0, current = start < end ? in[start] : 0;
    for (int i = start; i < end; i++) {
        int next = i + 1 < length ? in[i + 1] : 0;
        if (current == 0xFF && next == 0xD9) return true;
        if (current == 0xFF && next) {
            markers++;
            if (WRITE) restart_bits[markers] = 8 * bytes;
        } else if (previous != 0xFF) {
            if (WRITE) out[bytes ^ 3] = current; /* byte-swapped, so that a little-endian word has its bits in order */
            bytes++;
        }
        previous = current, current = next;
    }
    return false;
}

/* The first of two phases that fill `tables`. The second builds `lookahead`. */
INLINE void read_tables(const Jpeg &jpeg, const u8 *file, DecodeTables &tables) {
    auto read_byte = [&](i64 offset) -> int { return offset < jpeg.file_bytes ? file[offset] : 0; };
    auto get_table_offset = [&](int table) { return jpeg.table_offsets[table % 3][1 + table / 3]; };
    PARALLEL_FOR(table, 6) {
        for (int length = 1, code = 0, symbol_count = 0; length <= 16; length++, code <<= 1) {
            int count = read_byte(get_table_offset(table) + length - 1);
            tables.base[table][length] = symbol_count - code;
            code += count, symbol_count += count;
            tables.limit[table][length] = code << (16 - length);
        }
    }
    PARALLEL_FOR(i, 6 * 256) tables.symbols[i >> 8][i & 255] = read_byte(get_table_offset(i >> 8) + 16 + (i & 255));
    PARALLEL_FOR(i, 3 * 64) tables.quantizers[i >> 6][i & 63] = read_byte(jpeg.table_offsets[i >> 6][0] + (i & 63));
}

/* Huffman codes are self-synchronizing. Each chunk is therefore decoded from a speculative start, then again from the
 * end state of the previous chunk, until no start changes. Chunk r is final after at most r rounds.
 */
KERNEL(entropy)(const Jpeg *jpegs, const u8 *data, u8 *scratch, int *flags) {
    const Jpeg &jpeg = jpegs[IMAGE_INDEX];
    SHARED DecodeTables tables;
    SHARED ScanState ends[MAX_CHUNKS];
    SHARED u32 starts[MAX_CHUNKS];
    SHARED u8 start_blocks[MAX_CHUNKS], is_stale[MAX_CHUNKS], is_last[MAX_CHUNKS];
    SHARED int bytes[MAX_CHUNKS + 1], markers[MAX_CHUNKS + 1], shared_chunk_count, last_changed_round;
    const u8 *in = data + jpeg.file_offset + jpeg.scan_offset;
    u8 *stream = scratch + jpeg.stream_offset;
    u32 *restart_bits = (u32 *)(scratch + jpeg.restarts_offset);
    int *error_flag = flags + IMAGE_INDEX;
    const int length = jpeg.file_bytes - jpeg.scan_offset,
              chunk_bytes = max_int(MIN_CHUNK_BYTES, (length + MAX_CHUNKS - 1) / MAX_CHUNKS);
    const int blocks_per_mcu = get_blocks_per_mcu(jpeg), mcus_per_row = get_mcus_per_row(jpeg),
              interval = jpeg.restart_interval;
    const int mcu_count = mcus_per_row * ((jpeg.height - 1) / (8 * jpeg.v_sampling) + 1),
              interval_count = interval ? (mcu_count - 1) / interval + 1 : 1;
    const u32 block_count = mcu_count * blocks_per_mcu;

    read_tables(jpeg, data + jpeg.file_offset, tables);
    PARALLEL_FOR(i, 8 * count_crop_blocks(jpeg)) ((BlockRow *)(scratch + jpeg.blocks_offset))[i] = BlockRow{};
    PARALLEL_FOR(i, MAX_CHUNKS) {
        int byte_count = 0, marker_count = 0;
        is_last[i] = unstuff_chunk<false>(in, i * chunk_bytes, min_int((i + 1) * chunk_bytes, length), length,
                                          byte_count, marker_count, 0, 0);
        bytes[i + 1] = byte_count, markers[i + 1] = marker_count;
    }
    BARRIER;
    PARALLEL_FOR(i, 6 << LOOKAHEAD_BITS) {
        int table = i >> LOOKAHEAD_BITS, prefix = i & ((1 << LOOKAHEAD_BITS) - 1);
        tables.lookahead[table][prefix] =
            find_symbol(tables, table, prefix << (16 - LOOKAHEAD_BITS), 1, LOOKAHEAD_BITS);
    }
    PARALLEL_FOR(is_bytes, 2) {
        int *sums = is_bytes ? bytes : markers, count = 0;
        sums[0] = 0;
        do sums[count + 1] += sums[count];
        while (!is_last[count++] && count < MAX_CHUNKS);
        if (is_bytes) shared_chunk_count = count, last_changed_round = 0, restart_bits[0] = 0, *error_flag = 0;
    }
    BARRIER;
    const int chunk_count = shared_chunk_count;
    const u32 last_bit = 8 * bytes[chunk_count];
    if (markers[chunk_count] != interval_count - 1) {
        *error_flag = 1;
        return;
    }
    PARALLEL_FOR(i, chunk_count) {
        int byte_count = bytes[i], marker_count = markers[i];
        unstuff_chunk<true>(in, i * chunk_bytes, min_int((i + 1) * chunk_bytes, length), length, byte_count,
                            marker_count, stream, restart_bits);
        starts[i] = 8 * bytes[i], start_blocks[i] = 0, is_stale[i] = 1;
    }
    /* Padding, because a block that starts within the data is read to its end. */
    PARALLEL_FOR(i, MAX_BLOCK_BYTES + 16) stream[(bytes[chunk_count] + i) ^ 3] = 0;
    BARRIER;
    if (interval) { /* restart intervals are independent, so no speculation is needed */
        PARALLEL_FOR(index, interval_count) {
            int first = index * interval, end = min_int(first + interval, mcu_count);
            if ((end - 1) / mcus_per_row < jpeg.mcu_top || first / mcus_per_row >= jpeg.mcu_top + jpeg.mcu_rows)
                continue;
            u32 end_bit = index + 1 < interval_count ? restart_bits[index + 1] : last_bit,
                end_block = end * blocks_per_mcu;
            ScanState state =
                decode_blocks<true>(jpeg, tables, scratch, {restart_bits[index], 0, {(u32)(first * blocks_per_mcu)}},
                                    end_bit, end_block, error_flag);
            if (state.sums[0] != end_block || end_bit - state.bit > 7) *error_flag = 1;
        }
        return;
    }
    for (int round = 1; round <= chunk_count; round++) {
        PARALLEL_FOR(i, chunk_count)
            if (is_stale[i])
                ends[i] = decode_blocks<false>(jpeg, tables, scratch, {starts[i], start_blocks[i], {}},
                                               8 * bytes[i + 1], ~0u, 0);
        BARRIER;
        PARALLEL_FOR(i, chunk_count) {
            is_stale[i] = i && (starts[i] != ends[i - 1].bit || start_blocks[i] != ends[i - 1].block_in_mcu);
            if (is_stale[i])
                starts[i] = ends[i - 1].bit, start_blocks[i] = ends[i - 1].block_in_mcu, last_changed_round = round;
        }
        BARRIER;
        if (last_changed_round != round) break;
    }
    PARALLEL_FOR(field, 4)
        for (int i = 1; i < chunk_count; i++) ends[i].sums[field] += ends[i - 1].sums[field];
    BARRIER;
    PARALLEL_FOR(i, chunk_count) {
        ScanState start = i ? ends[i - 1] : ScanState{};
        ScanState state = decode_blocks<true>(jpeg, tables, scratch, start, 8 * bytes[i + 1], block_count, error_flag);
        if ((state.bit > last_bit && state.sums[0] > start.sums[0]) ||
            (i == chunk_count - 1 && state.sums[0] < block_count))
            *error_flag = 1;
    }
}
