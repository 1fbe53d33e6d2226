// Builds and frees binary trees with malloc.

#include "rounds.h"

struct tree {
    struct tree *left, *right;
};

static struct tree *grow(int depth) {
    struct tree *tree = malloc(sizeof *tree);
    tree->left = depth ? grow(depth - 1) : NULL;
    tree->right = depth ? grow(depth - 1) : NULL;
    return tree;
}

static unsigned fell(struct tree *tree) {
    if (!tree) return 0;
    unsigned count = 1 + fell(tree->left) + fell(tree->right);
    free(tree);
    return count;
}

static unsigned play(unsigned seed) {
    return fell(grow(13 + seed % 2));
}
