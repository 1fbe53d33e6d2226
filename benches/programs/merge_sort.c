// A recursive sort.

#include "rounds.h"

enum { COUNT = 10000 };
static unsigned numbers[COUNT], spare[COUNT];

static void merge(unsigned *all, int middle, int count) {
    int left = 0, right = middle;
    for (int at = 0; at < count; at++) {
        int takes_left = right == count || (left < middle && all[left] <= all[right]);
        spare[at] = takes_left ? all[left++] : all[right++];
    }
    for (int at = 0; at < count; at++) all[at] = spare[at];
}

static void sort(unsigned *all, int count) {
    if (count < 2) return;
    sort(all, count / 2);
    sort(all + count / 2, count - count / 2);
    merge(all, count / 2, count);
}

static unsigned play(unsigned seed) {
    for (int at = 0; at < COUNT; at++) numbers[at] = next_random(&seed);
    sort(numbers, COUNT);
    return numbers[COUNT / 3];
}
