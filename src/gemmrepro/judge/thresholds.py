"""Every threshold that decides a verdict, with where it comes from.

An error is *loud* or *quiet* as it is large or small beside its element's *reach*, which is how large that element's
partial sums get. The *resolution* is the largest term that one rounding of such a sum can swallow. A *ladder* is the
simulated kernels that take one narrow step, and a *rung* is one of them. The files that are named below are those that
use each group, in judge/ and products/judging/.

"Measured" means on the real outputs that docs/benchmarks.md calls the development sets.
"""

import math

# ---- Is the error as large as a simulated kernel's? (comparison.py)

# How much louder than a simulated kernel an output may be and still pass as its kind. Noise grows with the root of
# the number of roundings, and neighbouring simulations differ by a factor of 2 in that number, so by 1.41 in noise.
LOUDER = 1.5
# The same for the loudest usual kernel, beyond which nothing passes unasked. No rung above it has to be reached, so
# this is only the room for the luck of one simulation, and for atomics that land in another order.
LOUDER_THAN_USUAL = 1.25
# Triton's split-K with atomics, the commonest kernel that has no replay, is tuned over at most this many slices.
MOST_USUAL_SLICES = 32
# fp8 kernels move their short sums into fp32 after at most so many terms, unless they are asked to be fast.
LONGEST_USUAL_FP8_SUM = 128
# The share of the elements that partial sums must misround for their noise to excuse anything unasked. Three slices
# with atomics were measured to misround 23% on data of one sign. Below that, any small fault looks the same.
LEAST_MISROUNDED = 1 / 5
# `LOUDER` for full precision. One chain along K is the loudest order, and every architecture's chain is simulated.
# The rest is room for orders and hardware that we do not know.
LOUDER_AT_FULL_PRECISION = 2.0
# Beyond this many times the loudest legal kernel, however rare, the error is a defect.
TOO_LOUD = 2.0
# A few elements are judged by the bound alone, since their simulations may all be quiet by luck. But the bound grows
# with K until it excuses anything, so it is trusted only up to this share of a sum, which it reaches near K = 30,000.
TRUSTED_BOUND = 2.0**-8
# The worst element may be this many times as far out as the simulation's, on top of the factors above. The largest
# of a thousand normal errors is 3.3 deviations and that of a billion is 6.1, and sums differ in their noise.
PEAK = 2.0
# A simulation whose usual error is this many times the output's is another kind of kernel, and excuses nothing. The
# level that is compared grows as the noise to the power of 1.5 at most, so neighbouring simulations differ by 1.7.
QUIETER = 2.0
# A step that gives known bits must miss at most this share of the elements that plain rounding misses.
MISSED = 1 / 3
# In standard errors: a gain, an offset or a difference between lines that chance does not give (2e-9).
STRUCTURE = 6.0
# In standard errors: a row, a column or a tile that is worth judging on its own. That accuses nothing by itself, so
# the threshold only has to spare most healthy outputs the work (6e-7 for each part).
UNLIKE_THE_REST = 5.0
# An element that errs by this share of its reach is beyond every usual kernel. That decides no verdict. It only spares
# a plainly wrong output the screen's search for a plan, and lets its window and sample be smaller.
FAR_OFF = 1 / 32

# ---- Does the error follow a pattern? (evidence.py, roundings.py, causes/)

