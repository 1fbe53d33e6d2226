/* printf, malloc, qsort, string functions, arguments and input, through the system's libc. */
#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int by_text(const void *a, const void *b)
{
    return strcmp(*(char *const *)a, *(char *const *)b);
}

int main(int argc, char **argv)
{
    char line[200], **words = NULL;
    size_t count = 0, letters = 0;
    while (fgets(line, sizeof line, stdin))
        for (char *word = strtok(line, " \n"); word; word = strtok(NULL, " \n")) {
            words = realloc(words, ++count * sizeof *words);
            words[count - 1] = strdup(word);
            letters += strlen(word);
        }
    qsort(words, count, sizeof *words, by_text);
    for (size_t i = 0; i < count; i++)
        printf("%-8s|%c|%3zu\n", words[i], toupper(words[i][0]), strcspn(words[i], "aeiou"));

    /* Large enough for malloc to map it and realloc to move it. */
    char *big = memset(malloc(1 << 20), 'x', 1 << 20);
    big = realloc(big, 3 << 20);
    memmove(big + 5, big, 1 << 20);
    big[1000000] = 0;
    printf("%zu %.3f %Lg\n", strlen(big), (double)letters / count, 1.0L / 3);
    free(big);

    for (int i = 1; i < argc; i++)
        fprintf(stderr, "[%s]", argv[i]);
    return count;
}
