/* The K-quants: 256 weights in groups, whose own scales are small integers times the block's.
 * Each group takes, from a range of candidates, the grid with the least squared error. */
#include "encoders.h"

enum { BLOCK = 256, AFFINE_GROUP = 32, SYMMETRIC_GROUP = 16 };
enum { AFFINE_GROUPS = BLOCK / AFFINE_GROUP, SYMMETRIC_GROUPS = BLOCK / SYMMETRIC_GROUP };

/* The values origin + step * code, for codes from 0 to top. */
typedef struct {
    float origin, step, top;
} Grid;

static inline Floats nearest_codes(Floats weights, Grid grid, float steps) {
    Floats codes = (weights - grid.origin) * steps;
    codes = lower_lanes(higher_lanes(codes, splat(0)), splat(grid.top));
    return codes + 0x1p23f - 0x1p23f; /* leaves no room for a fraction */
}

static inline float error_on(const float *weights, int count, Grid grid) {
    Floats total = {0};
    float steps = inverse(grid.step);
    for (int i = 0; i < count; i += LANES) {
        Floats x = load(weights + i);
        Floats miss = nearest_codes(x, grid, steps) * grid.step - (x - grid.origin);
        total += miss * miss;
    }
    return sum_lanes(total);
}

static inline void round_onto(const float *weights, int count, Grid grid, uint8_t *codes) {
    float steps = inverse(grid.step);
    for (int i = 0; i < count; i += LANES) {
        Floats nearest = nearest_codes(load(weights + i), grid, steps);
        for (int lane = 0; lane < LANES; lane++)
            codes[i + lane] = (uint8_t)nearest[lane];
    }
}

static inline int nearest_within(float value, int low, int high) {
    return (int)(lower(higher(value, (float)low), (float)high) - (float)low + 0.5f) + low;
}

typedef struct {
    Grid grid;
    float gain; /* the squared weights, less the squared error */
} Fit;

/* Rounds a group onto `start`, and fits the best grid to the codes that result. */
static inline Fit refit(const float *weights, float weight_sum, Grid start) {
    Floats sums = {0}, squares = {0}, products = {0};
    float steps = inverse(start.step);
    for (int i = 0; i < AFFINE_GROUP; i += LANES) {
        Floats x = load(weights + i), codes = nearest_codes(x, start, steps);
        sums += codes;
        squares += codes * codes;
        products += codes * x;
    }
    float sum = sum_lanes(sums), square = sum_lanes(squares), product = sum_lanes(products);
    float spread = AFFINE_GROUP * square - sum * sum;
    float step = (AFFINE_GROUP * product - sum * weight_sum) * inverse(spread);
    float origin = (weight_sum - step * sum) / AFFINE_GROUP;
    if (origin > 0) { /* the format can only subtract */
        origin = 0;
        step = product * inverse(square);
    }
    return (Fit){{origin, step, start.top}, step * product + origin * weight_sum};
}

static inline Fit better(Fit a, Fit b) { return b.gain > a.gain ? b : a; }

static Grid fit_group(const float *weights, float top) {
    Floats sums = {0};
    for (int i = 0; i < AFFINE_GROUP; i += LANES)
        sums += load(weights + i);
    float sum = sum_lanes(sums);
    Range range = range_of(weights, AFFINE_GROUP);
    float low = lower(range.low, 0), width = range.high - low;

    /* Try moving each end of the grid, in or out, by fractions of a step. */
    static const float moves[] = {-0.35f, 0, 0.35f, 0.7f};
    enum { MOVES = sizeof moves / sizeof *moves };
    Fit best = {{low, width / top, top}, -1};
    for (int i = 0; i < MOVES * MOVES; i++) {
        float below = moves[i / MOVES], above = moves[i % MOVES];
        float step = width / (top + below + above);
        best = better(best, refit(weights, sum, (Grid){low + below * step, step, top}));
    }
    return better(best, refit(weights, sum, best.grid)).grid;
}

