/* AMD's steps, and Blackwell's steps with block scales. architectures.py describes each `Method`.
 *
 * They work on one block's products in fp64, which holds each of them exactly. That is slower than the steps in step.h,
 * and keeps their code out of the main loops.
 */
#include "step.h"

#define MOST_PRODUCTS 64
#define FP4_GROUP 16

/* A block that is short is filled with zeros. An exponent is the sum of the factors' exponents. */
typedef struct { double values[MOST_PRODUCTS][LANES]; int32_t exponents[MOST_PRODUCTS][LANES]; } Products;

INLINED int32_t exponent_of_double(double x) { return (int32_t)(double_bits(x) >> 52 & 0x7ff) - 1023; }

/* To a multiple of 2^unit. */
INLINED double cut_at(double x, int32_t unit) { return trunc(x * power_of_two(-unit)) * power_of_two(unit); }
INLINED double floor_at(double x, int32_t unit) { return floor(x * power_of_two(-unit)) * power_of_two(unit); }

INLINED float flush(float x) { return fabs(x) < FLT_MIN ? copysign(0.0f, x) : x; }

/* Far below any product, and still within the range of `power_of_two`. */
#define NO_TOP (-500)

/* Cuts every `stride`th product from `first` on to the largest exponent among them and `top`, and adds them exactly. */
INLINED void cut_and_sum(const Products *products, int first, int stride, int count, int32_t fraction,
                         int32_t *restrict top, double *restrict sums) {
    for (int i = first; i < count; i += stride) EACH(l) top[l] = MAX(top[l], products->exponents[i][l]);
    EACH(l) sums[l] = 0;
    for (int i = first; i < count; i += stride) EACH(l) sums[l] += cut_at(products->values[i][l], top[l] - fraction);
}

INLINED void cut_step(Step step, const Products *products, int count, real *restrict sums) {
    int32_t top[LANES];
    double dot[LANES];
    EACH(l) top[l] = MAX(exponent_of(sums[l], -126), step.floor);
    cut_and_sum(products, 0, 1, count, step.fraction, top, dot);
    EACH(l) sums[l] = round_toward_zero(dot[l] + cut_at(sums[l], top[l] - step.fraction), step.kept) + 0.0f;
}

/* What `x + y` lost when it was rounded to `sum` (Knuth's TwoSum). */
INLINED double lost_in(double sum, double x, double y) {
    double y_taken = sum - x;
    return (x - (sum - y_taken)) + (y - y_taken);
}

/* The exact sum of one lane's terms, rounded to odd, so that rounding it again to fp32 is correct. The sum is kept as
 * parts that do not overlap, the largest last (Shewchuk, 1997). */
static double sum_to_odd(const Products *products, int count, int lane, double start) {
    double parts[MOST_PRODUCTS + 1] = {start};
    for (int i = 0; i < count; i++) {
        double carried = products->values[i][lane];
        for (int j = 0; j <= i; j++) {
            double sum = carried + parts[j];
            parts[j] = lost_in(sum, carried, parts[j]);
            carried = sum;
        }
        parts[i + 1] = carried;
    }
    double total = parts[count];
    for (int j = count - 1; j >= 0; j--) {
        double sum = total + parts[j], lost = lost_in(sum, total, parts[j]);
        if (lost != 0) return double_bits(sum) & 1 ? sum : nextafter(sum, lost * INFINITY);
        total = sum;
    }
    return total;
}

INLINED void exact_step(Step step, const Products *products, real *restrict sums) {
    double total[LANES], lost[LANES] = {0};
    EACH(l) total[l] = sums[l];
    for (int i = 0; i < step.block; i++)
        EACH(l) {
            double sum = total[l] + products->values[i][l];
            lost[l] += fabs(lost_in(sum, total[l], products->values[i][l]));
            total[l] = sum;
        }
    for (int l = 0; l < LANES; l++)
        sums[l] = (float)(lost[l] > 0 ? sum_to_odd(products, step.block, l, sums[l]) : total[l]);
}

/* feeding.py has already flushed the inputs. */
INLINED void pairs_step(const Products *products, real *restrict sums) {
    const double(*p)[LANES] = products->values;
    EACH(l) {
        float first = flush(flush(p[0][l]) + flush(p[1][l])), second = flush(flush(p[2][l]) + flush(p[3][l]));
        sums[l] = flush(flush(sums[l]) + flush(first + second));
    }
}

/* Fraction bits that CDNA3's last adder keeps, before it rounds to fp32. */
#define ADDER_FRACTION 31

