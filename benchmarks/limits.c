// What this machine can do at best: limits THREADS. Compile it for the vector level in question.
// Prints bytes a second of a streaming read, and operations a second of register-only multiply-adds, as JSON.
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#ifdef __AVX512F__
#define BYTES 64
#elif defined __AVX2__
#define BYTES 32
#else
#error "The limits are measured with AVX2 or AVX-512"
#endif
typedef int vector __attribute__((vector_size(BYTES)));

enum { STREAM_BYTES = 1 << 29, STREAMS = 4, ROUNDS = 20000000, SUMS = 12, TRIALS = 7, MOST_THREADS = 1024 };
static long threads;
static char *memory;

static void *stream(void *thread) {
    long part = STREAM_BYTES / threads / STREAMS / 4096 * 4096 - 17 * 64;  // so that the streams differ in their cache sets
    const char *start = memory + (long)thread * STREAMS * part;
    vector seen = {0};
    for (long at = 0; at < part; at += BYTES)
        for (int index = 0; index < STREAMS; index++) {
            if (at % 64 == 0) __builtin_prefetch(start + index * part + at + 4096, 0, 2);  // into L2, as the kernels do
            seen |= *(const vector *)(start + index * part + at);
        }
    __asm__ volatile("" : : "v"(seen));
    return NULL;
}

// Independent chains of `instructions`, in which %0 is a sum, %1 is spare and %2 is an operand.
#define LOOP(name, instructions)                                                        \
    static void *name(void *thread) {                                                   \
        vector sums[SUMS] = {0}, spare, operand = {0};                                  \
        for (long round = 0; round < ROUNDS; round++) {                                 \
            _Pragma("GCC unroll 12") for (int index = 0; index < SUMS; index++)         \
                __asm__ volatile(instructions : "+v"(sums[index]), "=&v"(spare) : "v"(operand)); \
        }                                                                               \
        return thread;                                                                  \
    }

LOOP(float32, "vfmadd231ps %2, %2, %0")
#ifdef __AVX512BF16__
LOOP(bfloat16, "vdpbf16ps %2, %2, %0")
#endif
#ifdef __AVX512VNNI__
LOOP(int16, "vpdpwssd %2, %2, %0")
LOOP(bytes, "vpdpbusd %2, %2, %0")
#else
LOOP(int16, "vpmaddwd %2, %2, %1; vpaddd %1, %0, %0")
LOOP(bytes, "vpmaddubsw %2, %2, %1; vpaddw %1, %0, %0")
LOOP(widened, "vpmaddubsw %2, %2, %1; vpmaddwd %2, %1, %1; vpaddd %1, %0, %0")
#endif

static int ascending(const void *one, const void *other) {
    return (*(const double *)one > *(const double *)other) - (*(const double *)one < *(const double *)other);
}

// The median of a few trials, with all threads at work.
static double rate(void *(*work)(void *), double amount) {
    double found[TRIALS];
    for (int trial = 0; trial < TRIALS; trial++) {
        pthread_t ids[MOST_THREADS];
        struct timespec start, end;
        clock_gettime(CLOCK_MONOTONIC, &start);
        for (long thread = 0; thread < threads; thread++)
            if (pthread_create(&ids[thread], NULL, work, (void *)thread)) exit(1);
        for (long thread = 0; thread < threads; thread++) pthread_join(ids[thread], NULL);
        clock_gettime(CLOCK_MONOTONIC, &end);
        found[trial] = amount / (end.tv_sec - start.tv_sec + (end.tv_nsec - start.tv_nsec) / 1e9);
    }
    qsort(found, TRIALS, sizeof *found, ascending);
    return found[TRIALS / 2];
}

int main(int count, char **arguments) {
    threads = count == 2 ? atol(arguments[1]) : 0;
    memory = aligned_alloc(2 << 20, STREAM_BYTES);
    if (threads < 1 || threads > MOST_THREADS || !memory) return fputs("usage: limits THREADS\n", stderr), 2;
    madvise(memory, STREAM_BYTES, MADV_HUGEPAGE);
    memset(memory, 1, STREAM_BYTES);

    double operations = 2.0 * threads * ROUNDS * SUMS * BYTES;  // if each byte of an operand were a factor
    double bandwidth = rate(stream, STREAM_BYTES), floats = rate(float32, operations / 4), int4 = rate(bytes, operations);
    // "float" is the fastest arithmetic that 16-bit weights allow.
    double pairs = rate(int16, operations / 2);
    if (pairs > floats) floats = pairs;
#ifdef __AVX512BF16__
    pairs = rate(bfloat16, operations / 2);
    if (pairs > floats) floats = pairs;
#endif
#ifdef __AVX512VNNI__
    double int8 = int4;
#else
    double int8 = rate(widened, operations);  // sums of 8-bit codes outgrow 16 bits at once
#endif
    printf("{\"bandwidth\": %.4g, \"float\": %.4g, \"int8\": %.4g, \"int4\": %.4g}\n", bandwidth, floats, int8, int4);
}