# So unlikely that every range of k can be tried on every output; and the same in standard errors.
CHANCE = 1e-12
SIGNIFICANT = 7.0
# Below this many distinct elements a standard error means little.
ENOUGH = 16
# The best of millions of ranges of k matches fewer elements than this as closely as one likes.
LEAST_FREEDOM = 4
# A standard error that rests on fewer equal parts than this means nothing. It admits four that are not quite equal.
FEWEST_PARTS = 3.5
# Below this many, simulated kernels may all be quiet by luck, and a line's mean may match some k by luck.
MANY = 64
# The slope of the error on a rounding's effect is 1 if the kernel rounds that way, 1/2 if it rounds only one of the
# two factors, and 0 if it does neither.
LEAST_SLOPE = 0.4
# fp16 has TF32's precision and differs only in range, so a cast must fit this many times better to be named.
CAST_MARGIN = 2
# In standard errors: how far below that slope rules the rounding out (3e-5).
REFUTED = 4.0
# The slope that counts as a change at its full size. Rounding makes one of just over half an ulp look up to twice it.
FULL_SIZE = (2 / 3, 2.5)
# A rounding that can swallow a term of size 1 leaves noise of 0.58. This allows for sums that vary by a factor of 2.
SWALLOWED_PER_NOISE = 4.0
# A pattern proves nothing if a legal kernel's error follows it with more than this share of the output's slope.
MIMICKED = 1 / 3
# A cause is named if it leaves at most this share of the error.
LEFT_OVER = 1 / 8
# Of causes that leave at most twice what the best does, or next to nothing more, the simplest is named.
AS_GOOD, NOTHING_LEFT_OVER = 2.0, 0.01
# Among millions of ranges of k, one with a factor of its own comes near almost any smooth error, so it must do better.
LEFT_OVER_BY_A_FIT = 1 / 32
# An element is marked as wrong if its error is this many times the largest in a quiet band of the output.
STANDS_OUT = 3.0
# For wrong elements that keep to a few lines of a tile. Only one such test is made on an output.
LOG_CHANCE_OF_PLACE = math.log(1e-6)
# In units of the resolution, of which one rounding gives at most one: an element that is loud.
SEVERAL_ROUNDINGS = 2
# For a few loud elements in a quiet tile. It is a chance among outputs that have a narrow tile, which are rare.
LOG_CHANCE_OF_OUTLIERS = math.log(1e-4)
# Errors "keep to some tiles" if those hold at most this share of the elements: a half, and a margin for short tiles.
SOME_TILES = 5 / 8

# ---- Bounds (bounds.py, residual.py)

# The running sum is looked at in only a few places, and another order has other running sums. An order that is
# legal but unusual is allowed this many times the bound for usual ones, though never more than the bound for any.
UNUSUAL_ORDER = 4.0
# An element reveals roundings of its partial sums if its own half ulp is under this share of theirs: two binades less.
REVEALING = 1 / 4
# An activation's slope is taken over this share of the reach to each side, which is more than legal kernels err.
SLOPE_SPAN = 1 / 16
# Far below zero GELU and SiLU are 1e-100 and the like. Errors measured against that would outweigh all the others.
LEAST_ACTIVATION_SLOPE = 1 / 16
# An activation's own error, relative to its argument. Kernels take tanh and exp from the GPU's approximate
# instructions. erf is good to a few fp32 ulps of 1, which is all that is left of 1 + erf(x) for negative x.
ACTIVATION_ERROR = {"relu": 0.0, "gelu": 2.0**-21, "gelu-tanh": 2.0**-16, "silu": 2.0**-16, "silu-mul": 2.0**-16}
# Kernels for fp64 keep constants of fp32 precision: cuBLASLt's GELU was measured to err by 2.6e-10.
ACTIVATION_ERROR_IN_FP64 = 2.0**-24

# ---- The screen (quiet.py, faint_faults.py). A healthy output that misses one of these is only judged more slowly.

# A fault that can be proven moves some element by more than this share of the resolution.
LEAST_FAULT = 1 / 8
# Times the error of one chain on tensor cores. Shorter instructions cut more, and the judge allows twice the loudest.
CUTTING = 1.5
# In unit roundoffs: how far apart the orders of multiplying by scales, and of adding C and the bias, can come out.
ORDERS_OF_EPILOGUES = 4.0
# A narrow step must change a value by this share of a usual one for each term, which is about five times what Hopper's
# chains cut. Those of TF32 take shorter steps, and cut up to so many times more.
TELLING_PER_TERM, TF32_CUTS = 2.0**-28, 4
# In unit roundoffs: the least by which tensor cores leave sums too small, which is what their last cut loses.
LEAST_CUT_GAIN = 0.7
# In standard errors: how far above that the sums of fused multiply-adds must be shown to lie.
UNCUT = 3.0
# In unit roundoffs: split inputs whose sums are too short to be cut were measured to err by less than this.
UNCUT_PIECES = 1.5
# In standard errors, and below `SIGNIFICANT`: a pattern that the judge has to look at. One of 100,000 has that by
# chance in one output of a thousand.
SUSPECT = 6.0
# The same for a gain or an offset, of which only one is tried.
SUSPECT_TREND = 4.5
# What is tried as the change of some terms' factor. The judge names no smaller one.
FAINT_FACTORS = (1, 1 / 4, 1 / 16, 1 / 64)
# Sums drift if they are this share of their reach on average. Random signs give a third, and one sign all of it.
DRIFTING, OF_ONE_SIGN = 0.6, 0.95
# Neighbouring terms share their sign if the squares of their sums are this many times their own. Random signs give 1.
COHERENT = 2.0
# The two forms of GELU differ by up to 2^-11. A limit above this could hide that.
NEAREST_ACTIVATIONS = 2.0**-13

