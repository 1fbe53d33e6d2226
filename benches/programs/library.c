// Spends its time in snprintf, qsort, strcmp and strtod.

#include "rounds.h"

#include <string.h>

enum { COUNT = 2000 };
static char lines[COUNT][32];

static int compare(const void *a, const void *b) { return strcmp(a, b); }

static unsigned play(unsigned seed) {
    for (int at = 0; at < COUNT; at++) {
        snprintf(lines[at], sizeof *lines, "%.3f item %d", next_random(&seed) / 977.0, at);
    }
    qsort(lines, COUNT, sizeof *lines, compare);
    unsigned total = 0;
    for (int at = 0; at < COUNT; at++) {
        total = total * 3 + (unsigned)strtod(lines[at], NULL) + strlen(lines[at]);
    }
    return total;
}
