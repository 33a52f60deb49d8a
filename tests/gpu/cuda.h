// What NVRTC gives a kernel without headers, for a host compiler. The warp is in warp.cpp.
#define __CUDACC_RTC__
#define __global__
#define __device__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define memcpy __builtin_memcpy

struct Index { unsigned x; };
extern Index threadIdx, blockIdx, gridDim;
extern "C" const unsigned long long *meet(int place, unsigned long long value);

extern "C" {
double fabs(double), sqrt(double), floor(double), ceil(double), fma(double, double, double);
double sin(double), cos(double), fmod(double, double);
float fabsf(float), sqrtf(float), floorf(float), ceilf(float), fmaf(float, float, float);
}

template <class T> T from_lane(int place, T x, int lane) {
    unsigned long long bits = 0;
    memcpy(&bits, &x, sizeof x);
    memcpy(&x, meet(place, bits) + lane, sizeof x);
    return x;
}

inline int any_lane(int place, int x) {
    const unsigned long long *votes = meet(place, x != 0);
    for (int lane = 0; lane < 32; ++lane)
        if (votes[lane]) return 1;
    return 0;
}

#define __syncwarp() meet(__LINE__, 0)
#define __shfl_sync(mask, x, lane) from_lane(__LINE__, x, lane)
#define __shfl_xor_sync(mask, x, bits) from_lane(__LINE__, x, threadIdx.x ^ (bits))
#define __any_sync(mask, x) any_lane(__LINE__, x)
inline float __fmul_rn(float a, float b) { return fmaf(a, b, -0.0f); }
inline double __dmul_rn(double a, double b) { return fma(a, b, -0.0); }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline void atomicAdd(double *place, double x) { *place += x; }
