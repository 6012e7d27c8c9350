// As much of HIP as CubeCL's kernels use, for clang's PTX back end. What only AMD's chips have is
// spelled as an instruction whose name starts with `amd`, which instructions/amd.rs runs.
#define __device__ __attribute__((device))
#define __global__ __attribute__((global))
#define __shared__ __attribute__((shared))
#define __align__(n) __attribute__((aligned(n)))
#define __launch_bounds__(n) __attribute__((launch_bounds(n)))
#define INLINE __device__ inline __attribute__((always_inline))
#define BITS(Type, value) __builtin_bit_cast(Type, value)
typedef __SIZE_TYPE__ size_t;
template <class T, int N> using Lanes = T __attribute__((ext_vector_type(N)));

struct Three { unsigned x, y, z; };
#define THREE(name) (Three{(unsigned)name##_x(), (unsigned)name##_y(), (unsigned)name##_z()})
#define threadIdx THREE(__nvvm_read_ptx_sreg_tid)
#define blockDim THREE(__nvvm_read_ptx_sreg_ntid)
#define blockIdx THREE(__nvvm_read_ptx_sreg_ctaid)
#define gridDim THREE(__nvvm_read_ptx_sreg_nctaid)
constexpr int warpSize = WAVE;
INLINE void __threadfence() { __nvvm_membar_gl(); }

// Integers and floats.
template <class T> INLINE T min(T a, T b) { return a < b ? a : b; }
template <class T> INLINE T max(T a, T b) { return a > b ? a : b; }
template <class T> INLINE T abs(T a) { return a < 0 ? -a : a; }
INLINE int __clz(unsigned a) { return a ? __builtin_clz(a) : 32; }
INLINE int __clzll(unsigned long long a) { return a ? __builtin_clzll(a) : 64; }
INLINE int __ffs(int a) { return __builtin_ffs(a); }
INLINE int __ffsll(long long a) { return __builtin_ffsll(a); }
INLINE int __popc(unsigned a) { return __builtin_popcount(a); }
INLINE int __popcll(unsigned long long a) { return __builtin_popcountll(a); }
INLINE unsigned __brev(unsigned a) { return __builtin_bitreverse32(a); }
INLINE unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
INLINE int __mulhi(int a, int b) { return (long long)a * b >> 32; }

