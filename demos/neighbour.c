/* The password is wrong, and one byte too long. The door opens. */

#include <stdio.h>
#include <string.h>

static int check(const char *password)
{
    /* A struct keeps the two side by side with any compiler. */
    struct {
        char buf[8];
        int ok;
    } login = { "", 0 };

    strcpy(login.buf, password);
    if (strcmp(login.buf, "secret") == 0)
        login.ok = 1;
    return login.ok;
}

int main(void)
{
    puts(check("123456789") ? "access granted" : "access denied");
    return 0;
}
