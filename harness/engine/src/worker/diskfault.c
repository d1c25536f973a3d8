// Injects disk faults into a worker, with no help from the library under test. It is loaded with
// LD_PRELOAD, and steered through a file that disk_fault.rs maps too.
//
// The fault model. A point is one call that changes something below the case's folder.
//   full:  the call fails with ENOSPC. Removing a file needs no space, so that is no point.
//   short: a write stores half of its bytes, and the next write fails with ENOSPC.
//   kill:  the process gets SIGKILL before the call, or halfway through a write.
// Writes through a memory map, through stdio or by a raw system call are not seen. A kill keeps
// the page cache, so it tests the order of calls and not a loss of power.
//
// On request it also notes the size of each file in that folder that is opened for reading.
//
// It also guards a user's checkpoint. A call that would change a file directly in one of the folders
// of OFFCHECK_READ_ONLY, each of which ends in a newline, fails with EROFS.
//
// A user's program is confined by the kernel. If such a call of its is refused, the path goes to the
// file OFFCHECK_REFUSED and the process is killed, so that it cannot carry on without a word.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#define MOST_FILES 256

enum Mode { OFF, FULL, SHORT, KILL };
enum Call { CHANGE, REMOVAL, WRITE };
enum Fate { PROCEED, FAIL, HALVE };

static volatile struct Control {
  uint64_t mode, at, count, fired, heard;
  char folder[PATH_MAX];
  uint64_t watching, opened;
  struct { uint64_t inode, size; } files[MOST_FILES];
} *control;

#define REAL(name) ({ static typeof(&name) real; real ? real : (real = dlsym(RTLD_NEXT, #name)); })

