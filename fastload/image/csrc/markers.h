/* Counts and splices the restart markers in a JPEG's entropy-coded data. */
#pragma once

#include "image.h"

/* Counts the restart markers from `offset` to the EOI marker. Returns -1 if one is out of sequence, or if any other
 * marker precedes EOI.
 */
static Size count_restart_markers(const uint8_t *data, Size length, Size offset) {
    for (Size count = 0; offset < length - 1;) {
        const uint8_t *prefix = memchr(data + offset, 0xFF, length - 1 - offset);
        if (!prefix) break;
        if (prefix[1] == 0xD9) return count;
        if (prefix[1] && prefix[1] != 0xD0 + count++ % 8) break;
        offset = prefix - data + 2;
    }
    return -1;
}

/* Copies the header, then `interval_count` restart intervals from each of the ascending `first_intervals`, and
 * renumbers their markers. Returns the output length, or 0 for a missing or unexpected marker. `out` holds `length`
 * bytes.
 */
static Size splice_intervals(const uint8_t *in, Size length, Size scan_offset, const int64_t *first_intervals,
                             Size row_count, Size interval_count, uint8_t *out) {
    Size offset = scan_offset, interval_index = 0, out_length = scan_offset, marker_count = 0;
    memcpy(out, in, scan_offset);
    for (Size row = 0; row < row_count; row++) {
        if (first_intervals[row] < interval_index) return 0;
        while (interval_index < first_intervals[row] + interval_count) {
            Size start = offset;
            do {
                const uint8_t *prefix = offset < length - 1 ? memchr(in + offset, 0xFF, length - 1 - offset) : NULL;
                if (!prefix) return 0;
                offset = prefix - in + 2;
            } while (!in[offset - 1]);
            int is_last = row == row_count - 1 && interval_index == first_intervals[row] + interval_count - 1;
            if (in[offset - 1] != 0xD0 + interval_index % 8 && !(is_last && in[offset - 1] == 0xD9)) return 0;
            if (interval_index++ < first_intervals[row]) continue;
            memcpy(out + out_length, in + start, offset - start);
            out_length += offset - start;
            out[out_length - 1] = is_last ? 0xD9 : 0xD0 + marker_count++ % 8;
        }
    }
    return out_length;
}
