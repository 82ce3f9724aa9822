/* Each span is compared or changed, and fingerprinted, while it is in the L1 cache. */
#include "core/delta.h"

#include <stdatomic.h>

#include "core/kernels.h"
#include "core/matrix.h"
#include "core/threads.h"

enum {
    FINGERPRINT_BYTES = 8,
    CHUNK_SPANS = 64,       /* what a thread takes at a time */
    THREAD_BYTES = 2 << 20, /* the least that is worth starting a thread for */
};

typedef struct {
    npar_message message;
    char *delta, *kept;
    bool update;
    _Atomic int64_t next_chunk;
    _Atomic uint64_t fingerprint;
    atomic_bool malformed;
} pass;

static int64_t spans_in(int64_t bytes) { return (bytes + NPAR_DELTA_SPAN - 1) / NPAR_DELTA_SPAN; }
static int64_t header_bytes(int64_t bytes) { return FINGERPRINT_BYTES + 2 * spans_in(bytes); }
int64_t npar_delta_room(int64_t bytes) { return header_bytes(bytes) + bytes; }

static int64_t span_bytes(const pass *self, int64_t span) {
    return npar_min(NPAR_DELTA_SPAN, self->message.bytes - span * NPAR_DELTA_SPAN);
}

NPAR_INLINE int64_t load_short(const char *src, int64_t index) {
    uint16_t value;
    memcpy(&value, src + 2 * index, sizeof value);
    return value;
}

static int64_t count_of(const pass *self, int64_t span) {
    return load_short(self->delta + FINGERPRINT_BYTES, span);
}

/* The length of the bodies of the spans from `first` up to `end`. */
static int64_t body_bytes(const pass *self, int64_t first, int64_t end) {
    int64_t sum = 0;
    for (int64_t span = first; span < end; span++) {
        int64_t count = count_of(self, span);
        sum += count == NPAR_DELTA_WHOLE ? span_bytes(self, span) : count * (2 + self->message.word);
    }
    return sum;
}

static int64_t chunk_end(const pass *self, int64_t first) {
    return npar_min(first + CHUNK_SPANS, spans_in(self->message.bytes));
}

static uint64_t span_fingerprint(const pass *self, int64_t span) {
    int64_t word = self->message.word, start = span * NPAR_DELTA_SPAN, count = span_bytes(self, span) / word;
    npar_dtype dtype = word == 1 ? NPAR_RAW8 : word == 2 ? NPAR_RAW16 : NPAR_RAW32;
    npar_matrix row = {self->message.data + start, count * word, word, dtype};
    return npar_matrix_fingerprint(&row, 1, count, (uint64_t)(start / word), (uint64_t)count);
}

static void run(pass *self, void (*work)(void *arg, int worker), int threads) {
    npar_run_threads((int)npar_min(threads, 1 + self->message.bytes / THREAD_BYTES), work, self);
}

/* ---- Finding ---- */

NPAR_INLINE void gather(int64_t word, char *values, const char *src, const uint16_t *positions, int64_t count,
                        char *kept) {
    for (int64_t i = 0; i < count; i++) {
        int64_t at = positions[i] * word;
        memcpy(values + i * word, src + at, (size_t)word);
        if (kept) memcpy(kept + at, src + at, (size_t)word);
    }
}

static void find_span(pass *self, int64_t span, char *body) {
    uint16_t positions[NPAR_DELTA_SPAN / 3 + NPAR_DIFFER_SLACK];
    const char *src = self->message.data + span * NPAR_DELTA_SPAN;
    char *kept = self->kept + span * NPAR_DELTA_SPAN;
    int64_t word = self->message.word, bytes = span_bytes(self, span), most = (bytes - 1) / (2 + word);
    int64_t count = npar_active_kernels()->differ(positions, most, src, kept, bytes / word, word);
    if (count > most) {
        count = NPAR_DELTA_WHOLE;
        memcpy(body, src, (size_t)bytes);
        if (self->update) memcpy(kept, src, (size_t)bytes);
    } else {
        memcpy(body, positions, 2 * (size_t)count);
        NPAR_WITH_WORD(word, gather, body + 2 * count, src, positions, count, self->update ? kept : NULL)
    }
    memcpy(self->delta + FINGERPRINT_BYTES + 2 * span, &(uint16_t){(uint16_t)count}, 2);
}

