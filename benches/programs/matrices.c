// Multiplies matrices of doubles.

#include "rounds.h"

enum { SIZE = 80 };
static double a[SIZE][SIZE], b[SIZE][SIZE], c[SIZE][SIZE];

static unsigned play(unsigned seed) {
    for (int row = 0; row < SIZE; row++) {
        for (int column = 0; column < SIZE; column++) {
            a[row][column] = (int)(next_random(&seed) % 64) / 8.0;
            b[row][column] = (int)(next_random(&seed) % 64) / 4.0;
            c[row][column] = 0;
        }
    }
    for (int row = 0; row < SIZE; row++) {
        for (int at = 0; at < SIZE; at++) {
            for (int column = 0; column < SIZE; column++) c[row][column] += a[row][at] * b[at][column];
        }
    }
    return (int)c[seed % SIZE][7];
}
