// Evaluates a tree through function pointers.

#include "rounds.h"

struct node {
    unsigned (*evaluate)(const struct node *, unsigned x);
    const struct node *left, *right;
    unsigned value;
};

static unsigned constant(const struct node *n, unsigned x) { return n->value; }
static unsigned variable(const struct node *n, unsigned x) { return x; }

static unsigned sum(const struct node *n, unsigned x) {
    return n->left->evaluate(n->left, x) + n->right->evaluate(n->right, x);
}

static unsigned product(const struct node *n, unsigned x) {
    return n->left->evaluate(n->left, x) * n->right->evaluate(n->right, x + 1);
}

enum { NODES = 255 };
static struct node nodes[NODES];

static unsigned play(unsigned seed) {
    for (int at = 0; at < NODES; at++) {
        struct node *n = &nodes[at];
        n->value = next_random(&seed);
        if (at < NODES / 2) {
            n->evaluate = n->value % 3 ? sum : product;
            n->left = &nodes[2 * at + 1];
            n->right = &nodes[2 * at + 2];
        } else {
            n->evaluate = n->value % 2 ? constant : variable;
        }
    }
    unsigned total = 0;
    for (unsigned x = 0; x < 1000; x++) total += nodes->evaluate(nodes, x);
    return total;
}
