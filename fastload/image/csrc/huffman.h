/* Huffman decoding of the blocks of a baseline JPEG. */
#pragma once

#include "blocks.h"

enum { LOOKAHEAD_BITS = 10, MAX_VALUE_BITS = 12, END_OF_BLOCK = 128, INVALID = 255 };

/* A Huffman code and the `size` value bits after it. `advance` is the number of coefficients that it covers. */
typedef struct {
    uint8_t bits, code_bits, size, advance;
} Symbol;

/* Two AC symbols decoded by one table lookup. If the lookahead bits determine only one, it is both first and last. */
typedef struct {
    uint8_t bits, advance; /* totals of both symbols */
    uint8_t first_bits, first_advance;
    int16_t first_value;
    uint16_t offset; /* added to the pair's bits, cancels the codes and leaves the last value */
} SymbolPair;

typedef struct {
    SymbolPair pairs[1 << LOOKAHEAD_BITS]; /* indexed like `lookahead`; filled by build_symbol_pairs */
    Symbol lookahead[1 << LOOKAHEAD_BITS]; /* indexed by the next bits; `bits` is 0 for a longer code */
    Symbol symbols[256];                   /* in code order */
    int limit[17], base[17]; /* by code length: one past the last code, and the offset from code to symbol index */
} HuffmanTable;

static Symbol create_symbol(int value, int length, int is_ac) {
    int size = is_ac ? value & 15 : value, zeros = value >> 4;
    if (size > MAX_VALUE_BITS) return (Symbol){length, length, 0, INVALID};
    return (Symbol){length + size, length, size, !is_ac ? 1 : size || zeros == 15 ? zeros + 1 : END_OF_BLOCK};
}

/* `segment` holds the code count of each length, then the values, within `capacity` bytes. Returns 0 if invalid. */
static int build_huffman_table(const uint8_t *segment, Size capacity, int is_ac, HuffmanTable *table) {
    int code = 0, count = 0, filled = 0;
    if (capacity < 16) return 0;
    for (int length = 1; length <= 16; length++, code *= 2) {
        int end = count + segment[length - 1];
        table->base[length] = count - code;
        table->limit[length] = code += segment[length - 1];
        if (end > 256 || 16 + end > capacity || code > 1 << length) return 0;
        for (; count < end; count++) {
            Symbol symbol = table->symbols[count] = create_symbol(segment[16 + count], length, is_ac);
            int copies = length <= LOOKAHEAD_BITS ? 1 << (LOOKAHEAD_BITS - length) : 0;
            for (int i = 0; i < copies; i++) table->lookahead[filled + i] = symbol;
            filled += copies;
        }
    }
    memset(table->lookahead + filled, 0, ((1 << LOOKAHEAD_BITS) - filled) * sizeof(Symbol));
    return 1;
}

/* The next bits are the most significant of `buffer`. The input has no stuffed bytes, and is padded for over-reads. */
typedef struct {
    const uint8_t *next;
    uint64_t buffer;
    unsigned count;
} BitReader;

/* Fills the buffer to at least 56 bits: enough for two symbols, or for two pairs and the next lookup. */
INLINE void refill_bits(BitReader *bits) {
    uint64_t word;
    memcpy(&word, bits->next, 8);
    bits->buffer |= (__BYTE_ORDER__ == __ORDER_BIG_ENDIAN__ ? word : __builtin_bswap64(word)) >> bits->count;
    bits->next += (63 - bits->count) >> 3;
    bits->count |= 56;
}

static __attribute__((noinline)) const Symbol *find_long_symbol(const HuffmanTable *table, uint64_t buffer) {
    static const Symbol invalid = {16, 16, 0, INVALID};
    for (int length = LOOKAHEAD_BITS + 1; length <= 16; length++) {
        int code = buffer >> (64 - length);
        if (code < table->limit[length]) return &table->symbols[table->base[length] + code];
    }
    return &invalid;
}

INLINE int decode_value(const Symbol *symbol, uint64_t buffer) {
    uint64_t value_bits = buffer << symbol->code_bits;
    int64_t negative = (int64_t)~value_bits >> 63; /* a leading 0 bit marks a negative value, whose bits are inverted */
    return (int64_t)((value_bits ^ negative) >> 1 >> (63 - symbol->size) ^ negative) - negative;
}

INLINE void skip_bits(BitReader *bits, unsigned count) {
    bits->buffer <<= count;
    bits->count -= count;
}

INLINE const Symbol *peek_symbol(const HuffmanTable *table, uint64_t buffer) {
    const Symbol *symbol = &table->lookahead[buffer >> (64 - LOOKAHEAD_BITS)];
    return __builtin_expect(!symbol->bits, 0) ? find_long_symbol(table, buffer) : symbol;
}

