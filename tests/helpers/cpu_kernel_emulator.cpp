/* CPU kernel emulator: runs the GPU kernels' source, with a coroutine for each thread of a block.
 *
 * Each thread runs uninterrupted until its next barrier, so a missing barrier corrupts results as it could on a
 * device.
 */
#include <ucontext.h>

#include <cstring>
#include <utility>

enum ThreadOrder { FORWARDS, BACKWARDS, SHUFFLED };
enum { STATUS_OK, STATUS_UNKNOWN_KERNEL, STATUS_BAD_ARGUMENTS, STATUS_BAD_BARRIER };
enum { MAX_THREADS = 7, STACK_BYTES = 1 << 18 };

static struct {
    ThreadOrder order;
    int image, thread, thread_count, barrier_counts[MAX_THREADS];
    bool has_ended[MAX_THREADS];
    unsigned seed;
    void (*kernel)(void **);
    void **arguments;
    ucontext_t scheduler, contexts[MAX_THREADS];
    char stacks[MAX_THREADS][STACK_BYTES];
} emulator;

/* Returns the index in [0, `n`) to visit at `step`. A prime stride greater than `n` visits each index once. */
static inline int permute_index(long long step, long long n) {
    return emulator.order == FORWARDS    ? step
           : emulator.order == BACKWARDS ? n - 1 - step
                                         : (step * 2147483629 + emulator.seed) % n;
}

static void wait_at_barrier() {
    int thread = emulator.thread;
    emulator.barrier_counts[thread]++;
    if (emulator.thread_count > 1) swapcontext(&emulator.contexts[thread], &emulator.scheduler);
}

#define KERNEL(name) static void name
#define IMAGE_INDEX emulator.image
#define PARALLEL_FOR(i, n)                               \
    for (int i, step_##i = emulator.thread, n_##i = (n); \
         step_##i < n_##i && (i = permute_index(step_##i, n_##i), (void)i, true); step_##i += emulator.thread_count)
#define BARRIER wait_at_barrier()
#define SHARED static
#define CONSTANT_TABLE static const
#define INLINE_METHOD
#include KERNELS

template <class... Pointers, size_t... N>
static void call_kernel(void (*kernel)(Pointers...), void **arguments, std::index_sequence<N...>) {
    kernel((Pointers)arguments[N]...);
}

template <class... Pointers> constexpr int get_arity(void (*)(Pointers...)) { return sizeof...(Pointers); }

#define ENTRY(name)          \
    {#name, get_arity(name), \
     [](void **arguments) { call_kernel(name, arguments, std::make_index_sequence<get_arity(name)>()); }}
static const struct {
    const char *name;
    int arity;
    void (*run)(void **);
} ENTRIES[] = {ENTRY(entropy), ENTRY(samples), ENTRY(colour), ENTRY(transform)};

static void run_thread() {
    emulator.kernel(emulator.arguments);
    emulator.has_ended[emulator.thread] = true;
}

/* Returns false if some threads wait at a barrier that others never reach. */
static bool run_block() {
    memset(emulator.barrier_counts, 0, sizeof emulator.barrier_counts),
        memset(emulator.has_ended, 0, sizeof emulator.has_ended);
    if (emulator.thread_count == 1) return emulator.thread = 0, run_thread(), true;
    for (int thread = 0; thread < emulator.thread_count; thread++) {
        ucontext_t &context = emulator.contexts[thread];
        getcontext(&context);
        context.uc_stack.ss_sp = emulator.stacks[thread], context.uc_stack.ss_size = STACK_BYTES,
        context.uc_link = &emulator.scheduler;
        makecontext(&context, run_thread, 0);
    }
    for (;;) {
        int ended_count = 0;
        emulator.seed = emulator.seed * 1664525 + 1013904223;
        for (int step = 0; step < emulator.thread_count; step++) {
            emulator.thread = permute_index(step, emulator.thread_count);
            swapcontext(&emulator.scheduler, &emulator.contexts[emulator.thread]);
            ended_count += emulator.has_ended[emulator.thread];
        }
        if (ended_count) return ended_count == emulator.thread_count;
    }
}

extern "C" int launch(const char *name, int image_count, int blocks_per_image, void **arguments, int argument_count,
                      int order) {
    for (const auto &entry : ENTRIES) {
        if (strcmp(entry.name, name)) continue;
        if (entry.arity != argument_count) return STATUS_BAD_ARGUMENTS;
        emulator.order = (ThreadOrder)order, emulator.kernel = entry.run, emulator.arguments = arguments;
        emulator.thread_count = order == FORWARDS ? 1 : order == BACKWARDS ? 3 : MAX_THREADS;
        for (int step = 0, seed = emulator.seed; step < image_count; step++) {
            emulator.seed = seed, emulator.image = permute_index(step, image_count);
            /* A barrier synchronizes only one block. */
            if (!run_block() || (blocks_per_image > 1 && emulator.barrier_counts[0])) return STATUS_BAD_BARRIER;
        }
        return STATUS_OK;
    }
    return STATUS_UNKNOWN_KERNEL;
}
