/* The C library's strings, heap and mathematics, printed to the last digit. */
#include <fenv.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static __thread volatile double seed = 0.7;

int main(void) {
    for (int i = 1; i < 40; i++) {
        double x = seed * i * i / 9;
        printf("%.13g %.13g %.13g %.13g %.13g\n", sin(x), exp(x), log(x), pow(x, 2.5), atan2(x, 3));
        printf("%a %La %.21Lg %lld\n", sqrt(x), sqrtl(x) / 3, fmodl(x * 1e30L, 7), llrint(x * 1e9));
    }
    fesetround(FE_UPWARD);
    feclearexcept(FE_ALL_EXCEPT);
    volatile float third = (float)seed / 3;
    printf("%a %d\n", third, fetestexcept(FE_ALL_EXCEPT));

    for (size_t size = 3; size < 3000000; size *= 7) {
        char *text = malloc(size);
        memset(text, 'a' + size % 26, size - 1);
        text[size - 1] = 0;
        text = realloc(text, 2 * size);
        memmove(text + 1, text, size);
        printf("%zu %d %g\n", strlen(text), strchr(text, 'z') != NULL, strtod("1e-310", NULL) * size);
        free(text);
    }
    return 3;
}
