// Vectors of fp32 as wide as the CPU's, in the vector extension of GCC and Clang. LANES comes from the command line.

#include <math.h>
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define LOG2_E 1.44269504089f

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ivec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));

#define AT(pointer) (*(vec *)(pointer))

INLINE vec splat(float x) { return x - (vec){0}; }

INLINE vec where(ivec is, vec yes, vec no) { return (vec)((is & (ivec)yes) | (~is & (ivec)no)); }

INLINE float sum(vec x) {
    float total = 0;
    for (int lane = 0; lane < LANES; lane++) total += x[lane];
    return total;
}

// 2^x for x below 127, to one unit in the last place. NaN stays NaN.
// Results below 2^-100 are 0, because products with them would be denormal, which some CPUs compute slowly.
INLINE vec power_of_two(vec x) {
    vec shifted = x + 12582912.f;  // adding 1.5 * 2^23 rounds to an integer, which is left in the lowest bits
    vec f = x - (shifted - 12582912.f);
    // A least-squares fit of 2^f from -1/2 to 1/2.
    vec series = (1.53707048e-4f * f + 1.33998483e-3f) * f + 9.61837325e-3f;
    series = (((series * f + 5.55032904e-2f) * f + 2.40226485e-1f) * f + 6.93147206e-1f) * f + 1.f;
    return where(x < -100.f, splat(0), series * (vec)(((uvec)shifted + 127) << 23));
}
