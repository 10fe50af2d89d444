// Loaded into Triton and Open MPI, to keep private what they have no option for.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <netinet/in.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

extern void TRITONSERVER_ServerNew(void) __attribute__((weak));
#pragma weak dladdr  // Before glibc 2.34 it is in a library that Open MPI loads, but that other programs may not.

// Triton takes secrets only as arguments. `ps` shows the strings that the kernel was given, so pointing `argv` at
// the environment shows nothing. A script that starts Triton is left alone, since it would pass the secret on.
__attribute__((constructor)) static void take_arguments_from_environment(int argc, char **argv) {
  if (!TRITONSERVER_ServerNew) return;
  for (int i = 1; i < argc; i++) {
    char *mark = strstr(argv[i], "=@SPECSERVE_ARGUMENT_");
    char *argument = mark ? getenv(mark + 2) : NULL;
    if (argument) argv[i] = argument;
  }
}

// Boost creates each shared memory region under the umask, and then undoes that by setting the mode to 0644.
int fchmod(int file, mode_t mode) { return syscall(SYS_fchmod, file, mode & ~077); }

static int is_open_mpi(void *code) {
  // Its TCP components are either libraries of their own, or built into one of the others.
  static const char *const libraries[] = {"/mca_oob_tcp.", "/mca_btl_tcp.", "/libopen-rte.", "/libopen-pal."};
  Dl_info found;
  if (!dladdr || !dladdr(code, &found) || !found.dli_fname) return 0;
  for (size_t i = 0; i < sizeof libraries / sizeof *libraries; i++)
    if (strstr(found.dli_fname, libraries[i])) return 1;
  return 0;
}

// Open MPI listens on every address, even when it is told to use only the loopback interface.
int bind(int socket, __CONST_SOCKADDR_ARG given, socklen_t size) {
  const struct sockaddr *address = given.__sockaddr__;
  if (is_open_mpi(__builtin_return_address(0))) {
    if (address->sa_family == AF_INET && given.__sockaddr_in__->sin_addr.s_addr == INADDR_ANY) {
      struct sockaddr_in local = *given.__sockaddr_in__;
      local.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
      return syscall(SYS_bind, socket, &local, sizeof local);
    }
    if (address->sa_family == AF_INET6 && IN6_IS_ADDR_UNSPECIFIED(&given.__sockaddr_in6__->sin6_addr)) {
      struct sockaddr_in6 local = *given.__sockaddr_in6__;
      local.sin6_addr = in6addr_loopback;
      // This fails where IPv6 is turned off, as in most containers. No caller can reach the other address there.
      if (syscall(SYS_bind, socket, &local, sizeof local) == 0) return 0;
    }
  }
  return syscall(SYS_bind, socket, address, size);
}
