// Exceptions that unwind through destructors, are rethrown, and are caught at several depths.
#include "checkpoint.h"
#include <stdexcept>
#include <string>

struct Guard {
    ~Guard() { checkpoint(); }
};

NOINLINE static int recurse_and_throw(int depth) {
    Guard guard;
    if (depth == 0) throw std::runtime_error("at the bottom " + std::to_string(depth));
    return recurse_and_throw(depth - 1) + 1;
}

NOINLINE static void throw_without_arguments() { recurse_and_throw(0); }

NOINLINE static void catch_and_rethrow(int depth) {
    try {
        recurse_and_throw(depth);
    } catch (const std::exception &) {
        checkpoint();
        throw;
    }
}

int main() {
    for (int depth = 0; depth < 4; depth++) {
        try {
            if (depth == 0) throw_without_arguments();
            catch_and_rethrow(depth);
        } catch (const std::runtime_error &error) {
            checkpoint();
            printf("caught: %s\n", error.what());
        }
    }
}
