// Keeps the lowest stack pointer, before each instruction. run.py fills in the first two variables.

#include <stdint.h>

int (*read_register)(void *engine, int number, void *value);
int stack_pointer_number;
uint64_t lowest = UINT64_MAX;

void on_instruction(void *engine, uint64_t address, uint32_t size, void *unused) {
    uint64_t value = 0;
    read_register(engine, stack_pointer_number, &value);
    if (value < lowest) lowest = value;
}