/* Six bits for each of eight scales and eight minimums, in twelve bytes. */
static void pack_six_bit(uint8_t *out, const int *scales, const int *minimums) {
    for (int g = 0; g < 4; g++) {
        out[g] = (uint8_t)(scales[g] | scales[g + 4] >> 4 << 6);
        out[g + 4] = (uint8_t)(minimums[g] | minimums[g + 4] >> 4 << 6);
        out[g + 8] = (uint8_t)((scales[g + 4] & 15) | (minimums[g + 4] & 15) << 4);
    }
}

static inline bool encode_affine(const float *weights, uint8_t *block, int bits) {
    float top = (float)((1 << bits) - 1), largest_step = 0, largest_minimum = 0;
    Grid ideal[AFFINE_GROUPS];
    if (fabsf(peak_of(weights, BLOCK)) > 1e12f) /* its square would overflow */
        return false;
    for (int g = 0; g < AFFINE_GROUPS; g++) {
        ideal[g] = fit_group(weights + g * AFFINE_GROUP, top);
        largest_step = higher(ideal[g].step, largest_step);
        largest_minimum = higher(-ideal[g].origin, largest_minimum);
    }
    float step_unit = store_half(block, largest_step / 63);
    float minimum_unit = store_half(block + 2, largest_minimum / 63);
    if (isinf(step_unit) || isinf(minimum_unit))
        return false;

    int scales[AFFINE_GROUPS] = {0}, minimums[AFFINE_GROUPS] = {0};
    uint8_t codes[BLOCK];
    for (int g = 0; g < AFFINE_GROUPS; g++) {
        const float *group = weights + g * AFFINE_GROUP;
        int near_scale = nearest_within(ideal[g].step * inverse(step_unit), 1, 62);
        int near_minimum = nearest_within(-ideal[g].origin * inverse(minimum_unit), 1, 62);
        float least = INFINITY;
        Grid best = ideal[g];
        for (int i = 0; i < 9; i++) {
            int scale = near_scale + i / 3 - 1, minimum = near_minimum + i % 3 - 1;
            Grid grid = {-minimum_unit * (float)minimum, step_unit * (float)scale, top};
            float error = error_on(group, AFFINE_GROUP, grid);
            if (error < least)
                least = error, best = grid, scales[g] = scale, minimums[g] = minimum;
        }
        round_onto(group, AFFINE_GROUP, best, codes + g * AFFINE_GROUP);
    }
    pack_six_bit(block + 4, scales, minimums);
    block += 16;
    if (bits == 5) {
        pack_runs(block, codes, BLOCK, 4, 1, 32);
        block += BLOCK / 8;
    }
    pack_runs(block, codes, BLOCK, 0, 4, 32);
    return true;
}

bool encode_q4_k(const float *weights, uint8_t *block) { return encode_affine(weights, block, 4); }
bool encode_q5_k(const float *weights, uint8_t *block) { return encode_affine(weights, block, 5); }

bool encode_q6_k(const float *weights, uint8_t *block) {
    enum { HIGH_BITS_AT = 128, SCALES_AT = 192, UNIT_AT = 208, CANDIDATES = 16 };
    /* The unit leaves the largest group some room to try coarser grids too. */
    float unit = store_half(block + UNIT_AT, peak_of(weights, BLOCK) / (32 * 122));
    if (isinf(unit))
        return false;

    uint8_t codes[BLOCK];
    for (int g = 0; g < SYMMETRIC_GROUPS; g++) {
        const float *group = weights + g * SYMMETRIC_GROUP;
        float peak = peak_of(group, SYMMETRIC_GROUP) * inverse(unit), least = INFINITY;
        Grid best = {0, 0, 63};
        for (int i = 0; i < CANDIDATES; i++) {
            float peak_code = -32.4f + 0.3f * (float)i;
            int scale = nearest_within(peak / peak_code, -128, 127);
            Grid grid = {-32 * unit * (float)scale, unit * (float)scale, 63};
            float error = error_on(group, SYMMETRIC_GROUP, grid);
            if (error < least)
                least = error, best = grid, block[SCALES_AT + g] = (uint8_t)scale;
        }
        round_onto(group, SYMMETRIC_GROUP, best, codes + g * SYMMETRIC_GROUP);
    }
    pack_runs(block, codes, BLOCK, 0, 4, 64);
    pack_runs(block + HIGH_BITS_AT, codes, BLOCK, 4, 2, 32);
    return true;
}
