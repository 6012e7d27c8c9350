// As much of HIP's runtime header as lowbit's kernels use, over clang's builtins.
#define __device__ __attribute__((device))
#define __global__ __attribute__((global))
#define __shared__ __attribute__((shared))
#define __align__(n) __attribute__((aligned(n)))
#define __launch_bounds__(n) __attribute__((amdgpu_flat_work_group_size(1, n)))
typedef __SIZE_TYPE__ size_t;

struct Three { unsigned x, y, z; };
#define THREE(name) (Three{name##_x(), name##_y(), name##_z()})
#define threadIdx THREE(__builtin_amdgcn_workitem_id)
#define blockIdx THREE(__builtin_amdgcn_workgroup_id)
#define GRID(axis) __builtin_amdgcn_grid_size_##axis() / __builtin_amdgcn_workgroup_size_##axis()
#define gridDim (Three{GRID(x), GRID(y), GRID(z)})

template <class T> __device__ T min(T a, T b) { return a < b ? a : b; }
template <class T> __device__ T max(T a, T b) { return a > b ? a : b; }
__device__ inline float min(float a, float b) { return __builtin_fminf(a, b); }
__device__ inline float max(float a, float b) { return __builtin_fmaxf(a, b); }
__device__ inline float abs(float a) { return __builtin_fabsf(a); }
__device__ inline float fabs(float a) { return __builtin_fabsf(a); }
__device__ inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }

__device__ inline void __syncthreads() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

__device__ inline unsigned __shfl_xor(unsigned value, unsigned mask) {
    unsigned lane = __builtin_amdgcn_mbcnt_hi(~0u, __builtin_amdgcn_mbcnt_lo(~0u, 0));
    return __builtin_amdgcn_ds_bpermute((lane ^ mask) << 2, value);
}
