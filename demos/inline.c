/* At -O1 the compiler pastes `add` into `main`. -DFORCE_INLINE makes it paste `scramble` too. */

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#ifdef FORCE_INLINE
#define INLINING inline __attribute__((always_inline))
#else
#define INLINING __attribute__((noinline))
#endif

static unsigned add(unsigned a, unsigned b)
{
    return a + b;
}

static INLINING unsigned scramble(unsigned x)
{
    x = (x ^ x >> 16) * 0x45d9f3b;
    x = (x ^ x >> 13) * 0x9e3779b1;
    x = (x ^ x >> 15) * 0x2c1b3c6d;
    return x ^ x >> 16;
}

int main(void)
{
    srand(time(NULL));
    unsigned x = rand();
    unsigned y = rand();
    unsigned sum = add(x, y);
    printf("%u\n", sum);
    printf("%u %u %u\n", scramble(sum), scramble(x), scramble(y));
    printf("%u %u %u\n", scramble(sum + 1), scramble(x + 1), scramble(y + 1));
    return 0;
}
