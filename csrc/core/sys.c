#include "core/sys.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>
#ifdef __linux__
#include <sys/vfs.h>
#endif

#define MOST_PER_CALL ((int64_t)1 << 30) /* macOS refuses more than INT_MAX */

/* The kernels keep tiles on the stack, and musl's default is only 128 kB. The engine's threads also run the
 * Python code that reads remote stores, which expects the 8 MiB that glibc gives. */
enum { STACK_BYTES = 8 << 20 };

int (*npar_sys_fault)(npar_call call, size_t *size);

static bool sized_fault(npar_call call, size_t *size) {
    return npar_sys_fault && (errno = npar_sys_fault(call, size)) != 0;
}

static bool fault(npar_call call) { return sized_fault(call, &(size_t){0}); }

void *npar_list_reserve(npar_list *list, int64_t more, size_t item_size) {
    if (list->items && list->count + more <= list->capacity) return list->items;
    int64_t capacity = list->capacity ? 2 * list->capacity : 16;
    if (capacity < list->count + more) capacity = list->count + more;
    void *items = fault(NPAR_CALL_ALLOCATE) ? NULL : realloc(list->items, (size_t)capacity * item_size);
    if (!items) return NULL;
    list->capacity = capacity;
    return list->items = items;
}

void *npar_list_push(npar_list *list, size_t item_size) {
    if (!npar_list_reserve(list, 1, item_size)) return NULL;
    return (char *)list->items + (size_t)list->count++ * item_size;
}

void *npar_sys_zeroed(int64_t count, size_t item_size) {
    return fault(NPAR_CALL_ALLOCATE) ? NULL : calloc(count ? (size_t)count : 1, item_size);
}

void *npar_sys_buffer(int64_t size) {
    void *data;
    return fault(NPAR_CALL_ALLOCATE) || posix_memalign(&data, 4096, size ? (size_t)size : 1) ? NULL : data;
}

