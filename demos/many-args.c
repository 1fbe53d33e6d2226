/* There are six registers for integer arguments, and this call needs eight. */

static int sum(int a, int b, int c, int d, int e, int f, int g, int h)
{
    return a + b + c + d + e + f + g + h;
}

int main(void)
{
    int total = sum(1, 2, 3, 4, 5, 6, 7, 8);
    return total == 36 ? 0 : 1;
}
