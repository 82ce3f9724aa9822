/* The fastest ways known to us to copy a large buffer, for benchmarks/kernels.py to take the best of. Built
 * with -march=native. Both buffers are page-aligned and `bytes` is a multiple of 16 kB. */
#include <stddef.h>
#include <string.h>

#ifdef __x86_64__
#include <immintrin.h>
#endif

enum { LINE = 64, PAGE = 4096, WAYS = 4 };

static inline void stream_line(char *dst, const char *src) {
#if defined(__AVX512F__)
    _mm512_stream_si512((void *)dst, _mm512_load_si512(src));
#elif defined(__AVX__)
    for (int at = 0; at < LINE; at += 32)
        _mm256_stream_si256((void *)(dst + at), _mm256_load_si256((const void *)(src + at)));
#else
    memcpy(dst, src, LINE);
#endif
}

void by_memcpy(char *dst, const char *src, size_t bytes) { memcpy(dst, src, bytes); }

void by_streaming(char *dst, const char *src, size_t bytes) {
    for (size_t at = 0; at < bytes; at += LINE) stream_line(dst + at, src + at);
    __sync_synchronize();
}

void by_streaming_with_prefetch(char *dst, const char *src, size_t bytes) {
    for (size_t at = 0; at < bytes; at += LINE) {
        __builtin_prefetch(src + at + PAGE / 2);
        stream_line(dst + at, src + at);
    }
    __sync_synchronize();
}

void by_streaming_four_pages(char *dst, const char *src, size_t bytes) {
    for (size_t start = 0; start < bytes; start += WAYS * PAGE)
        for (size_t at = start; at < start + PAGE; at += LINE)
            for (size_t way = 0; way < WAYS; way++) stream_line(dst + at + way * PAGE, src + at + way * PAGE);
    __sync_synchronize();
}

/* Not a copy: it repeats the first line, so it takes the time that the writes alone need. */
void fill_by_streaming(char *dst, const char *src, size_t bytes) {
    for (size_t at = 0; at < bytes; at += LINE) stream_line(dst + at, src);
    __sync_synchronize();
}

void by_string_move(char *dst, const char *src, size_t bytes) {
#ifdef __x86_64__
    __asm__ volatile("rep movsb" : "+D"(dst), "+S"(src), "+c"(bytes) : : "memory");
#else
    memmove(dst, src, bytes);
#endif
}