// A worker that was forked from a shared parent calls this again, with a file of its own.
__attribute__((constructor)) void offcheck_attach(void) {
  const char *file = getenv("OFFCHECK_DISK_FAULTS");
  int fd = file ? open(file, O_RDWR | O_CLOEXEC) : -1;
  if (fd < 0) return;
  void *shared = mmap(NULL, sizeof *control, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (shared != MAP_FAILED) control = shared;
  close(fd);
}

// `path` is absolute, or relative to the descriptor `fd`, or NULL for the file `fd` itself.
static int in_folder(int fd, const char *path) {
  char link[32], resolved[PATH_MAX] = {0};
  if (!path || path[0] != '/') {
    snprintf(link, sizeof link, fd == AT_FDCWD ? "/proc/self/cwd" : "/proc/self/fd/%d", fd);
    if (readlink(link, resolved, sizeof resolved - 1) < 0) return 0;
    path = resolved;
  }
  const char *folder = (const char *)control->folder;
  return strncmp(path, folder, strlen(folder)) == 0;
}

static int is_listed(const char *folders, char *file) {
  // The kernel lets a program use shared memory, whose calls do not come here. Files there are not its own.
  const char *refused = getenv("OFFCHECK_REFUSED"), shared[] = "/dev/shm/";
  if (refused && strstr(file, shared) == file && strstr(refused, shared) != refused) return 1;
  size_t length = strrchr(file, '/') - file;
  for (const char *end; folders && (end = strchr(folders, '\n')); folders = end + 1)
    if ((size_t)(end - folders) == length && strncmp(folders, file, length) == 0) return 1;
  return 0;
}

// Whether the name `path` is guarded, or the file that it links to.
static int is_guarded(int fd, const char *path) {
  const char *folders = getenv("OFFCHECK_READ_ONLY");
  char name[PATH_MAX + 32], resolved[PATH_MAX + 1];
  if (!(folders || getenv("OFFCHECK_REFUSED")) || !path) return 0;
  if (path[0] == '/' || fd == AT_FDCWD) snprintf(name, sizeof name, "%s%s", path[0] == '/' ? "" : "./", path);
  else snprintf(name, sizeof name, "/proc/self/fd/%d/%s", fd, path);
  int guarded = realpath(name, resolved) && is_listed(folders, resolved);
  strrchr(name, '/')[1] = 0;
  guarded = guarded || (realpath(name, resolved) && is_listed(folders, strcat(resolved, "/")));
  if (guarded) errno = EROFS;
  return guarded;
}

static int checked(int result, int fd, const char *path) {
  const char *file = getenv("OFFCHECK_REFUSED");
  if (result >= 0 || !file || !path || (errno != EACCES && errno != EROFS)) return result;
  // A shell tries the terminal as it starts, and does without.
  if (strcmp(path, "/dev/tty") == 0) return result;
  char link[32], folder[PATH_MAX] = {0};
  snprintf(link, sizeof link, fd == AT_FDCWD ? "/proc/self/cwd" : "/proc/self/fd/%d", fd);
  int is_relative = path[0] != '/' && readlink(link, folder, sizeof folder - 1) > 0;
  dprintf(REAL(open)(file, O_WRONLY | O_CREAT | O_APPEND, 0600), "%s%s%s\n", folder, is_relative ? "/" : "", path);
  return raise(SIGKILL);
}

static enum Fate fate(enum Call call, int fd, const char *path) {
  if (!control) return PROCEED;
  control->heard = 1;
  enum Mode mode = control->mode;
  if (mode == OFF || (mode == SHORT && call != WRITE) || (mode == FULL && call == REMOVAL)) return PROCEED;
  if (!in_folder(fd, path)) return PROCEED;
  uint64_t point = __atomic_fetch_add(&control->count, 1, __ATOMIC_SEQ_CST);
  int after_short = mode == SHORT && control->fired && point == control->at + 1;
  if (point != control->at && !after_short) return PROCEED;
  control->fired = 1;
  if (call == WRITE && mode != FULL && !after_short) return HALVE;
  if (mode == KILL) raise(SIGKILL);
  errno = ENOSPC;
  return FAIL;
}

static ssize_t halved(ssize_t written) {
  if (control->mode == KILL) raise(SIGKILL);
  return written;
}

// `size` is the parameter that counts the bytes, or the buffers, to write.
#define WRITES(name, parameters, arguments, size)     \
  ssize_t name parameters {                           \
    enum Fate now = fate(WRITE, fd, NULL);            \
    if (now == FAIL) return -1;                       \
    if (now == PROCEED) return REAL(name) arguments;  \
    size = size / 2 + size % 2;                       \
    return halved(REAL(name) arguments);              \
  }

WRITES(write, (int fd, const void *data, size_t n), (fd, data, n), n)
WRITES(pwrite, (int fd, const void *data, size_t n, off_t at), (fd, data, n, at), n)
WRITES(pwrite64, (int fd, const void *data, size_t n, off64_t at), (fd, data, n, at), n)
WRITES(writev, (int fd, const struct iovec *parts, int n), (fd, parts, n), n)
WRITES(sendfile, (int fd, int from, off_t *at, size_t n), (fd, from, at, n), n)
WRITES(sendfile64, (int fd, int from, off64_t *at, size_t n), (fd, from, at, n), n)
WRITES(copy_file_range, (int from, off64_t *a, int fd, off64_t *b, size_t n, unsigned flags), (from, a, fd, b, n, flags), n)

#define CHANGES(name, parameters, arguments, call, fd, path)                                  \
  int name parameters {                                                                       \
    int refused = is_guarded(fd, path) || fate(call, fd, path) == FAIL;                       \
    return checked(refused ? -1 : REAL(name) arguments, fd, path);                            \
  }
#define MOVES(name, parameters, arguments, a, b)                                              \
  int name parameters {                                                                       \
    int refused = is_guarded(a, from) || is_guarded(b, to) || fate(CHANGE, b, to) == FAIL;    \
    return checked(refused ? -1 : REAL(name) arguments, b, to);                               \
  }
#define CHECKS(name, parameters, arguments, fd, path) \
  int name parameters { return checked(is_guarded(fd, path) ? -1 : REAL(name) arguments, fd, path); }
#define STREAMS(name)                                                          \
  FILE *name(const char *path, const char *mode) {                             \
    const char *written = strpbrk(mode, "wa+") ? path : NULL;                  \
    FILE *stream = is_guarded(AT_FDCWD, written) ? NULL : REAL(name)(path, mode); \
    checked(stream ? 0 : -1, AT_FDCWD, written);                               \
    return stream;                                                             \
  }

CHECKS(mkdirat, (int fd, const char *path, mode_t mode), (fd, path, mode), fd, path)
CHECKS(rmdir, (const char *path), (path), AT_FDCWD, path)
CHECKS(symlink, (const char *from, const char *to), (from, to), AT_FDCWD, to)
CHECKS(truncate64, (const char *path, off64_t n), (path, n), AT_FDCWD, path)
STREAMS(fopen)
STREAMS(fopen64)
CHANGES(fsync, (int fd), (fd), CHANGE, fd, NULL)
CHANGES(fdatasync, (int fd), (fd), CHANGE, fd, NULL)
CHANGES(ftruncate, (int fd, off_t n), (fd, n), CHANGE, fd, NULL)
CHANGES(ftruncate64, (int fd, off64_t n), (fd, n), CHANGE, fd, NULL)
CHANGES(mkdir, (const char *path, mode_t mode), (path, mode), CHANGE, AT_FDCWD, path)
MOVES(rename, (const char *from, const char *to), (from, to), AT_FDCWD, AT_FDCWD)
MOVES(renameat, (int a, const char *from, int b, const char *to), (a, from, b, to), a, b)
CHANGES(link, (const char *from, const char *to), (from, to), CHANGE, AT_FDCWD, to)
CHANGES(linkat, (int a, const char *from, int b, const char *to, int flags), (a, from, b, to, flags), CHANGE, b, to)
CHANGES(unlink, (const char *path), (path), REMOVAL, AT_FDCWD, path)
CHANGES(unlinkat, (int fd, const char *path, int flags), (fd, path, flags), REMOVAL, fd, path)

static int noted(int opened, int flags, int fd, const char *path) {
  struct stat file;
  if (opened < 0 || !control || !control->watching) return opened;
  if ((flags & O_ACCMODE) != O_RDONLY || !in_folder(fd, path)) return opened;
  if (fstat(opened, &file) != 0 || !S_ISREG(file.st_mode)) return opened;
  uint64_t at = 0, count = control->opened;
  while (at < count && control->files[at].inode != file.st_ino) at++;
  if (at == count && at < MOST_FILES) {
    control->files[at].inode = file.st_ino;
    control->files[at].size = file.st_size;
    control->opened = at + 1;
  }
  return opened;
}

#define OPENS(name, fd, ...)                                                      \
  {                                                                               \
    va_list rest;                                                                 \
    va_start(rest, flags);                                                        \
    int creates = (flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE;          \
    mode_t mode = creates ? va_arg(rest, mode_t) : 0;                             \
    va_end(rest);                                                                 \
    const char *written = creates || (flags & O_ACCMODE) != O_RDONLY ? path : NULL; \
    if (is_guarded(fd, written)) return checked(-1, fd, path);                    \
    if ((creates || (flags & O_TRUNC)) && fate(CHANGE, fd, path) == FAIL) return -1; \
    return noted(checked(REAL(name)(__VA_ARGS__, flags, mode), fd, written), flags, fd, path); \
  }

int open(const char *path, int flags, ...) OPENS(open, AT_FDCWD, path)
int open64(const char *path, int flags, ...) OPENS(open64, AT_FDCWD, path)
int openat(int fd, const char *path, int flags, ...) OPENS(openat, fd, fd, path)
int openat64(int fd, const char *path, int flags, ...) OPENS(openat64, fd, fd, path)
