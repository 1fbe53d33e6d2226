// Strikes out multiples in a large array.

#include "rounds.h"

enum { LIMIT = 400000 };
static unsigned char is_struck[LIMIT];

static unsigned play(unsigned seed) {
    unsigned primes = 0, limit = LIMIT - seed % 1000;
    for (unsigned n = 0; n < limit; n++) is_struck[n] = 0;
    for (unsigned n = 2; n < limit; n++) {
        if (is_struck[n]) continue;
        primes++;
        for (unsigned multiple = 2 * n; multiple < limit; multiple += n) is_struck[multiple] = 1;
    }
    return primes;
}
