// Functions that GLSL lacks, or gives less exactly than PyTorch.

const float LOG2_E = 1.4426950408889634;

float sigmoid(float x) { return 1.0 / (1.0 + exp(-x)); }

// The normal distribution's upper tail, to a relative 1e-6, from a Chebyshev fit of erfc.
float normal_tail(float x) {
    float z = abs(x) * 0.7071067811865476, t = 1.0 / fma(z, 0.5, 1.0);
    float fit = -1.26551223 + t * (1.00002368 + t * (0.37409196 + t * (0.09678418 + t * (-0.18628806
        + t * (0.27886807 + t * (-1.13520398 + t * (1.48851587 + t * (-0.82215223 + t * 0.17087277))))))));
    float tail = 0.5 * t * exp(fma(-z, z, fit));
    return x < 0.0 ? 1.0 - tail : tail;
}
