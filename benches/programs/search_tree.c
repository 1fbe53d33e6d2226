// Inserts into and walks an unbalanced tree, recursively.

#include "rounds.h"

enum { COUNT = 5000 };
static struct node {
    struct node *sides[2];
    unsigned key;
} nodes[COUNT];

static struct node *insert(struct node *root, struct node *new) {
    if (!root) return new;
    int side = new->key > root->key;
    root->sides[side] = insert(root->sides[side], new);
    return root;
}

static unsigned walk(const struct node *root, unsigned depth) {
    return root ? walk(root->sides[0], depth + 1) * 3 + depth + walk(root->sides[1], depth + 1) : 0;
}

static unsigned play(unsigned seed) {
    struct node *root = 0;
    for (int at = 0; at < COUNT; at++) {
        nodes[at] = (struct node){.key = next_random(&seed)};
        root = insert(root, &nodes[at]);
    }
    return walk(root, 0);
}
