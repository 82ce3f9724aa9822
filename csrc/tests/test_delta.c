#include <string.h>

#include "core/delta.h"
#include "tests/fixtures.h"

enum { LARGE = 5 << 20 };

static arena sent, kept, held, wire;

/* Every buffer ends at an unreadable page. */
static char *last(arena memory, int64_t bytes) { return memory.end - bytes; }

static int64_t expected_length(const char *a, const char *b, int64_t bytes, int64_t word) {
    int64_t length = 8;
    for (int64_t start = 0; start < bytes; start += NPAR_DELTA_SPAN) {
        int64_t span = bytes - start < NPAR_DELTA_SPAN ? bytes - start : NPAR_DELTA_SPAN, sparse = 0;
        for (int64_t at = start; at < start + span; at += word)
            if (memcmp(a + at, b + at, (size_t)word) != 0) sparse += 2 + word;
        length += 2 + (sparse < span ? sparse : span);
    }
    return length;
}

/* Garbles a delta or cuts it short. Whatever is applied stays inside the message, and is known to be wrong.
 */
static void check_malformed(npar_message target, const char *truth, const char *delta, int64_t length) {
    int64_t room = below(2) ? length : below(length + 1);
    char *moved = memmove(last(wire, room), delta, (size_t)room);
    for (int64_t left = below(4); room > 0 && left > 0; left--)
        moved[below(below(2) || room < 16 ? room : 16)] = (char)noise();
    bool exact = true;
    REQUIRE(npar_delta_apply(target, moved, room, 3, &exact) <= room);
    REQUIRE(!exact || memcmp(target.data, truth, (size_t)target.bytes) == 0);
}

static void check(int64_t bytes, int64_t word, int64_t changes) {
    npar_message message = {last(sent, bytes), bytes, word}, target = {last(held, bytes), bytes, word};
    char *old = last(kept, bytes), *delta = last(wire, npar_delta_room(bytes));
    memcpy(old, message.data, (size_t)bytes);
    memcpy(target.data, old, (size_t)bytes);
    for (; bytes > 0 && changes > 0; changes--) message.data[below(bytes)] ^= (char)(1 << below(8));

    int64_t length = expected_length(message.data, old, bytes, word);
    REQUIRE(npar_delta_find(delta, message, old, false, 1) == length);
    REQUIRE(memcmp(old, target.data, (size_t)bytes) == 0);
    REQUIRE(npar_delta_find(delta, message, old, true, 3) == length);
    REQUIRE(memcmp(old, message.data, (size_t)bytes) == 0);
    bool exact = false;
    REQUIRE(npar_delta_apply(target, delta, length, 3, &exact) == length && exact);
    REQUIRE(memcmp(target.data, message.data, (size_t)bytes) == 0);

    if (bytes > 0) target.data[below(bytes)] ^= 1;
    REQUIRE(npar_delta_apply(target, delta, length, 3, &exact) == length);
    REQUIRE(exact == (memcmp(target.data, message.data, (size_t)bytes) == 0));
    check_malformed(target, message.data, delta, length);
}

int main(void) {
    sent = guarded(LARGE), kept = guarded(LARGE), held = guarded(LARGE);
    wire = guarded((size_t)npar_delta_room(LARGE));
    for (npar_cpu level = 0; level < NPAR_CPU_COUNT; level++) {
        if (!npar_cpu_use(level)) continue;
        for (int64_t word = 1; word <= 4; word *= 2) {
            for (int64_t count = 0; count < 200; count++) check(count * word, word, below(count + 1));
            for (int round = 0; round < 40; round++) {
                int64_t count = below(3 * NPAR_DELTA_SPAN / word);
                check(count * word, word, 2 * count >> below(8));
            }
        }
    }
    check(LARGE - 4, 4, LARGE / 200); /* on several threads */
    return 0;
}
