/* The name is longer than the buffer, and strcpy does not know. */

#include <stdio.h>
#include <string.h>

static void greet(const char *name)
{
    char buffer[8];
    strcpy(buffer, name);
    puts(buffer);
}

int main(void)
{
    greet("AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA");
    return 0;
}
