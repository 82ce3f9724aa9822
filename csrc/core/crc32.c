/* Polynomials are bit-reversed: the top bit of 32 is x^0. The fast variants keep several 16-byte lanes
 * congruent to the data so far, and fold each onto the data one stride ahead with two carry-less products.
 * What is left at the end goes through the tables. */
#include "core/crc32.h"

#include <pthread.h>
#include <string.h>

#include "core/cpu.h"

#define POLYNOMIAL 0xEDB88320u
#define ONE 0x80000000u

static struct {
    uint32_t slices[8][256];
    uint32_t squares[67];              /* x^(2^i) */
    uint64_t fold_128[2], fold_256[2]; /* the multipliers that move a lane that many bytes ahead */
} tables;

static uint32_t times_x(uint32_t a) { return (a >> 1) ^ (POLYNOMIAL & -(a & 1)); }

static uint32_t times(uint32_t a, uint32_t b) {
    uint32_t product = 0;
    for (; a; a <<= 1, b = times_x(b)) product ^= b & -(a >> 31);
    return product;
}

/* a * x^(n * 2^scale) */
static uint32_t times_power(uint32_t a, uint64_t n, int scale) {
    for (; n; n >>= 1, scale++)
        if (n & 1) a = times(a, tables.squares[scale]);
    return a;
}

static void make_fold(uint64_t fold[2], uint64_t bytes) {
    fold[0] = times_power(ONE, 8 * bytes + 31, 0);
    fold[1] = times_power(ONE, 8 * bytes - 33, 0);
}

static void make_tables(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t value = byte;
        for (int slice = 0; slice < 8; slice++) {
            for (int bit = 0; bit < 8; bit++) value = times_x(value);
            tables.slices[slice][byte] = value;
        }
    }
    tables.squares[0] = ONE >> 1;
    for (int i = 1; i < 67; i++) tables.squares[i] = times(tables.squares[i - 1], tables.squares[i - 1]);
    make_fold(tables.fold_128, 128);
    make_fold(tables.fold_256, 256);
}

static void need_tables(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, make_tables);
}

static uint32_t update_portable(uint32_t state, const uint8_t *data, int64_t size) {
    for (; size >= 8; size -= 8, data += 8) {
        uint32_t next = 0;
        for (int i = 0; i < 4; i++)
            next ^=
                tables.slices[7 - i][(uint8_t)(data[i] ^ state >> 8 * i)] ^ tables.slices[3 - i][data[4 + i]];
        state = next;
    }
    for (; size; size--) state = state >> 8 ^ tables.slices[0][(uint8_t)(state ^ *data++)];
    return state;
}

#if defined(__x86_64__)
#include <immintrin.h>

__attribute__((target("avx2,pclmul"))) static uint32_t update_pclmul(uint32_t state, const uint8_t *data,
                                                                     int64_t size) {
    __m128i lanes[8], fold = _mm_loadu_si128((const void *)tables.fold_128);
    memcpy(lanes, data, sizeof lanes);
    lanes[0] = _mm_xor_si128(lanes[0], _mm_cvtsi32_si128((int)state));
    for (data += 128, size -= 128; size >= 128; data += 128, size -= 128)
        for (int64_t i = 0; i < 8; i++)
            lanes[i] = _mm_clmulepi64_si128(lanes[i], fold, 0x00) ^
                       _mm_clmulepi64_si128(lanes[i], fold, 0x11) ^
                       _mm_loadu_si128((const void *)(data + 16 * i));
    uint8_t rest[sizeof lanes];
    for (int64_t i = 0; i < 8; i++) _mm_storeu_si128((void *)(rest + 16 * i), lanes[i]);
    return update_portable(update_portable(0, rest, sizeof rest), data, size);
}

__attribute__((target("avx2,vpclmulqdq"))) static uint32_t
update_vpclmul_256(uint32_t state, const uint8_t *data, int64_t size) {
    __m256i lanes[8], fold = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)tables.fold_256));
    for (int64_t i = 0; i < 8; i++) lanes[i] = _mm256_loadu_si256((const void *)(data + 32 * i));
    lanes[0] ^= _mm256_setr_epi32((int)state, 0, 0, 0, 0, 0, 0, 0);
    for (data += 256, size -= 256; size >= 256; data += 256, size -= 256)
        for (int64_t i = 0; i < 8; i++)
            lanes[i] = _mm256_clmulepi64_epi128(lanes[i], fold, 0x00) ^
                       _mm256_clmulepi64_epi128(lanes[i], fold, 0x11) ^
                       _mm256_loadu_si256((const void *)(data + 32 * i));
    uint8_t rest[sizeof lanes];
    for (int64_t i = 0; i < 8; i++) _mm256_storeu_si256((void *)(rest + 32 * i), lanes[i]);
    return update_portable(update_portable(0, rest, sizeof rest), data, size);
}

