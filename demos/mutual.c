/* Neither function calls itself, and still the calls never end. */

static int pong(int hits);

static int ping(int hits)
{
    return pong(hits + 1) + 1;
}

static int pong(int hits)
{
    return ping(hits + 1) + 1;
}

int main(void)
{
    return ping(0);
}
