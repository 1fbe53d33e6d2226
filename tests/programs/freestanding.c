/* Uses no libc, so its addresses and sizes depend on the compiler alone.
   The first letter of its first argument selects an overflow (r) or an overrun (w). */

static int add(int left, int right) { return left + right; }

int sum_to(int count) { return count == 0 ? 0 : add(count, sum_to(count - 1)); }

void fill(int byte_count) {
    static int index;
    volatile char buffer[8];
    for (index = 0; index < byte_count; index++) buffer[index] = 'A';
}

int main(int argc, char **argv) {
    char mode = argc > 1 ? argv[1][0] : 0;
    fill(mode == 'w' ? 24 : 8);
    return sum_to(mode == 'r' ? -1 : 3) - 6;
}

__asm__(".globl _start\n"
        ".type _start, @function\n"
        "_start: mov (%rsp), %edi\n"
        "lea 8(%rsp), %rsi\n"
        "call main\n"
        "mov %eax, %edi\n"
        "mov $60, %eax\n"
        "syscall\n"
        ".size _start, . - _start");
