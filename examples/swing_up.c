/* Swings a pole up on a cart with generated code. It needs only libm.
 *
 * ocdsl generate problems/cart_pole_mppi.oc --target c -o examples/cart_pole.c
 * cc -O3 -march=native examples/swing_up.c examples/cart_pole.c -lm -o swing_up
 */

#include <stdio.h>
#include <string.h>

#include "cart_pole.h"

int main(void) {
    static double memory[cart_pole_MPPI_MEMORY];
    double params[cart_pole_N_PARAMS], state[cart_pole_N_STATES], next[cart_pole_N_STATES];
    double force[cart_pole_N_CONTROLS];
    const double dt = 0.02;

    for (int n = 0; n < cart_pole_N_PARAMS; ++n)
        params[n] = strcmp(cart_pole_PARAM_NAMES[n], "goal") ? cart_pole_PARAMS[n] : 0.5;
    cart_pole_initial_state(params, state);

    for (int k = 0; k < 400; ++k) {
        const int status = cart_pole_mppi(memory, k * dt, state, params, 1, force);
        if (status) {
            fprintf(stderr, "the controller failed with status %d\n", status);
            return 1;
        }
        cart_pole_step(k * dt, state, force, dt, params, next);
        memcpy(state, next, sizeof state);
    }

    for (int n = 0; n < cart_pole_N_STATES; ++n) printf("%s = %.3f\n", cart_pole_STATE_NAMES[n], state[n]);
    return 0;
}
