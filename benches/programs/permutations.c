// Visits every permutation, through a callback.

#include "rounds.h"

static void swap(int *a, int *b) {
    int first = *a;
    *a = *b;
    *b = first;
}

static void score(const int *items, unsigned *total) { *total = *total * 5 + items[0] * items[3]; }

static void permute(int *items, int count, void (*visit)(const int *, unsigned *), unsigned *total) {
    if (count == 1) return visit(items, total);
    for (int at = 0; at < count; at++) {
        swap(&items[at], &items[count - 1]);
        permute(items, count - 1, visit, total);
        swap(&items[at], &items[count - 1]);
    }
}

static unsigned play(unsigned seed) {
    int items[8];
    for (int at = 0; at < 8; at++) items[at] = next_random(&seed) % 100;
    unsigned total = 0;
    permute(items, 8, score, &total);
    return total;
}
