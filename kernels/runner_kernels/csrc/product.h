// A product of matrices that fit in the cache.

#include "vectors.h"

// Computes `rows` rows and `vectors` vectors of the product below.
// Sums are kept in registers: 12 of them, 3 for b and 1 for a make AVX2's 16.
INLINE void block(int rows, int vectors, int depth, const float *a, int a_row, int a_step, const float *b, int b_row,
                  float *c, int c_row, int adds) {
    vec sums[4][3];
#pragma GCC unroll 4
    for (int i = 0; i < rows; i++)
#pragma GCC unroll 3
        for (int j = 0; j < vectors; j++) sums[i][j] = splat(0);
    for (int step = 0; step < depth; step++, a += a_step, b += b_row) {
        vec from_b[3];
#pragma GCC unroll 3
        for (int j = 0; j < vectors; j++) from_b[j] = AT(b + j * LANES);
#pragma GCC unroll 4
        for (int i = 0; i < rows; i++)
#pragma GCC unroll 3
            for (int j = 0; j < vectors; j++) sums[i][j] += a[i * a_row] * from_b[j];
    }
#pragma GCC unroll 4
    for (int i = 0; i < rows; i++)
#pragma GCC unroll 3
        for (int j = 0; j < vectors; j++) {
            float *to = c + i * c_row + j * LANES;
            if (adds) AT(to) += sums[i][j];
            else AT(to) = sums[i][j];
        }
}

// c[i][j] = the sum over `step` of a[i * a_row + step * a_step] * b[step][j]; with `adds`, added to what c holds.
// b and c are contiguous, and `columns` is a multiple of LANES.
static void product(int rows, int columns, int depth, const float *a, int a_row, int a_step, const float *b, float *c,
                    int adds) {
#define BLOCK(ROWS, COUNT) \
    block(ROWS, COUNT, depth, a + i * a_row, a_row, a_step, b + j, columns, c + i * columns + j, columns, adds)
#define ALL_ROWS(COUNT)                                \
    {                                                  \
        int i = 0;                                     \
        for (; i + 4 <= rows; i += 4) BLOCK(4, COUNT); \
        for (; i < rows; i++) BLOCK(1, COUNT);         \
        j += COUNT * LANES;                            \
    }
    for (int j = 0; j < columns;) {
        int left = (columns - j) / LANES;
        if (left == 1) ALL_ROWS(1)
        else if (left == 2 || left == 4) ALL_ROWS(2)
        else ALL_ROWS(3)
    }
}
