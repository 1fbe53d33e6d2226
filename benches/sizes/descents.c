// descents COUNT DEPTH: goes down a recursion that often and that deep, and then calls `finish`.

#include <stdlib.h>

__attribute__((noinline)) static int descend(int depth) {
    volatile int here = depth;
    return depth ? descend(depth - 1) ^ here : 0;
}

__attribute__((noinline)) static void finish(void) { __asm__ volatile(""); }

int main(int argc, char **argv) {
    for (int left = atoi(argv[1]), depth = atoi(argv[2]); left > 0; left--) descend(depth);
    finish();
}
