/* Three calls deep, and then a recursion that ends. */

static int factorial(int n)
{
    if (n <= 1)
        return 1;
    return n * factorial(n - 1);
}

static int third(int value)
{
    return value + 3;
}

static int second(int value)
{
    return third(value + 2);
}

static int first(int value)
{
    return second(value + 1);
}

int main(void)
{
    int chained = first(0);
    int product = factorial(3);
    return chained == product ? 0 : 1;
}
