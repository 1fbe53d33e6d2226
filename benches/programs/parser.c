// Recursive descent over generated arithmetic.

#include "rounds.h"

static char text[1 << 17];

static char *write_sum(char *at, int depth, unsigned *seed) {
    if (depth == 0) {
        for (unsigned n = next_random(seed) % 1000 + 1; n; n /= 10) *at++ = '0' + n % 10;
        return at;
    }
    *at++ = '(';
    at = write_sum(at, depth - 1, seed);
    *at++ = "+-*"[next_random(seed) % 3];
    at = write_sum(at, depth - 1, seed);
    *at++ = ')';
    return at;
}

static int accept(const char **at, char wanted) { return **at == wanted && ++*at; }
static unsigned parse_sum(const char **at);

static unsigned parse_atom(const char **at) {
    unsigned value = 0;
    if (accept(at, '(')) {
        value = parse_sum(at);
        accept(at, ')');
    }
    while (**at >= '0' && **at <= '9') value = value * 10 + (*(*at)++ - '0');
    return value;
}

static unsigned parse_product(const char **at) {
    unsigned value = parse_atom(at);
    while (accept(at, '*')) value *= parse_atom(at);
    return value;
}

static unsigned parse_sum(const char **at) {
    for (unsigned value = parse_product(at);;) {
        if (accept(at, '+')) value += parse_product(at);
        else if (accept(at, '-')) value -= parse_product(at);
        else return value;
    }
}

static unsigned play(unsigned seed) {
    const char *at = text;
    *write_sum(text, 14, &seed) = 0;
    return parse_sum(&at);
}
