// Python's heap lies at this address in both processes, so a pointer means the same in both.
#include <stddef.h>
#include <sys/mman.h>

#define HEAP ((char *)0x200000000000)
#define HEAP_BYTES ((size_t)32 << 30)

static inline int map_heap(int file) {
    int flags = MAP_SHARED | MAP_NORESERVE | MAP_FIXED_NOREPLACE;
    return mmap(HEAP, HEAP_BYTES, PROT_READ | PROT_WRITE, flags, file, 0) == HEAP;
}
