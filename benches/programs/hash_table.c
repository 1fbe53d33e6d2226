// Probes a table of 32 MiB, which misses the caches.

#include "rounds.h"

enum { SLOTS = 1 << 22, KEYS = 1 << 21 };
static struct {
    unsigned key, count;
} table[SLOTS];

static unsigned play(unsigned seed) {
    unsigned total = 0;
    for (int step = 0; step < 50000; step++) {
        unsigned key = next_random(&seed) % KEYS + 1, slot = key * 2654435761u >> 10;
        while (table[slot].key && table[slot].key != key) slot = (slot + 1) % SLOTS;
        table[slot].key = key;
        total += ++table[slot].count;
    }
    return total;
}
