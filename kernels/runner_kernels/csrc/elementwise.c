// Gated activations and RMSNorm, each in one pass over memory where PyTorch takes several. Every matrix is contiguous.

#include <string.h>

#include "vectors.h"

// Waking the other threads costs more than they would save on fewer values.
#define WORTH_THREADS 32768

// Loads a vector, or at the end of a row only its first `count` lanes.
INLINE vec load(const float *from, int64_t count) {
    if (count >= LANES) return AT(from);
    vec x = {0};
    memcpy(&x, from, count * sizeof(float));
    return x;
}

INLINE void store(float *to, int64_t count, vec x) {
    if (count >= LANES) AT(to) = x;
    else memcpy(to, &x, count * sizeof(float));
}

// Both activations are x * sigmoid(u), with u = x for SiLU, and this cubic for the tanh form of GELU.
#define GELU_LINEAR 1.59576912f
#define GELU_CUBIC (0.044715f * GELU_LINEAR)

INLINE vec sigmoid_of(vec x, int64_t is_gelu) {
    vec u = x;
    if (is_gelu) u = x * (GELU_LINEAR + GELU_CUBIC * x * x);
    ivec is_negative = u < 0;
    vec small = power_of_two(where(is_negative, u, -u) * LOG2_E);
    return where(is_negative, small, splat(1)) / (1 + small);
}

void gated_forward(int64_t count, int64_t is_gelu, const float *gate, const float *up, float *out, int64_t threads) {
#pragma omp parallel for num_threads(threads) if (count > WORTH_THREADS)
    for (int64_t i = 0; i < count; i += LANES) {
        vec x = load(gate + i, count - i);
        store(out + i, count - i, x * sigmoid_of(x, is_gelu) * load(up + i, count - i));
    }
}

// `grad_gate` may be `grad`. `out`, the forward result again, may be null.
void gated_backward(int64_t count, int64_t is_gelu, const float *grad, const float *gate, const float *up,
                    float *grad_gate, float *grad_up, float *out, int64_t threads) {
#pragma omp parallel for num_threads(threads) if (count > WORTH_THREADS)
    for (int64_t i = 0; i < count; i += LANES) {
        int64_t left = count - i;
        vec x = load(gate + i, left), other = load(up + i, left), outer = load(grad + i, left);
        vec sigmoid = sigmoid_of(x, is_gelu), activated = x * sigmoid, inner = splat(1);
        if (is_gelu) inner = GELU_LINEAR + 3 * GELU_CUBIC * x * x;
        store(grad_gate + i, left, outer * other * (sigmoid + activated * (1 - sigmoid) * inner));
        store(grad_up + i, left, outer * activated);
        if (out) store(out + i, left, activated * other);
    }
}

void rms_norm_forward(int64_t rows, int64_t width, double eps, const float *x, const float *gain, float *out,
                      float *inverse_rms, int64_t threads) {
#pragma omp parallel for num_threads(threads) if (rows * width > WORTH_THREADS)
    for (int64_t row = 0; row < rows; row++) {
        const float *own = x + row * width;
        vec squares = {0};
        for (int64_t i = 0; i < width; i += LANES) squares += load(own + i, width - i) * load(own + i, width - i);
        float inverse = inverse_rms[row] = 1 / sqrtf(sum(squares) / width + (float)eps);
        for (int64_t i = 0; i < width; i += LANES)
            store(out + row * width + i, width - i, load(own + i, width - i) * inverse * load(gain + i, width - i));
    }
}

// Computes the input's gradient from the forward pass's result, so no gain may be zero.
void rms_norm_backward(int64_t rows, int64_t width, const float *grad, const float *out, const float *gain,
                       const float *inverse_gain, const float *inverse_rms, float *grad_x, int64_t threads) {
#pragma omp parallel for num_threads(threads) if (rows * width > WORTH_THREADS)
    for (int64_t row = 0; row < rows; row++) {
        const float *own_grad = grad + row * width, *own_out = out + row * width;
        vec dot = {0};
        for (int64_t i = 0; i < width; i += LANES) dot += load(own_grad + i, width - i) * load(own_out + i, width - i);
        float along_input = sum(dot) / width;
        for (int64_t i = 0; i < width; i += LANES) {
            int64_t left = width - i;
            vec normalized = load(own_out + i, left) * load(inverse_gain + i, left);
            vec scaled = load(own_grad + i, left) * load(gain + i, left);
            store(grad_x + row * width + i, left, (scaled - normalized * along_input) * inverse_rms[row]);
        }
    }
}
