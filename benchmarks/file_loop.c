/* The limit for a conversion that writes one file: two threads that read it and write it, and do nothing
 * else. Usage: file_loop FROM TO */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

enum { TILE = 1 << 18 };

static int from, to;
static atomic_long next;

static void *copy(void *unused) {
    char *tile = aligned_alloc(4096, TILE);
    for (;;) {
        long at = atomic_fetch_add(&next, TILE);
        ssize_t size = pread(from, tile, TILE, at);
        if (size == 0) return unused;
        if (size < 0 || pwrite(to, tile, (size_t)size, at) != size) exit(1);
    }
}

int main(int count, char **arguments) {
    if (count != 3) return 2;
    from = open(arguments[1], O_RDONLY);
    to = open(arguments[2], O_WRONLY | O_CREAT | O_EXCL, 0666);
    if (from < 0 || to < 0) return 1;
    fallocate(to, FALLOC_FL_KEEP_SIZE, 0, lseek(from, 0, SEEK_END));
    pthread_t other;
    if (pthread_create(&other, NULL, copy, NULL)) return 1;
    copy(NULL);
    return pthread_join(other, NULL);
}