# ---- The screen's test of noise (usual_noise.py). Each is stricter than the judge's own.

# For `LOUDER_THAN_USUAL`. The simulation that it multiplies is good to 4%.
SCREENED_NOISE = 1.05
# Times `LEAST_MISROUNDED`.
SCREENED_MISROUNDED = 1.25
# The mean error, over its deviation. Normal noise has 0.8, and sums in different binades were measured to have 0.75.
EVEN_NOISE = 0.7
# The worst element, over the largest of as many normal numbers. Up to 1.56 was measured.
TAIL_OF_NOISE = 1.7
# Among millions a few partial sums reach a higher binade, so the worst grows as the logarithm of their number. Up to
# 0.64 times that was measured, in deviations.
FAR_TAIL_OF_NOISE = 0.75
# The worst element over that simulation's mean error. `LOUDER_THAN_USUAL` and `PEAK` come to about 11.
SCREENED_PEAK = 10.0
# In deviations, beyond chance: how much louder than the rest a part may be, and how far it may lean. The judge's
# window shows a lean of 0.027.
MOST_UNEVEN_LEVEL, MOST_LEAN = 0.25, 0.015
# In deviations: how much further it may lean as cutting does, which the judge allows up to its bound.
MOST_CUT_LEAN = 0.05
# A usual term must be this many times the noise. Where one is lost, the error then more than doubles.
LEAST_TERM_OVER_NOISE = 2.0

# ---- Replay (by_replay.py, causes/near_miss.py)

# One narrow step misrounds far more than this share of the elements, and full precision far less.
RARE = 1 / 32
# Misroundings that a plan must predict, in bands where it gives every element, before its misses count as evidence.
ESTABLISHED = 32
# What the sums that tell plans apart must carry, in bits, for a plan to be evidence. A search tries up to 2^14 plans,
# so one of them then fits by luck in one output of a thousand. Sixteen errors of one ulp carry as much.
TELLING_BITS = 24
# A plan nearly replays an output, and a fault nearly gives it, if it misses this share of what plain rounding misses.
NEARLY_ALL_MISSED = 1 / 8
# Groups must hold this share of the output for it to pass. Padding is usual, but no pass rests on the smaller part.
LEAST_IN_GROUPS = 1 / 2

# ---- The noise of kernels that follow a reference (references/simulation.py). It is in unit roundoffs of fp32.

# The deviation of each argument of an operator. One rounding has 0.42, and a fused kernel may make several in the
# place of one, or use an instruction that is good to two ulps, as the GPU's exp2 and rsqrt are.
NOISE_OF_ARGUMENTS = 1.2
# Times the root of a sum's terms. One chain of additions, which is the loudest order, was computed to have 0.3.
NOISE_OF_SUMS = 0.3
# Times the largest score, for a kernel that keeps the logarithm of a softmax's sum: its rounding, and that of its base.
NOISE_OF_LOGARITHMS = 0.6
# Times a product's terms, and common to all its elements. Tensor cores cut each term, by up to 1 / 8 on average.
GAIN_OF_PRODUCTS = 1 / 16
# Times a sum's terms, if they are all equal. One chain then loses the same low bits of each, which is up to 1 / 4.
NOISE_OF_EQUAL_TERMS = 1 / 8
MANY_TERMS = 256  # with fewer, that is within the noise of any other sum
# Times the root of the terms, for the sum of dO * O in attention's backward pass. PyTorch's fp32 kernel, which
# multiplies in three TF32 parts, was measured to need this.
NOISE_OF_ROW_TERMS = 1.0
# Winograd's and the FFT's convolutions err by this much of the output's usual size, in small elements too.
NOISE_OF_CONVOLUTIONS = 4.0
# The same in the weight's gradient, times the root of its terms. cuDNN's Winograd kernel was measured to have 1 over
# all taps, 2.5 in the first, and far more in a few filters.
NOISE_OF_FILTER_GRADIENTS = 4.0
# Of a function that errs by some roundings of 1.
NOISE_OF_FUNCTIONS = 4.0
# The GPU's approximate tanh, which `ACTIVATION_ERROR` allows 2^-16. cuDNN's recurrent layers use it in fp32 too.
NOISE_OF_APPROXIMATE_TANH = 2.0**6
# In times its noise: a value that is this near to the kink of a ReLU or a clamp may come to lie on either side.
NEAR_A_KINK = 8.0
# No element's noise is taken to be below this much of its exact value, since a kernel has its own last few steps.
LEAST_NOISE = 2.0
# The relative error that one of the reference's own fp32 operators may have, and still only round. An interpolation
# errs by a rounding of its coordinate, which can be some hundred roundings of its result.
LOUDEST_OPERATOR = 2.0**-16

