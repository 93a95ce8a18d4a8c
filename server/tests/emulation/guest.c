// guest LIBRARY HEAP_FILE: calls the library's functions as standard input asks, and writes their results.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "heap.h"

int main(int, char **argv) {
    void *library = dlopen(argv[1], RTLD_NOW);
    if (!library || !map_heap(atoi(argv[2])))
        return fprintf(stderr, "%s\n", library ? "the heap cannot be mapped" : dlerror()), 1;
    struct {
        char name[64];
        size_t words[6], returns_text;
    } call;
    while (fread(&call, sizeof call, 1, stdin)) {
        // Every argument and result is an integer or a pointer, which goes in a register.
        size_t (*function)(size_t, size_t, size_t, size_t, size_t, size_t) = dlsym(library, call.name);
        size_t *words = call.words, result = function(words[0], words[1], words[2], words[3], words[4], words[5]);
        size_t reply = call.returns_text ? strlen((char *)result) : result;
        fwrite(&reply, sizeof reply, 1, stdout);
        if (call.returns_text)
            fputs((char *)result, stdout);
        fflush(stdout);
    }
}
