/* Preloaded into a test's process: logs, slows or fails the calls that touch one folder, whether Python or
 * the core makes them. It needs glibc. tests/faults/system.py sets the variables. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { OPEN, READ, CREATE, WRITE, FLUSH, CLOSE, MKDIR, RENAME, REMOVE, ALTER, ALLOCATE, THREAD };

char folder[4096], journal[1 << 20];
const char *core_start, *core_end;
long counted, forbidden; /* sets of calls */
long first, last;        /* the counted calls that fail, from 0 */
long failure;            /* an errno, or minus a signal */
long flaky, read_microseconds, write_microseconds;
atomic_long count, logged, turn;

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static int fails(int call) {
    if (forbidden >> call & 1) return errno = EPERM;
    if (!(counted >> call & 1)) return 0;
    long n = count++;
    if (n < first || n > last) return 0;
    if (failure > 0) return errno = (int)failure;
    return kill(getpid(), (int)-failure);
}

static int at_path(int call, const char *path) {
    if (!*folder || strncmp(path, folder, strlen(folder))) return 0;
    char line[4200];
    long size = snprintf(line, sizeof line, "%d %s\n", call, path + strlen(folder));
    long at = atomic_fetch_add(&logged, size);
    if (at + size < (long)sizeof journal) memcpy(journal + at, line, (size_t)size);
    if (call == READ && read_microseconds) usleep((useconds_t)read_microseconds);
    if ((call == WRITE || call == ALTER) && write_microseconds) usleep((useconds_t)write_microseconds);
    if (flaky && (call == READ || call == WRITE) && turn++ % 3 == 0) return errno = EINTR;
    return fails(call);
}

static int at_descriptor(int call, int fd) {
    char link[32], path[4096] = {0};
    if (!*folder) return 0;
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    return readlink(link, path, sizeof path - 1) > 0 && at_path(call, path);
}

static size_t shortened(size_t size) { return flaky ? size / 2 + size % 2 : size; }

int open64(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    int mode = flags & O_CREAT ? va_arg(rest, int) : 0;
    va_end(rest);
    int call = (flags & O_ACCMODE) == O_RDONLY ? OPEN : flags & O_EXCL || access(path, F_OK) ? CREATE : ALTER;
    return at_path(call, path) ? -1 : REAL(open64)(path, flags, mode);
}

ssize_t pread64(int fd, void *data, size_t size, off64_t offset) {
    return at_descriptor(READ, fd) ? -1 : REAL(pread64)(fd, data, shortened(size), offset);
}

ssize_t write(int fd, const void *data, size_t size) {
    return at_descriptor(WRITE, fd) ? -1 : REAL(write)(fd, data, shortened(size));
}

/* Flushes are not passed on, as the tests would only wait for the disk. */
int fsync(int fd) { return at_descriptor(FLUSH, fd) ? -1 : 0; }

int close(int fd) {
    int flags = fcntl(fd, F_GETFL);
    int error = flags >= 0 && (flags & O_ACCMODE) == O_WRONLY && at_descriptor(CLOSE, fd) ? errno : 0;
    return REAL(close)(fd) || (error && (errno = error)) ? -1 : 0;
}

int mkdir(const char *path, mode_t mode) { return at_path(MKDIR, path) ? -1 : REAL(mkdir)(path, mode); }
int rename(const char *from, const char *to) { return at_path(RENAME, to) ? -1 : REAL(rename)(from, to); }
int unlink(const char *path) { return at_path(REMOVE, path) ? -1 : REAL(unlink)(path); }
int rmdir(const char *path) { return at_path(REMOVE, path) ? -1 : REAL(rmdir)(path); }
int chmod(const char *path, mode_t mode) { return at_path(ALTER, path) ? -1 : REAL(chmod)(path, mode); }
int ftruncate64(int fd, off64_t size) { return at_descriptor(ALTER, fd) ? -1 : REAL(ftruncate64)(fd, size); }

int unlinkat(int fd, const char *name, int flags) {
    return at_descriptor(REMOVE, fd) ? -1 : REAL(unlinkat)(fd, name, flags);
}

ssize_t pwrite64(int fd, const void *data, size_t size, off64_t offset) {
    return at_descriptor(ALTER, fd) ? -1 : REAL(pwrite64)(fd, data, size, offset);
}

int pthread_create(pthread_t *thread, const pthread_attr_t *how, void *(*run)(void *), void *argument) {
    return fails(THREAD) ? errno : REAL(pthread_create)(thread, how, run, argument);
}

/* Only the core's allocations fail: CPython does not promise to survive the failure of its own. */
static int denied(const char *caller) { return caller >= core_start && caller < core_end && fails(ALLOCATE); }

void *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t), *__libc_memalign(size_t, size_t);

void *calloc(size_t items, size_t size) {
    return denied(__builtin_return_address(0)) ? NULL : __libc_calloc(items, size);
}

void *realloc(void *data, size_t size) {
    return denied(__builtin_return_address(0)) ? NULL : __libc_realloc(data, size);
}

int posix_memalign(void **data, size_t alignment, size_t size) {
    return denied(__builtin_return_address(0)) || !(*data = __libc_memalign(alignment, size)) ? ENOMEM : 0;
}
