// A warp on the CPU: 32 fibers that switch only at barriers, and run between them in a shuffled order.
// So a result that relies on lanes keeping in step comes out wrong.
#include <setjmp.h>
#include <ucontext.h>

enum { LANES = 32, STACK = 1 << 20, FINISHED = -1 };
struct Index { unsigned x; };
Index threadIdx, blockIdx, gridDim;

static jmp_buf scheduler, fibers[LANES];
static char stacks[LANES][STACK];
static int places[LANES], order[LANES], turn;
static unsigned long long posted[2][LANES], chance = 1;
static void (*kernel)(void **);
static void **arguments;

static void wait_at(int place) {
    places[threadIdx.x] = place;
    if (!_setjmp(fibers[threadIdx.x])) _longjmp(scheduler, 1);
}

// Waits for all the lanes, and gives what each has posted.
extern "C" const unsigned long long *meet(int place, unsigned long long value) {
    unsigned long long *board = posted[turn & 1];
    board[threadIdx.x] = value;
    wait_at(place);
    return board;
}

static void fiber() {
    for (;;) {
        wait_at(FINISHED);
        kernel(arguments);
    }
}

static __attribute__((noinline)) void resume(int lane) {
    threadIdx.x = lane;
    if (!_setjmp(scheduler)) _longjmp(fibers[lane], 1);
}

static __attribute__((noinline)) void begin(int lane) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = stacks[lane];
    context.uc_stack.ss_size = STACK;
    makecontext(&context, fiber, 0);
    threadIdx.x = order[lane] = lane;
    if (!_setjmp(scheduler)) setcontext(&context);
}

static void shuffle() {
    for (int lane = 1; lane < LANES; ++lane) {
        chance = chance * 6364136223846793005ull + 1442695040888963407ull;
        const int other = (chance >> 32) * (lane + 1) >> 32, held = order[other];
        order[other] = order[lane];
        order[lane] = held;
    }
}

// Gives 0, or 1 if the lanes of a warp came to different barriers.
extern "C" int launch(void (*body)(void **), void **values, int warps) {
    static bool begun;
    for (int lane = 0; !begun && lane < LANES; ++lane) begin(lane);
    begun = true, kernel = body, arguments = values, gridDim.x = warps;
    for (int warp = warps - 1; warp >= 0; --warp) {
        blockIdx.x = warp;
        do {
            shuffle();
            ++turn;
            for (int lane : order) resume(lane);
            for (int place : places)
                if (place != places[0]) return begun = false, 1;
        } while (places[0] != FINISHED);
    }
    return 0;
}
