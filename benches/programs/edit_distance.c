// Fills a table, row by row.

#include "rounds.h"

enum { LENGTH = 500 };
static char first[LENGTH], second[LENGTH];
static int table[LENGTH + 1][LENGTH + 1];

static unsigned play(unsigned seed) {
    for (int at = 0; at < LENGTH; at++) {
        first[at] = next_random(&seed) % 5;
        second[at] = next_random(&seed) % 5;
        table[0][at + 1] = table[at + 1][0] = at + 1;
    }
    for (int y = 0; y < LENGTH; y++) {
        for (int x = 0; x < LENGTH; x++) {
            int best = table[y][x] + (first[y] != second[x]);
            if (table[y][x + 1] + 1 < best) best = table[y][x + 1] + 1;
            if (table[y + 1][x] + 1 < best) best = table[y + 1][x] + 1;
            table[y + 1][x + 1] = best;
        }
    }
    return table[LENGTH][LENGTH];
}
