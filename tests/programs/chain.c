/* A call chain with no libc: frames of every shape, a frameless leaf, a tail call and alloca. */
#define KEEP __attribute__((noinline, used))

static volatile int sink;

KEEP static int leaf(int x)
{
    return x * 3 + sink;
}

KEEP static int tail(int x)
{
    return leaf(x + 1);
}

KEEP static int aligned(int x)
{
    _Alignas(64) volatile int cells[20];
    cells[x & 15] = x;
    return tail(cells[x & 15]) + 1;
}

KEEP static int variable(int n)
{
    volatile char *bytes = __builtin_alloca(n);
    bytes[n - 1] = 2;
    return aligned(bytes[n - 1]) + 1;
}

KEEP static int many(int a, int b, int c, int d, int e, int f, int g, int h)
{
    if (sink == a)
        return 0;
    return variable(a + h) + b * c + d * e + f * g;
}

struct pair { long first, second, third; };

/* In 32-bit code this ends in `ret 4`. */
KEEP static struct pair recurse(int n)
{
    if (n == 0)
        return (struct pair){ many(1, sink, sink, 4, 5, 6, sink, 8), 0, 0 };
    struct pair inner = recurse(n - 1);
    sink = 0;
    inner.second += n;
    return inner;
}

int main(void)
{
    return recurse(sink + 3).second != 6;
}

#ifdef __x86_64__
__asm__(".text\n.globl _start\n_start: call main\n mov %eax, %edi\n mov $60, %eax\n syscall");
#else
__asm__(".text\n.globl _start\n_start: call main\n mov %eax, %ebx\n mov $1, %eax\n int $0x80");
#endif
