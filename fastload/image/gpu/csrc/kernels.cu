/* Kernels that turn JPEG bytes into batch tensors, bit-identical to Pillow.
 *
 * NVRTC compiles each KERNEL as a CUDA kernel. The tests' CPU kernel emulator defines the macros below for g++, and
 * runs the same source in several thread orders. A kernel processes one image in phases: PARALLEL_FOR distributes a
 * phase's items over threads, and BARRIER ends the phase. Within a phase no item reads what another writes, so every
 * order gives the device's result. To preserve that, use no warp intrinsics, atomics or fused multiply-add.
 *
 * `data` is the buffer that GpuProgramBuilder (builder.py) writes. `scratch` is uninitialized.
 */
#ifdef __CUDACC__
#define KERNEL(name) extern "C" __global__ void __launch_bounds__(512) name
#define IMAGE_INDEX blockIdx.x
#define PARALLEL_FOR(i, n) for (int i = blockIdx.y * blockDim.x + threadIdx.x; i < (n); i += gridDim.y * blockDim.x)
#define BARRIER __syncthreads() /* valid only in a kernel with one thread block per image */
#define SHARED __shared__
#define CONSTANT_TABLE __device__ const
#define INLINE_METHOD __device__ __forceinline__
#endif

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;
typedef int Lanes;

#include "../../jpeg/arithmetic.h"
#include "picture.h"
#include "entropy.h"
#include "reconstruct.h"
#include "operations.h"
#include "transform.h"
