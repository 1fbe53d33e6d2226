/* Arguments and locals of many types, alive in three frames when `stop` is reached. */

#include <stdbool.h>

enum colour { RED, GREEN = 5, BLUE };
struct point { int x; short y; char tag; };
struct shape { struct point corners[2]; double area; const char *name; };
struct flags { unsigned low : 3; int middle : 7; unsigned high : 1; };
union word { unsigned whole; unsigned short halves[2]; };
typedef unsigned long long counter;

volatile int seed = 3;

__attribute__((noinline)) void stop(void) { __asm__ volatile("" ::: "memory"); }
__attribute__((noinline)) int twice(int n) { return 2 * n; }
#define KEEP(variable) __asm__ volatile("" : : "r"(&variable) : "memory")

__attribute__((noinline)) int inner(struct shape shape, float scale, int *target, int length)
{
    int grid[2][3] = { { 1, -2, 3 }, { seed, 5, 6 } };
    char text[8] = "a\"b\n";
    float ratio = scale / 7;
    double weights[3] = { 0.1, -2.5e10, ratio };
    long double wide = 1.25L * seed;
    struct flags flags = { 5, -9, 1 };
    union word word = { 0x00020001 };
    short sized[length];
    for (int i = 0; i < length; i++)
        sized[i] = i * i;
    KEEP(grid); KEEP(text); KEEP(weights); KEEP(wide); KEEP(flags); KEEP(word); KEEP(sized);
    KEEP(shape);
    stop();
    return *target + ratio + length;
}

__attribute__((noinline)) int outer(char a, short b, int c, long d, counter e, bool f, double g,
                                    enum colour h, unsigned char i)
{
    struct shape shape = { { { c, b, a }, { -1, 2, 'z' } }, g, "square" };
    int (*callback)(int) = twice;
    int kept = callback(c);
    int *pointer = &kept;
    void *nothing = 0;
    int spent = seed * 11;
    seed = spent;
    return inner(shape, g, pointer, c) + a + b + d + e + f + h + i + (nothing != 0);
}

int main(void)
{
    int result = 0;
    result = outer('q', -300, seed + 1, -70000L * seed, 0x123456789abcULL * seed, seed, 0.3 * seed,
                   seed + 2, 197 + seed);
    return result == 0;
}
