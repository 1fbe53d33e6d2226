/* A local array lives on the stack, however large it is. */

static int brightest(void)
{
    char image[16 * 1024 * 1024];
    image[0] = 1;
    return image[0];
}

int main(void)
{
    return brightest();
}
