// A stack machine around one switch.

#include "rounds.h"

enum { PUSH, LOAD, STORE, ADD, MULTIPLY, XOR, SHIFT, LOOP, HALT };

static unsigned play(unsigned seed) {
    static volatile const unsigned char program[] = {
        LOAD, 0, PUSH, 33, MULTIPLY, LOAD, 1, XOR, STORE, 0,
        LOAD, 1, LOAD, 0, SHIFT, 3, ADD, STORE, 1, LOOP, HALT,
    };
    unsigned stack[8], *top = stack, variables[2] = {seed, 7}, rounds = 20000;
    for (int at = 0;;) {
        switch (program[at++]) {
        case PUSH: *top++ = program[at++]; break;
        case LOAD: *top++ = variables[program[at++]]; break;
        case STORE: variables[program[at++]] = *--top; break;
        case ADD: top--, top[-1] += top[0]; break;
        case MULTIPLY: top--, top[-1] *= top[0]; break;
        case XOR: top--, top[-1] ^= top[0]; break;
        case SHIFT: top[-1] >>= program[at++]; break;
        case LOOP: if (--rounds) at = 0; break;
        case HALT: return variables[0];
        }
    }
}
