// A program defines `play`, one round of a few milliseconds, and this repeats it.
//
// Usually the first argument says how often, and the checksum is printed. With -DROUNDS=N the
// program needs no C library, and exits with the checksum's low byte.

static unsigned play(unsigned seed);

static inline unsigned next_random(unsigned *state) {
    *state = *state * 1664525 + 1013904223;
    return *state >> 8;
}

static unsigned checksum(unsigned rounds) {
    unsigned sum = 0;
    for (unsigned round = 0; round < rounds; round++) {
        // Keeps the compiler from working out a round in advance.
        volatile unsigned seed = round;
        sum = sum * 31 + play(seed);
    }
    return sum ^ sum >> 8 ^ sum >> 16;
}

#ifdef ROUNDS
__attribute__((force_align_arg_pointer)) void _start(void) {
    unsigned code = checksum(ROUNDS) & 255;
#ifdef __x86_64__
    __asm__ volatile("syscall" : : "a"(60), "D"(code));
#else
    __asm__ volatile("int $0x80" : : "a"(1), "b"(code));
#endif
}
#else
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv) {
    printf("%u\n", checksum(argc > 1 ? atoi(argv[1]) : 1));
}
#endif
