/* Includes the header named by SIMD_HEADER twice: once for AVX2, and once for AVX-512.
 *
 * Most instructions operate within 128-bit lanes, so only cross-lane operations need a macro for each width.
 */
#ifdef __x86_64__

#define NAME(name) name##_avx2
#define TARGET AVX2
#define Vector __m256i
#define VECTOR_BYTES 32
#define SIMD(name) _mm256_##name
#define ADD_PRODUCTS(sums, a, b) _mm256_add_epi32(sums, _mm256_madd_epi16(a, b))
#define LOAD_LANES(source, stride) \
    _mm256_inserti128_si256(_mm256_castsi128_si256(LOAD_LANE(source)), LOAD_LANE(source + stride), 1)
#define LOAD_LANE_PAIRS(source, stride) _mm256_loadu_si256((const __m256i *)(source))
#define EVEN_LANES(a, b) _mm256_permute2x128_si256(a, b, 0x20)
#define ODD_LANES(a, b) _mm256_permute2x128_si256(a, b, 0x31)
#define LOAD_LANE(source) _mm_loadu_si128((const __m128i *)(source))
#include SIMD_HEADER
#include "forget.h"

#define NAME(name) name##_avx512
#define TARGET AVX512
#define Vector __m512i
#define VECTOR_BYTES 64
#define SIMD(name) _mm512_##name
#define ADD_PRODUCTS _mm512_dpwssd_epi32
#define LOAD_LANES(source, stride)                                                                                    \
    INSERT_LANE(                                                                                                      \
        INSERT_LANE(INSERT_LANE(_mm512_broadcast_i32x4(LOAD_LANE(source)), 1, source, stride), 2, source, stride), 3, \
        source, stride)
#define INSERT_LANE(v, lane, source, stride) \
    _mm512_mask_broadcast_i32x4(v, 15 << 4 * lane, LOAD_LANE(source + lane * (stride)))
#define LOAD_LANE_PAIRS(source, stride)                                                       \
    _mm512_inserti64x4(_mm512_castsi256_si512(_mm256_loadu_si256((const __m256i *)(source))), \
                       _mm256_loadu_si256((const __m256i *)(source + stride)), 1)
#define EVEN_LANES(a, b) _mm512_permutex2var_epi64(a, (__m512i){0, 1, 8, 9, 4, 5, 12, 13}, b)
#define ODD_LANES(a, b) _mm512_permutex2var_epi64(a, (__m512i){2, 3, 10, 11, 6, 7, 14, 15}, b)
#include SIMD_HEADER
#include "forget.h"

#endif
#undef SIMD_HEADER