int npar_sys_thread(pthread_t *thread, void *(*function)(void *), void *argument) {
    if (fault(NPAR_CALL_THREAD)) return errno;
    pthread_attr_t attributes;
    int error = pthread_attr_init(&attributes);
    if (error) return error;
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    sigset_t blocked, before;
    sigfillset(&blocked);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    error = pthread_create(thread, &attributes, function, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    return error;
}

int64_t npar_sys_nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static int open_as(npar_call call, const char *path, int flags, int *fd) {
    do {
        *fd = fault(call) ? -1 : open(path, flags | O_CLOEXEC, 0666);
    } while (*fd < 0 && errno == EINTR);
    return *fd < 0 ? errno : 0;
}

int npar_sys_open(const char *path, int *fd) { return open_as(NPAR_CALL_OPEN, path, O_RDONLY, fd); }

/* Writes into blocks that are already allocated skip the bookkeeping for each. Other filesystems may do this
 * by writing zeros, or stop compressing. A failure is left for the writes to report. */
static void reserve(int fd, int64_t size) {
#ifdef __linux__
    enum { EXT4 = 0xEF53, XFS = 0x58465342 };
    struct statfs about;
    if (size >= 1 << 18 && !fstatfs(fd, &about) && (about.f_type == EXT4 || about.f_type == XFS))
        (void)fallocate(fd, FALLOC_FL_KEEP_SIZE, 0, size);
#else
    (void)fd, (void)size;
#endif
}

int npar_sys_create(const char *path, int64_t size, int *fd) {
    int flags = O_WRONLY | O_CREAT | O_EXCL;
    int error = open_as(NPAR_CALL_CREATE, path, flags, fd);
    if (error == EEXIST) error = unlink(path) ? errno : open_as(NPAR_CALL_CREATE, path, flags, fd);
    if (!error) reserve(*fd, size);
    return error;
}

int npar_sys_read(int fd, char *data, int64_t size, int64_t offset) {
    for (int64_t at = 0; at < size;) {
        size_t wanted = (size_t)(size - at < MOST_PER_CALL ? size - at : MOST_PER_CALL);
        ssize_t done = sized_fault(NPAR_CALL_READ, &wanted) ? -1 : pread(fd, data + at, wanted, offset + at);
        if (done == 0) return NPAR_END_OF_FILE;
        if (done < 0 && errno != EINTR) return errno;
        if (done > 0) at += done;
    }
    return 0;
}

bool npar_sys_writes_anywhere(int fd) {
#ifdef __linux__
    /* ext4, XFS, Btrfs, ZFS, tmpfs, overlayfs, NFS, Lustre, GPFS, Ceph, BeeGFS and Weka */
    static const uint32_t known[] = {0xEF53, 0x58465342, 0x9123683E, 0x2FC12FC1, 0x01021994, 0x794C7630,
                                     0x6969, 0x0BD00BD0, 0x47504653, 0x00C36400, 0x19830326, 0x18031977};
    struct statfs about;
    if (fstatfs(fd, &about)) return false;
    for (size_t i = 0; i < sizeof known / sizeof *known; i++)
        if ((uint32_t)about.f_type == known[i]) return true;
    return false;
#else
    (void)fd;
    return false;
#endif
}

int npar_sys_write(int fd, const char *data, int64_t size, int64_t offset) {
    for (int64_t at = 0; at < size;) {
        size_t wanted = (size_t)(size - at < MOST_PER_CALL ? size - at : MOST_PER_CALL);
        ssize_t done = sized_fault(NPAR_CALL_WRITE, &wanted) ? -1
                       : offset < 0                          ? write(fd, data + at, wanted)
                                                             : pwrite(fd, data + at, wanted, offset + at);
        if (done == 0) return ENOSPC;
        if (done < 0 && errno != EINTR) return errno;
        if (done > 0) at += done;
    }
    return 0;
}

/* A filesystem with nothing to flush, or no way to, is not a failed write. */
static int flush_error(void) { return errno == EINVAL || errno == ENOSYS || errno == ENOTSUP ? 0 : errno; }

int npar_sys_write_back(int fd, int64_t offset, int64_t size, bool wait) {
#ifdef __linux__
    unsigned flags =
        SYNC_FILE_RANGE_WRITE | (wait ? SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WAIT_AFTER : 0);
    /* The kernel reports a failed write-back once, so an error here would not reach a later fsync. */
    while (size > 0 && (fault(NPAR_CALL_FLUSH) || sync_file_range(fd, offset, size, flags)))
        if (errno != EINTR) return flush_error();
#else
    (void)fd, (void)offset, (void)size, (void)wait;
#endif
    return 0;
}

void npar_sys_uncache(int fd, int64_t offset, int64_t size) {
#ifdef POSIX_FADV_DONTNEED
    if (size > 0) posix_fadvise(fd, offset, size, POSIX_FADV_DONTNEED);
#else
    (void)fd, (void)offset, (void)size;
#endif
}

int64_t npar_sys_disk_reads(void) {
    struct rusage usage;
    return getrusage(RUSAGE_SELF, &usage) ? 0 : (int64_t)usage.ru_inblock * 512;
}

int64_t npar_sys_sleeps(void) {
#ifdef RUSAGE_THREAD
    struct rusage usage;
    return getrusage(RUSAGE_THREAD, &usage) ? 0 : usage.ru_nvcsw;
#else
    return 0;
#endif
}

int npar_sys_flush(int fd) {
#ifdef F_FULLFSYNC
    if (fcntl(fd, F_FULLFSYNC) == 0) return 0;
#endif
    while (fault(NPAR_CALL_FLUSH) || fsync(fd))
        if (errno != EINTR) return flush_error();
    return 0;
}

int npar_sys_close(int fd) {
    /* The descriptor is gone whatever close says, so it is never retried. */
    return (close(fd) || fault(NPAR_CALL_CLOSE)) && errno != EINTR ? errno : 0;
}