/* Where a chunk's bodies are put at first: as if all the spans before it were whole. */
static char *loose_bodies(const pass *self, int64_t first) {
    return self->delta + header_bytes(self->message.bytes) + first * NPAR_DELTA_SPAN;
}

static void find_chunks(void *arg, int worker) {
    (void)worker;
    pass *self = arg;
    uint64_t sum = 0;
    for (int64_t first; (first = self->next_chunk++ * CHUNK_SPANS) < spans_in(self->message.bytes);) {
        char *body = loose_bodies(self, first);
        for (int64_t span = first; span < chunk_end(self, first); span++) {
            sum += span_fingerprint(self, span);
            find_span(self, span, body);
            body += body_bytes(self, span, span + 1);
        }
    }
    self->fingerprint += sum;
}

int64_t npar_delta_find(char *delta, npar_message message, char *kept, bool update, int threads) {
    pass self = {.message = message, .delta = delta, .kept = kept, .update = update};
    run(&self, find_chunks, threads);
    memcpy(delta, &(uint64_t){self.fingerprint}, FINGERPRINT_BYTES);
    int64_t length = header_bytes(message.bytes);
    for (int64_t first = 0; first < spans_in(message.bytes); first += CHUNK_SPANS) {
        int64_t bytes = body_bytes(&self, first, chunk_end(&self, first));
        memmove(delta + length, loose_bodies(&self, first), (size_t)bytes);
        length += bytes;
    }
    return length;
}

/* ---- Applying ---- */

NPAR_INLINE void scatter(int64_t word, pass *self, char *dst, int64_t bytes, const char *body,
                         int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        int64_t at = load_short(body, i) * word;
        if (at < bytes)
            memcpy(dst + at, body + 2 * count + i * word, (size_t)word);
        else
            self->malformed = true;
    }
}

static void apply_span(pass *self, int64_t span, const char *body) {
    char *dst = self->message.data + span * NPAR_DELTA_SPAN;
    int64_t count = count_of(self, span), bytes = span_bytes(self, span);
    if (count == NPAR_DELTA_WHOLE)
        memcpy(dst, body, (size_t)bytes);
    else
        NPAR_WITH_WORD(self->message.word, scatter, self, dst, bytes, body, count)
}

static void apply_chunks(void *arg, int worker) {
    (void)worker;
    pass *self = arg;
    const char *body = self->delta + header_bytes(self->message.bytes);
    uint64_t sum = 0;
    for (int64_t first, span = 0;
         (first = self->next_chunk++ * CHUNK_SPANS) < spans_in(self->message.bytes);) {
        body += body_bytes(self, span, first); /* those that other threads took */
        for (span = first; span < chunk_end(self, first); span++) {
            apply_span(self, span, body);
            sum += span_fingerprint(self, span);
            body += body_bytes(self, span, span + 1);
        }
    }
    self->fingerprint += sum;
}

int64_t npar_delta_apply(npar_message message, const char *delta, int64_t room, int threads, bool *exact) {
    pass self = {.message = message, .delta = (char *)delta};
    *exact = false;
    int64_t length = header_bytes(message.bytes);
    if (length > room) return 0;
    length += body_bytes(&self, 0, spans_in(message.bytes));
    if (length > room) return 0;
    run(&self, apply_chunks, threads);
    *exact = !self.malformed && memcmp(delta, &(uint64_t){self.fingerprint}, FINGERPRINT_BYTES) == 0;
    return length;
}
