/* The smallest call that has arguments, locals and a result. */

static int add(int a, int b)
{
    return a + b;
}

int main(void)
{
    int x = 5;
    int y = 10;
    int u = add(x, y);
    return 0;
}