# ---- Is an output as quiet as those kernels? (references/yardstick.py)

# The deviations of chance that a line or a whole output is given. Tens of thousands of lines are tested at once.
LUCK_OF_LINES = 5.0
# The worst element, in deviations. The largest of a billion normal errors is 6.1, and the deviation is only estimated.
WORST_ELEMENT = 9.0
# An element's noise is estimated from its own few runs and from its row and column. The latter may raise it by at most
# so many times, so that the small elements of a row are not excused by the large ones.
MOST_POOLING = 4.0
# In standard errors: how far a column's noise may be understated by the rows that it is estimated from.
LUCK_OF_COLUMNS = 3.0
# An error that follows a pattern counts only if the pattern is at least this share of the noise. Millions of elements
# would otherwise show any bias of a healthy kernel, however slight.
LEAST_EFFECT = 1 / 6
# It has to be so many times that where a rounded value is rounded again. A bias that is added to rounded sums
# loses the same low bits in all of them.
ON_A_GRID = 3.0
# The runs may all miss a pattern by luck, so it gets at least this share of the variance of independent noise.
LEAST_VARIANCE = 1 / 2

# ---- The screen of references (references/screen.py). A fault that fits under these is too faint to prove, as far
# as was measured. A healthy output that does not fit is only judged more slowly.

# The worst element, in deviations, is allowed this much times the logarithm of the number of elements. Errors whose
# size is only estimated have such tails. It is held between the two limits, of which the higher is under the judge's.
SCREENED_GROWTH = 0.66
SCREENED_ELEMENTS = (3.5, 8.5)
# Where the only noise is that of fp32, `LEAST_NOISE` already is several roundings, and this is all that is allowed.
SCREENED_IN_FP32 = 6.0
# Times the logarithm of the number of lines, and on top of `LOUDER`: how loud healthy lines were measured to get.
SCREENED_LINES = 0.2
# The screen's products are this much louder than simulated ones, to stand for the fp32 steps that it leaves out.
SCREENED_PRODUCTS = 2.0
# No element's noise is taken to be less than this share of what rows usually have, relative to their size.
SCREENED_ROWS = 0.7
# In unit roundoffs of fp32: a gain that constants and approximate instructions can give.
SCREENED_GAIN = 8.0

# ---- What else could have made it? (references/narrower.py, causes.py)

# An error is beyond any narrow step if it is this many times what rounding every value to 16 bits would allow.
BEYOND_ALL_STEPS = 8.0
# A kernel that rounds only a few values, such as one sum for each row, is this rarely too quiet to be recognised.
CHANCE_OF_QUIET = 1e-4
# And this rarely does its noise come so near to a known change that it is taken for it.
CHANCE_OF_A_FIT = 1e-3
# A change that is to stand out from the noise of a narrow step may leave at most this share of the error.
LEFT_UNDER_NOISE = 2 / 3
# What the wrong elements must carry, in bits, before any change is named for them. Some hundred changes are tried.
BITS_FOR_A_CAUSE = 8
# An error is as evenly spread as a kernel's if the ratio of its usual size to its largest is this share of that one's.
AS_EVEN = 0.8
# Of changes that leave at most so many times what the best does, the simplest is named.
AS_GOOD_A_FIT = 1.25
