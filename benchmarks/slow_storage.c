/* Preloaded, it delays every read and write by 2 ms, as a network's filesystem might. It needs glibc. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static void delay(int fd) {
    if (fd > STDERR_FILENO) usleep(2000);
}

ssize_t pread64(int fd, void *data, size_t size, off64_t offset) {
    delay(fd);
    return REAL(pread64)(fd, data, size, offset);
}

ssize_t pwrite64(int fd, const void *data, size_t size, off64_t offset) {
    delay(fd);
    return REAL(pwrite64)(fd, data, size, offset);
}

ssize_t write(int fd, const void *data, size_t size) {
    delay(fd);
    return REAL(write)(fd, data, size);
}
