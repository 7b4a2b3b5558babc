// An adapter's products with a wide matrix x. They are bound by reading x, so both are formed in one pass over it.

#include <string.h>

#include "product.h"

#define ROWS 48  // of x at a time

// Computes projected = x @ factor, and in each of `parts` a share of low.T @ x. Either pair may be null. `width` and
// `rank` are multiples of LANES.
void low_rank(int64_t rows, int64_t width, int64_t rank, int64_t parts, const float *x, const float *factor,
              float *projected, const float *low, float *gradients, int64_t threads) {
#pragma omp parallel for num_threads(threads)
    for (int64_t part = 0; part < parts; part++) {
        int64_t start = rows * part / parts, stop = rows * (part + 1) / parts;
        if (low) memset(gradients + part * rank * width, 0, rank * width * sizeof(float));
        for (int64_t row = start; row < stop; row += ROWS) {
            int count = MIN(ROWS, stop - row);
            const float *own = x + row * width;
            if (factor) product(count, rank, width, own, width, 1, factor, projected + row * rank, 0);
            if (low) product(rank, width, count, low + row * rank, 1, rank, own, gradients + part * rank * width, 1);
        }
    }
}