/* Adds a block's DC difference to `*dc`. Returns 0 for corrupt data, or if abs(`*dc`) exceeds `max_magnitude`. */
INLINE int read_dc(BitReader *bits, const HuffmanTable *table, int *dc, int max_magnitude) {
    refill_bits(bits);
    const Symbol *symbol = peek_symbol(table, bits->buffer);
    *dc += decode_value(symbol, bits->buffer);
    skip_bits(bits, symbol->bits);
    return symbol->advance != INVALID && abs(*dc) <= max_magnitude;
}

/* The `bits` and `advance` of `last` are measured from the start of `first`. */
INLINE SymbolPair create_pair(Symbol first, Symbol last, uint64_t buffer) {
    uint16_t offset = decode_value(&last, buffer) - (buffer >> (-last.bits & 63));
    return (SymbolPair){last.bits, last.advance, first.bits, first.advance, decode_value(&first, buffer), offset};
}

/* Returns the bits that determine a pair's `offset`: the code and the sign. The other value bits may be beyond the
 * lookahead.
 */
INLINE int count_prefix_bits(Symbol symbol) { return symbol.code_bits + (symbol.size > 0); }

static void build_symbol_pairs(HuffmanTable *table) {
    for (unsigned index = 0; index < 1 << LOOKAHEAD_BITS;) {
        Symbol first = table->lookahead[index],
               next = table->lookahead[index << first.bits & ((1 << LOOKAHEAD_BITS) - 1)];
        Symbol last = {first.bits + next.bits, first.bits + next.code_bits, next.size, first.advance + next.advance};
        int is_pair = first.advance < END_OF_BLOCK && next.bits && next.advance != INVALID &&
                      count_prefix_bits(last) <= LOOKAHEAD_BITS;
        if (!is_pair) last = first;
        /* Exits the fast path like an end of block; read_block then checks `bits`. */
        SymbolPair pair = {.advance = INVALID};
        if (first.bits && count_prefix_bits(last) <= LOOKAHEAD_BITS)
            pair = create_pair(first, last, (uint64_t)index << (64 - LOOKAHEAD_BITS));
        int copies = is_pair || (pair.bits && first.advance == END_OF_BLOCK)
                         ? 1 << (LOOKAHEAD_BITS - count_prefix_bits(last))
                         : 1;
        while (copies--) table->pairs[index++] = pair;
    }
}

static __attribute__((noinline)) const SymbolPair *find_long_pair(const HuffmanTable *table, uint64_t buffer,
                                                                  SymbolPair *pair) {
    Symbol symbol = *peek_symbol(table, buffer);
    *pair = create_pair(symbol, symbol, buffer);
    return pair;
}

/* Consumes `pair` and returns 1, or returns 0 without consuming it if it reaches the end of the block. */
INLINE int consume_pair(BitReader *bits, const SymbolPair *pair, Size *last, int16_t *block) {
    Size next = *last + pair->advance;
    unsigned count = pair->bits;
    if (__builtin_expect(next >= 63, 0)) return 0;
    if (block) {
        block[COEFFICIENT_INDICES[*last + pair->first_advance]] = pair->first_value;
        block[COEFFICIENT_INDICES[next]] = (bits->buffer >> (-count & 63)) + pair->offset;
    }
    *last = next;
    skip_bits(bits, count);
    return 1;
}

/* Decodes one block: updates `*dc`, and fills zeroed `block` unless it is NULL. Returns 0 for corrupt data.
 *
 * Each table lookup depends on the previous one, so decoding two symbols per lookup shortens the critical path.
 */
INLINE int read_block(BitReader *bits, const HuffmanTable *dc_table, const HuffmanTable *ac_table, int *dc,
                      int16_t *block) {
    if (!read_dc(bits, dc_table, dc, INT16_MAX)) return 0;
    if (block) block[0] = *dc;
    SymbolPair long_pair;
    const SymbolPair *pair;
    Size last = 0;
    for (;;) {
        pair = &ac_table->pairs[bits->buffer >> (64 - LOOKAHEAD_BITS)];
        refill_bits(bits); /* after the lookup, so that the lookup does not depend on it */
        if (consume_pair(bits, pair, &last, block)) {
            pair = &ac_table->pairs[bits->buffer >> (64 - LOOKAHEAD_BITS)];
            if (consume_pair(bits, pair, &last, block)) continue;
        }
        if (__builtin_expect(pair->bits, 1)) break;
        pair = find_long_pair(ac_table, bits->buffer, &long_pair);
        if (!consume_pair(bits, pair, &last, block)) break;
    }
    if (block) {
        block[COEFFICIENT_INDICES[min_int(last + pair->first_advance, 64)]] = pair->first_value;
        block[COEFFICIENT_INDICES[min_int(last + pair->advance, 64)]] =
            (bits->buffer >> (-pair->bits & 63)) + pair->offset;
    }
    int first_ends_block = last + pair->first_advance >= 63; /* if so, the second symbol belongs to the next block */
    last += first_ends_block ? pair->first_advance : pair->advance;
    skip_bits(bits, first_ends_block ? pair->first_bits : pair->bits);
    return last == 63 || (END_OF_BLOCK <= last && last < INVALID);
}