INLINED void cut_then_round_step(Step step, Products *products, real *restrict sums) {
    bool apart = step.method == CUT_APART_THEN_ROUND;
    int32_t top[LANES], odd_top[LANES];
    double dot[LANES], odd[LANES];
    for (int i = 0; i < step.block; i++)
        EACH(l) products->values[i][l] *= fabs(products->values[i][l]) < 0x1p128 ? 1 : INFINITY;
    EACH(l) top[l] = odd_top[l] = NO_TOP;
    cut_and_sum(products, 0, apart ? 2 : 1, step.block, step.fraction, top, dot);
    if (apart) {
        cut_and_sum(products, 1, 2, step.block, step.fraction, odd_top, odd);
        EACH(l) top[l] = MAX(top[l], odd_top[l]);
        EACH(l) dot[l] = floor_at(dot[l], top[l] - step.fraction) + floor_at(odd[l], top[l] - step.fraction);
    }
    EACH(l) {
        int32_t own = MAX(exponent_of(sums[l], -126), -126), largest = MAX(top[l], own);
        bool dropped = apart & (own < largest - step.fraction - 1);
        double kept = dropped ? 0 : floor_at(sums[l], largest - step.fraction);
        double sum = floor_at(dot[l], largest - ADDER_FRACTION - 1) + kept;
        sums[l] = (float)floor_at(sum, MAX(exponent_of_double(sum), -126) - ADDER_FRACTION);
    }
}

/* Each product takes its block's scales, and their exponents. */
INLINED void scale_products(Factor a, Factor b, bool paired, int64_t start, int count, int64_t scale_block,
                            Products *products) {
    for (int i = 0; i < count; i++) {
        int64_t block = (start + i) / scale_block;
        EACH(l) {
            double scale = (double)A(scales, block, l) * B(scales, block, l);
            products->values[i][l] *= scale;
            products->exponents[i][l] += exponent_of_double(scale);
        }
    }
}

/* Each group of products becomes one term, whose exponent is that of its scales alone. Returns how many there are. */
INLINED int scale_groups(Factor a, Factor b, bool paired, int64_t start, int count, int64_t scale_block,
                         Products *products) {
    int groups = (count + FP4_GROUP - 1) / FP4_GROUP;
    for (int group = 0; group < groups; group++) {
        int64_t block = (start + group * FP4_GROUP) / scale_block;
        double sum[LANES] = {0}, size[LANES] = {0};
        for (int i = group * FP4_GROUP; i < (group + 1) * FP4_GROUP; i++) {
            EACH(l) sum[l] += products->values[i][l];
            EACH(l) size[l] += fabs(products->values[i][l]);
        }
        EACH(l) {
            double scale_a = A(scales, block, l), scale_b = B(scales, block, l);
            int32_t exponent = MAX(exponent_of_double(scale_a), a.least_scale);
            exponent += MAX(exponent_of_double(scale_b), b.least_scale);
            products->values[group][l] = sum[l] * scale_a * scale_b;
            products->exponents[group][l] = size[l] * scale_a * scale_b == 0 ? ZERO_EXPONENT : exponent;
        }
    }
    return groups;
}

/* Steps from `start` to `end`. `scale_block` is 0 unless the block scales are applied inside the step. */
APART static void rare_steps(Step step, Factor a, Factor b, bool paired, int64_t start, int64_t end,
                             int64_t scale_block, real *restrict sums) {
    for (int64_t k = start; k < end; k += step.block) {
        Products products;
        int count = MIN(step.block, end - k);
        for (int i = 0; i < count; i++) {
            EACH(l) products.values[i][l] = (double)A(values, k + i, l) * B(values, k + i, l);
            EACH(l) products.exponents[i][l] = A(exponents, k + i, l) + B(exponents, k + i, l);
        }
        for (int i = count; i < step.block; i++) {
            EACH(l) products.values[i][l] = 0;
            EACH(l) products.exponents[i][l] = ZERO_EXPONENT;
        }
        switch (step.method) {
        case CUT:
            scale_products(a, b, paired, k, count, scale_block, &products);
            cut_step(step, &products, count, sums);
            break;
        case SCALED_GROUPS:
            count = scale_groups(a, b, paired, k, count, scale_block, &products);
            cut_step(step, &products, count, sums);
            break;
        case EXACT:
            exact_step(step, &products, sums);
            break;
        case PAIRS:
            pairs_step(&products, sums);
            break;
        default:
            cut_then_round_step(step, &products, sums);
        }
        narrow(sums, step.accumulator);
    }
}