__attribute__((target("avx512f,vpclmulqdq"))) static uint32_t
update_vpclmul_512(uint32_t state, const uint8_t *data, int64_t size) {
    __m512i lanes[4], fold = _mm512_broadcast_i32x4(_mm_loadu_si128((const void *)tables.fold_256));
    for (int64_t i = 0; i < 4; i++) lanes[i] = _mm512_loadu_si512(data + 64 * i);
    lanes[0] ^= _mm512_maskz_set1_epi32(1, (int)state);
    for (data += 256, size -= 256; size >= 256; data += 256, size -= 256)
        for (int64_t i = 0; i < 4; i++)
            lanes[i] = _mm512_clmulepi64_epi128(lanes[i], fold, 0x00) ^
                       _mm512_clmulepi64_epi128(lanes[i], fold, 0x11) ^ _mm512_loadu_si512(data + 64 * i);
    uint8_t rest[sizeof lanes];
    for (int64_t i = 0; i < 4; i++) _mm512_storeu_si512(rest + 64 * i, lanes[i]);
    return update_portable(update_portable(0, rest, sizeof rest), data, size);
}

static uint32_t update(uint32_t state, const uint8_t *data, int64_t size) {
    npar_cpu level = size < 256 ? NPAR_CPU_PORTABLE : npar_cpu_level();
    if (level == NPAR_CPU_PORTABLE) return update_portable(state, data, size);
    /* Short runs gain nothing from wider lanes, which also keeps the narrow variant tested on any CPU. */
    if (size < 512 || !__builtin_cpu_supports("vpclmulqdq")) return update_pclmul(state, data, size);
    return (level == NPAR_CPU_AVX512 ? update_vpclmul_512 : update_vpclmul_256)(state, data, size);
}

#elif defined(__aarch64__) && defined(__ORDER_LITTLE_ENDIAN__) &&                                            \
    __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ && (defined(__linux__) || defined(__APPLE__))
#include <arm_neon.h>
#ifdef __linux__
#include <sys/auxv.h>
#define HAS_PMULL (getauxval(AT_HWCAP) & HWCAP_PMULL)
#else
#define HAS_PMULL 1
#endif
#ifdef __clang__
#define WITH_PMULL __attribute__((target("aes")))
#else
#define WITH_PMULL __attribute__((target("+crypto")))
#endif

WITH_PMULL static uint32_t update_pmull(uint32_t state, const uint8_t *data, int64_t size) {
    poly64x2_t fold = vreinterpretq_p64_u64(vld1q_u64(tables.fold_128));
    uint8x16_t lanes[8];
    for (int64_t i = 0; i < 8; i++) lanes[i] = vld1q_u8(data + 16 * i);
    lanes[0] ^= vreinterpretq_u8_u32(vsetq_lane_u32(state, vdupq_n_u32(0), 0));
    for (data += 128, size -= 128; size >= 128; data += 128, size -= 128)
        for (int64_t i = 0; i < 8; i++) {
            poly64x2_t lane = vreinterpretq_p64_u8(lanes[i]);
            lanes[i] = vreinterpretq_u8_p128(vmull_p64(vgetq_lane_p64(lane, 0), vgetq_lane_p64(fold, 0))) ^
                       vreinterpretq_u8_p128(vmull_high_p64(lane, fold)) ^ vld1q_u8(data + 16 * i);
        }
    uint8_t rest[sizeof lanes];
    for (int64_t i = 0; i < 8; i++) vst1q_u8(rest + 16 * i, lanes[i]);
    return update_portable(update_portable(0, rest, sizeof rest), data, size);
}

static uint32_t update(uint32_t state, const uint8_t *data, int64_t size) {
    if (size >= 256 && npar_cpu_level() == NPAR_CPU_NEON && HAS_PMULL) return update_pmull(state, data, size);
    return update_portable(state, data, size);
}

#else
#define update update_portable
#endif

uint32_t npar_crc32(const void *data, int64_t size) {
    need_tables();
    return ~update(~0u, data, size);
}

uint32_t npar_crc32_share(uint32_t part, int64_t after) {
    need_tables();
    return times_power(part, (uint64_t)after, 3);
}
