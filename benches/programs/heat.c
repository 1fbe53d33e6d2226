// Lets heat spread over a grid of floats.

#include "rounds.h"

enum { SIZE = 128 };
static float grids[2][SIZE][SIZE];

static void spread(float (*to)[SIZE], float (*from)[SIZE]) {
    for (int y = 1; y < SIZE - 1; y++) {
        for (int x = 1; x < SIZE - 1; x++) {
            to[y][x] = (from[y - 1][x] + from[y + 1][x] + from[y][x - 1] + from[y][x + 1]) / 4;
        }
    }
}

static unsigned play(unsigned seed) {
    for (int y = 0; y < SIZE; y++) {
        for (int x = 0; x < SIZE; x++) grids[0][y][x] = grids[1][y][x] = (int)next_random(&seed) % 1000;
    }
    for (int step = 0; step < 10; step++) spread(grids[(step + 1) % 2], grids[step % 2]);
    return (int)grids[0][SIZE / 2][SIZE / 3];
}
