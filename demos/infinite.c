/* Every call takes 16 bytes, and none ever gives them back. */

static int a(void)
{
    return a();
}

int main(void)
{
    return a();
}