INLINE float min(float a, float b) { return __builtin_fminf(a, b); }
INLINE float max(float a, float b) { return __builtin_fmaxf(a, b); }
INLINE float abs(float a) { return __builtin_fabsf(a); }
INLINE float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
INLINE float rsqrt(float a) { return 1 / __builtin_sqrtf(a); }
#define BUILT_IN(name) INLINE float name(float a) { return __builtin_##name##f(a); }
BUILT_IN(fabs) BUILT_IN(sqrt) BUILT_IN(floor) BUILT_IN(ceil) BUILT_IN(trunc) BUILT_IN(rint)
#define MATH(name) INLINE float name(float a, float b = 0) { \
    double d; asm("amd.math." #name " %0, %1, %2;" : "=d"(d) : "d"((double)a), "d"((double)b)); return d; }
MATH(exp) MATH(expm1) MATH(log) MATH(log1p) MATH(sin) MATH(cos) MATH(tan) MATH(tanh)
MATH(pow) MATH(atan2) MATH(hypot) MATH(fmod)
#define __builtin_amdgcn_exp2f __nvvm_ex2_approx_ftz_f

typedef _Float16 __half;
typedef __bf16 __hip_bfloat16;

INLINE unsigned atomicAdd(unsigned *at, unsigned a) { return __nvvm_atom_add_gen_i((int *)at, a); }
INLINE int atomicAdd(int *at, int a) { return __nvvm_atom_add_gen_i(at, a); }
INLINE float atomicAdd(float *at, float a) { return __nvvm_atom_add_gen_f(at, a); }
INLINE unsigned atomicAnd(unsigned *at, unsigned a) { return __nvvm_atom_and_gen_i((int *)at, a); }
INLINE unsigned atomicOr(unsigned *at, unsigned a) { return __nvvm_atom_or_gen_i((int *)at, a); }
INLINE unsigned atomicMax(unsigned *at, unsigned a) { return __nvvm_atom_max_gen_ui(at, a); }
INLINE unsigned atomicMin(unsigned *at, unsigned a) { return __nvvm_atom_min_gen_ui(at, a); }

// Waves.
INLINE unsigned __lane_id() { unsigned d; asm("mov.u32 %0, %%laneid;" : "=r"(d)); return d; }
template <class T> INLINE T __shfl(T value, unsigned lane) {
    unsigned d;
    asm volatile("amd.shuffle %0, %1, %2;" : "=r"(d) : "r"(BITS(unsigned, value)), "r"(lane));
    return BITS(T, d);
}
template <class T> INLINE T shuffle_or_keep(T value, unsigned lane) { return __shfl(value, lane < WAVE ? lane : __lane_id()); }
template <class T> INLINE T __shfl_xor(T value, unsigned by) { return shuffle_or_keep(value, __lane_id() ^ by); }
template <class T> INLINE T __shfl_up(T value, unsigned by) { return shuffle_or_keep(value, __lane_id() - by); }
template <class T> INLINE T __shfl_down(T value, unsigned by) { return shuffle_or_keep(value, __lane_id() + by); }
INLINE unsigned long long __ballot(int vote) {
    unsigned long long d;
    asm volatile("amd.ballot %0, %1;" : "=l"(d) : "r"(vote));
    return d;
}
INLINE unsigned long long __activemask() { return __ballot(1); }
INLINE int __any(int vote) { return __ballot(vote) != 0; }
INLINE int __all(int vote) { return __ballot(!vote) == 0; }

// Conversions. The last argument says which half of the word is meant.
INLINE float __builtin_amdgcn_fmed3f(float a, float b, float c) {
    float d;
    asm("amd.med3 %0, %1, %2, %3;" : "=f"(d) : "f"(a), "f"(b), "f"(c));
    return d;
}
#define CONVERSIONS(name) \
    INLINE int __builtin_amdgcn_cvt_pk_##name##_f32(float a, float b, int old, bool high) { \
        unsigned first, second; \
        asm("amd.narrow." #name " %0, %1;" : "=r"(first) : "f"(a)); \
        asm("amd.narrow." #name " %0, %1;" : "=r"(second) : "f"(b)); \
        return (old & (high ? 0xFFFF : 0xFFFF0000)) | (first | second << 8) << 16 * high; \
    } \
    INLINE Lanes<float, 2> __builtin_amdgcn_cvt_pk_f32_##name(int word, bool high) { \
        float first, second; \
        asm("amd.widen." #name " %0, %1;" : "=f"(first) : "r"(word >> 16 * high)); \
        asm("amd.widen." #name " %0, %1;" : "=f"(second) : "r"(word >> (16 * high + 8))); \
        return {first, second}; \
    }
CONVERSIONS(fp8) CONVERSIONS(bf8)

// Matrix instructions. MFMA's last three arguments broadcast lanes, which is not simulated.
#define MFMA(name, Operand, types) \
    INLINE Lanes<float, 4> __builtin_amdgcn_mfma_f32_##name(Operand x, Operand y, Lanes<float, 4> c, int i, int j, int k) { \
        if (i | j | k) __builtin_trap(); \
        auto a = BITS(Words2, x), b = BITS(Words2, y); \
        float d[4] = {c[0], c[1], c[2], c[3]}; \
        asm volatile("amd.mfma." types " {%0, %1, %2, %3}, {%4, %5}, {%6, %7}, {%0, %1, %2, %3};" \
            : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a[0]), "r"(a[1]), "r"(b[0]), "r"(b[1])); \
        return {d[0], d[1], d[2], d[3]}; \
    }
#define EIGHT "{%0, %1, %2, %3, %4, %5, %6, %7}"
#define WMMA(name, Operand, types, Words, registers, ...) \
    INLINE Lanes<float, 8> __builtin_amdgcn_wmma_f32_16x16x16_##name##_w32_gfx12(Operand x, Operand y, Lanes<float, 8> c) { \
        auto a = BITS(Words, x), b = BITS(Words, y); \
        float d[8] = {c[0], c[1], c[2], c[3], c[4], c[5], c[6], c[7]}; \
        asm volatile("amd.wmma." types " " EIGHT ", " registers ", " EIGHT ";" \
            : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7]) : __VA_ARGS__); \
        return {d[0], d[1], d[2], d[3], d[4], d[5], d[6], d[7]}; \
    }
typedef Lanes<int, 2> Words2;
typedef Lanes<int, 4> Words4;
#define OF_FP8(first, second) \
    MFMA(16x16x32_##first##_##second, long long, #first "." #second) \
    WMMA(first##_##second, Words2, #first "." #second, Words2, "{%8, %9}, {%10, %11}", "r"(a[0]), "r"(a[1]), "r"(b[0]), "r"(b[1]))
OF_FP8(fp8, fp8) OF_FP8(fp8, bf8) OF_FP8(bf8, fp8) OF_FP8(bf8, bf8)
#define OF_16_BITS(name, mfma_name, Element) \
    typedef Lanes<Element, 4> name##x4; \
    typedef Lanes<Element, 8> name##x8; \
    MFMA(mfma_name, name##x4, #name "." #name) \
    WMMA(name, name##x8, #name "." #name, Words4, "{%8, %9, %10, %11}, {%12, %13, %14, %15}", \
        "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(b[2]), "r"(b[3]))
OF_16_BITS(f16, 16x16x16f16, _Float16) OF_16_BITS(bf16, 16x16x16bf16_1k, short)
