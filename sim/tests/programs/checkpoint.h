/* Prints the return addresses that the C library's unwinder finds above its caller. */
#include <execinfo.h>
#include <stdio.h>

#define NOINLINE __attribute__((noinline))

#ifdef __cplusplus
extern "C"
#endif
NOINLINE __attribute__((used)) void checkpoint(void) {
    void *addresses[64];
    int count = backtrace(addresses, 64);
    printf("at");
    for (int i = 1; i < count; i++) printf(" %lx", (unsigned long)addresses[i]);
    puts("");
}
