// Two calls for each addition.

#include "rounds.h"

static unsigned fibonacci(unsigned n) {
    return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2);
}

static unsigned play(unsigned seed) {
    return fibonacci(25 + seed % 2);
}
