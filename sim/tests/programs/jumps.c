/* The ways in which a C function exits other than by an ordinary return. */
#include "checkpoint.h"
#include <alloca.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>

static jmp_buf jump_buffer;
static volatile int sink;

NOINLINE static void recurse_and_longjmp(int depth) {
    memset(alloca(depth + 1), depth, depth + 1);
    if (depth == 0) {
        checkpoint();
        if (sink == 0) longjmp(jump_buffer, 1);
    } else {
        recurse_and_longjmp(depth - 1);
    }
    sink++;
}

NOINLINE static int last_of_chain(int n) { checkpoint(); return n + sink; }
NOINLINE static int middle_of_chain(int n) { return last_of_chain(n * 3); }

/* In 32-bit code the callee pops the hidden pointer, with `ret 4`. */
struct wide { long parts[6]; };
NOINLINE struct wide make_wide(long n) { checkpoint(); return (struct wide){{n, n + 1}}; }

static int compare_ints(const void *a, const void *b) {
    checkpoint();
    return *(const int *)a - *(const int *)b;
}

int main(void) {
    if (!setjmp(jump_buffer)) recurse_and_longjmp(20);
    checkpoint();
    printf("%d %ld\n", middle_of_chain(sink + 2), make_wide(sink).parts[1]);
    int numbers[] = {5, 3, 9, 1};
    qsort(numbers, 4, sizeof *numbers, compare_ints);
    /* Its trampoline is code that is written on the stack. */
    for (int bias = 0; bias < 3; bias++) {
        int add_bias(int n) { checkpoint(); return n + bias; }
        int (*volatile pointer)(int) = add_bias;
        printf("%d\n", pointer(numbers[bias]));
    }
    return numbers[3];
}
