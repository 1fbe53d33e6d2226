// Moves bodies under gravity, with sqrt, sin and cos from libm.

#include "rounds.h"

#include <math.h>

enum { BODIES = 24 };
static struct body {
    double x, y, speed_x, speed_y;
} bodies[BODIES];

static unsigned play(unsigned seed) {
    for (int at = 0; at < BODIES; at++) {
        double angle = next_random(&seed) / 1e6;
        bodies[at] = (struct body){(at + 1) * cos(angle), (at + 1) * sin(angle), 0, 0};
    }
    for (int step = 0; step < 200; step++) {
        for (struct body *a = bodies; a < bodies + BODIES; a++) {
            for (const struct body *b = bodies; b < bodies + BODIES; b++) {
                double x = b->x - a->x, y = b->y - a->y, square = x * x + y * y + 0.5;
                double pull = 0.001 / (square * sqrt(square));
                a->speed_x += x * pull;
                a->speed_y += y * pull;
            }
            a->x += a->speed_x;
            a->y += a->speed_y;
        }
    }
    return fabs(bodies[0].x) * 100;
}
