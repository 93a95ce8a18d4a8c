// A malloc to preload, whose memory another process can map. It does not survive a fork without an exec.
#define _GNU_SOURCE
#include "heap.h"

#include <errno.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

// From this size on, a free block is given back to the system, and so holds zeros.
#define LARGE ((size_t)16 << 20)
#define PAGE ((size_t)4096)

// Lies just before what malloc returns.
struct header {
    char *block;
    size_t size;
};

int heap_file = -1;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char *top = HEAP;
static char *free_lists[64 * 8];

static char *align_up(char *address, size_t alignment) {
    return address + -(uintptr_t)address % alignment;
}

// Rounds `size` up to one of eight sizes for each power of two.
static char **free_list(size_t *size) {
    *size = *size < 128 ? 128 : *size;
    size_t step = (size_t)1 << (60 - __builtin_clzl(*size));
    *size += -*size % step;
    int shift = 60 - __builtin_clzl(*size);
    return &free_lists[8 * shift + (*size >> shift) % 8];
}

void *memalign(size_t alignment, size_t wanted) {
    size_t size = (wanted < HEAP_BYTES ? wanted : HEAP_BYTES) + alignment + sizeof(struct header);
    char **list = free_list(&size);
    pthread_mutex_lock(&lock);
    if (heap_file < 0 && (ftruncate(heap_file = memfd_create("heap", MFD_CLOEXEC), HEAP_BYTES) || !map_heap(heap_file)))
        abort();
    char *block = *list, *fresh = align_up(top, size < LARGE ? 16 : PAGE);
    if (block)
        *list = *(char **)block;
    else if (fresh + size <= HEAP + HEAP_BYTES)
        top = (block = fresh) + size;
    pthread_mutex_unlock(&lock);
    if (!block)
        return errno = ENOMEM, NULL;
    struct header *after = (struct header *)align_up(block + sizeof(struct header), alignment);
    after[-1] = (struct header){block, size};
    return after;
}

void free(void *pointer) {
    if (!pointer)
        return;
    struct header header = ((struct header *)pointer)[-1];
    if (header.size >= LARGE)
        madvise(header.block, header.size, MADV_REMOVE);
    char **list = free_list(&header.size);
    pthread_mutex_lock(&lock);
    *(char **)header.block = *list;
    *list = header.block;
    pthread_mutex_unlock(&lock);
}

size_t malloc_usable_size(void *pointer) {
    struct header *after = pointer;
    return pointer ? after[-1].block + after[-1].size - (char *)pointer : 0;
}

void *malloc(size_t size) {
    return memalign(16, size);
}

void *aligned_alloc(size_t alignment, size_t size) {
    return memalign(alignment, size);
}

int posix_memalign(void **result, size_t alignment, size_t size) {
    return (*result = memalign(alignment, size)) ? 0 : ENOMEM;
}

void *calloc(size_t count, size_t each) {
    size_t size = __builtin_mul_overflow(count, each, &size) ? HEAP_BYTES : size;
    void *pointer = malloc(size);
    return pointer && size < LARGE ? memset(pointer, 0, size) : pointer;
}

void *realloc(void *old, size_t size) {
    size_t held = malloc_usable_size(old);
    if (old && size <= held)
        return old;
    void *pointer = malloc(size);
    if (pointer && old) {
        memcpy(pointer, old, held);
        free(old);
    }
    return pointer;
}
