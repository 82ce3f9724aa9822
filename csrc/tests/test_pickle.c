/* tests/formats compares the values with a twin's. Here the sanitizers watch damaged input and failing
 * allocations. */
#include <errno.h>

#include "tests/fixtures.h"
#include "tests/pickle_reading.h"

#define RECORD(fields) "h\x00)\x81}(" fields "ub"
#define SIZE "h\x01K\x02J\xff\xff\xff\x7f\x86\x85R"

/* clang-format off */
static const char sample[] =
    "\x80\x04(" "cm\nRecord\n\x94" "ctorch\nSize\n\x94" "1"
    RECORD("U\x13state_dict_metadata}(U\x01w"
        RECORD("U\x0aproperties" RECORD("U\x05" "dtypectorch\nint8\n") "U\x04size" SIZE
               "U\x06" "chunks]" RECORD("U\x07offsets" SIZE "U\x05sizes" SIZE) "r\xff\xff\x00\x00" "aj\xff\xff\x00\x00" "a") "u"
        "U\x0cstorage_data}" RECORD("U\x03" "fqnU\x01wU\x06offset" SIZE)
            RECORD("U\x0drelative_pathU\x02\xc3\xa9U\x06offsetK\x00U\x06length\x8a\x09\x01\x00\x00\x00\x01\x00\x00\x00\x00") "s"
        "U\x0cplanner_data}U\x01wU\x01wK\x03\x86s"
        "U\x01x(\x8f(K\x01\x90(G12345678\x91" "c_codecs\nencode\nU\x01xU\x06latin1\x86R"
        "ccollections\nOrderedDict\n]NN\x86" "a\x85RNQt") ".";
/* clang-format on */

enum { LENGTH = sizeof sample - 1 };

static int until_fault;

static int fail_nth(npar_call call, size_t *size) {
    (void)call, (void)size;
    return --until_fault == 0 ? ENOMEM : 0;
}

int main(void) {
    reading sound = read_all(sample, LENGTH);
    REQUIRE(sound.verdict == NPAR_SOUND && sound.chunks == 2 && sound.rows == 9);

    arena memory = guarded(LENGTH);
    for (int64_t size = 0; size < LENGTH; size++)
        REQUIRE(read_all(memcpy(memory.end - size, sample, (size_t)size), size).verdict == NPAR_MALFORMED);
    for (int round = 0; round < 20000; round++) {
        char *data = memcpy(memory.end - LENGTH, sample, LENGTH);
        for (int64_t left = 1 + below(3); left > 0; left--)
            data[below(LENGTH)] = below(2) ? (char)noise() : sample[below(LENGTH)];
        REQUIRE(read_all(data, LENGTH).verdict <= NPAR_MALFORMED);
    }
    npar_sys_fault = fail_nth;
    for (int nth = 1; until_fault <= 0; nth++) {
        until_fault = nth;
        npar_verdict verdict = read_all(sample, LENGTH).verdict;
        REQUIRE(verdict == (until_fault > 0 ? NPAR_SOUND : NPAR_EXHAUSTED));
    }
    return 0;
}
