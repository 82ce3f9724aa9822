/* The engine's allocations and system calls, in one place so that tests can make any of them fail. Those
 * that return an int give 0 or an errno. All retry interruptions and short transfers. */
#ifndef NPAR_SYS_H
#define NPAR_SYS_H

#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef enum {
    NPAR_CALL_ALLOCATE,
    NPAR_CALL_THREAD,
    NPAR_CALL_OPEN,
    NPAR_CALL_CREATE,
    NPAR_CALL_READ,
    NPAR_CALL_WRITE,
    NPAR_CALL_FLUSH,
    NPAR_CALL_CLOSE,
    NPAR_CALL_COUNT
} npar_call;

/* Null outside tests. Runs before each call, which fails with the errno that it returns unless that is 0.
 * It may lower `*size` to shorten a read or a write. */
extern int (*npar_sys_fault)(npar_call call, size_t *size);

/* A growing array; all zeros is an empty one. Release it with free(items). */
typedef struct {
    void *items;
    int64_t count, capacity;
} npar_list;

/* These return null on failure. */
void *npar_list_push(npar_list *list, size_t item_size);
void *npar_list_reserve(npar_list *list, int64_t more, size_t item_size); /* returns the items */
void *npar_sys_zeroed(int64_t count, size_t item_size);
void *npar_sys_buffer(int64_t size); /* aligned to a page, and resident only where it is touched */

/* The one way to start a thread. It starts with signals blocked, so that they reach the caller. */
int npar_sys_thread(pthread_t *thread, void *(*function)(void *), void *argument);
int64_t npar_sys_nanoseconds(void);

#define NPAR_END_OF_FILE (-1)

int npar_sys_open(const char *path, int *fd);
/* May also return NPAR_END_OF_FILE. */
int npar_sys_read(int fd, char *data, int64_t size, int64_t offset);
/* The bytes that this process has read from storage rather than from the page cache. */
int64_t npar_sys_disk_reads(void);

/* Makes an empty file that is to grow to `size`. Whatever had the name is unlinked, so a link is never
 * written through. */
int npar_sys_create(const char *path, int64_t size, int *fd);
/* An offset of -1 appends. */
int npar_sys_write(int fd, const char *data, int64_t size, int64_t offset);
/* Whether the filesystem is known to take writes out of order, as a mount of object storage does not. */
bool npar_sys_writes_anywhere(int fd);
/* How often the calling thread has had to wait for something other than a processor. */
int64_t npar_sys_sleeps(void);
/* Starts writing a range to disk and, with `wait`, waits for that. Does nothing where there is no way to. */
int npar_sys_write_back(int fd, int64_t offset, int64_t size, bool wait);
void npar_sys_uncache(int fd, int64_t offset, int64_t size);
int npar_sys_flush(int fd);
int npar_sys_close(int fd);

#endif
