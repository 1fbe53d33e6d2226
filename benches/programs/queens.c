// Backtracking, with a helper that is called for each square.

#include "rounds.h"

static int is_safe(const int *columns, int row, int column) {
    for (int above = 0; above < row; above++) {
        int distance = columns[above] - column;
        if (distance == 0 || distance == row - above || distance == above - row) return 0;
    }
    return 1;
}

static unsigned place(int *columns, int row, int size) {
    if (row == size) return 1;
    unsigned found = 0;
    for (int column = 0; column < size; column++) {
        if (!is_safe(columns, row, column)) continue;
        columns[row] = column;
        found += place(columns, row + 1, size);
    }
    return found;
}

static unsigned play(unsigned seed) {
    int columns[9];
    return place(columns, 0, 8 + seed % 2);
}
