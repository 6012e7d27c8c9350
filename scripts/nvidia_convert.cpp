// Reads f32 values, and writes for each its E4M3, E5M2, E2M3, E3M2 and E2M1 code, by the host form
// of NVIDIA's saturating conversions.
#include <cstdio>
#include <cuda_fp4.h>
#include <cuda_fp6.h>
#include <cuda_fp8.h>

int main() {
    for (float value; std::fread(&value, sizeof value, 1, stdin) == 1;) {
        std::putchar(__nv_cvt_float_to_fp8(value, __NV_SATFINITE, __NV_E4M3));
        std::putchar(__nv_cvt_float_to_fp8(value, __NV_SATFINITE, __NV_E5M2));
        std::putchar(__nv_cvt_float_to_fp6(value, __NV_E2M3, cudaRoundNearest));
        std::putchar(__nv_cvt_float_to_fp6(value, __NV_E3M2, cudaRoundNearest));
        std::putchar(__nv_cvt_float_to_fp4(value, __NV_E2M1, cudaRoundNearest));
    }
}
