/* How kernels are launched, and how their threads and blocks combine results. Every sum is taken
 * in an order that the sizes alone fix. */
#ifndef KERNELS_CUDA_GRID_CUH
#define KERNELS_CUDA_GRID_CUH

#include "kernels/cuda/launch.h"

#define DEVICE static __device__ __forceinline__

constexpr int WARP_THREADS = 32;
constexpr int BLOCK_THREADS = 256; /* of every kernel */
constexpr int BLOCK_WARPS = BLOCK_THREADS / WARP_THREADS;
constexpr unsigned WHOLE_WARP = 0xffffffffU;

constexpr int64_t MAX_BLOCKS = INT32_MAX;
/* Of a kernel that adds up a whole tensor: enough to fill any GPU, and the same on all of them. */
constexpr int64_t MAX_SUMMING_BLOCKS = 512;

static __host__ __device__ __forceinline__ int64_t divide_up(int64_t count, int64_t size)
{
    return (count + size - 1) / size;
}

/* The kernel must call grid_await_turn() before it touches what another kernel may. */
template <typename... Parameters, typename... Arguments>
static cudaError_t grid_launch_shaped(const launch *launch, dim3 blocks,
                                      void (*kernel)(Parameters...), Arguments... arguments)
{
    cudaLaunchAttribute attributes[2] = {}, *next = attributes;
    if (launch->early) {
        next->id = cudaLaunchAttributeProgrammaticStreamSerialization;
        next++->val.programmaticStreamSerializationAllowed = 1;
    }
#if CUDART_VERSION >= 12050
    if (launch->shared_percent) {
        next->id = cudaLaunchAttributePreferredSharedMemoryCarveout;
        next++->val.sharedMemCarveout = unsigned(launch->shared_percent);
    }
#endif

    cudaLaunchConfig_t config = {};
    config.gridDim = blocks;
    config.blockDim = dim3(BLOCK_THREADS);
    config.dynamicSmemBytes = size_t(launch->shared_bytes);
    config.stream = launch->stream;
    config.attrs = attributes;
    config.numAttrs = unsigned(next - attributes);
    return cudaLaunchKernelEx(&config, kernel, arguments...);
}

/* Launches `wanted` blocks, but at least one and at most `limit`: kernels stride over the rest. */
template <typename... Parameters, typename... Arguments>
static cudaError_t grid_launch(const launch *launch, int64_t wanted, int64_t limit,
                               void (*kernel)(Parameters...), Arguments... arguments)
{
    const unsigned blocks = unsigned(wanted < 1 ? 1 : wanted < limit ? wanted : limit);
    return grid_launch_shaped(launch, dim3(blocks), kernel, arguments...);
}

/* Waits until the kernel before this one has ended and its writes can be seen. */
DEVICE void grid_await_turn()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/* Lets the next kernel's blocks take their places now, to wait there for their turn. */
DEVICE void grid_admit_next()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/* Starts to bring `size_bytes` into the second cache. Address and size are multiples of 16. */
DEVICE void cache_prefetch(const void *memory, unsigned size_bytes)
{
#if __CUDA_ARCH__ >= 900
    asm volatile(
        "cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(__cvta_generic_to_global(memory)),
        "r"(size_bytes));
#endif
}

/* This thread's number among all of the grid's, and their count. */
DEVICE int64_t grid_thread()
{
    return int64_t(blockIdx.x) * BLOCK_THREADS + threadIdx.x;
}

DEVICE int64_t grid_threads()
{
    return int64_t(gridDim.x) * BLOCK_THREADS;
}

/* True in the last of `blocks` blocks to get here, which may then read what thread 0 of each wrote
 * beforehand. It leaves the count at zero. */
DEVICE bool grid_finishes_here(unsigned *arrivals, unsigned blocks)
{
    bool last = false;
    if (threadIdx.x == 0) {
        __threadfence();
        last = atomicInc(arrivals, blocks - 1) == blocks - 1;
        __threadfence();
    }
    return __syncthreads_or(last);
}

struct plus {
    template <typename T> __device__ T operator()(T a, T b) const
    {
        return a + b;
    }
};

struct least {
    template <typename T> __device__ T operator()(T a, T b) const
    {
        return b < a ? b : a;
    }
};

struct greatest {
    template <typename T> __device__ T operator()(T a, T b) const
    {
        return b > a ? b : a;
    }
};

/* These two are called by all threads, and give all of them the result. */
template <typename T, typename Combine> DEVICE T warp_reduce(T value, Combine combine)
{
#pragma unroll
    for (int distance = WARP_THREADS / 2; distance > 0; distance /= 2)
        value = combine(value, __shfl_xor_sync(WHOLE_WARP, value, distance));
    return value;
}

template <typename T, typename Combine> DEVICE T block_reduce(T value, Combine combine)
{
    __shared__ T of_warp[BLOCK_WARPS];
    value = warp_reduce(value, combine);
    if (threadIdx.x % WARP_THREADS == 0)
        of_warp[threadIdx.x / WARP_THREADS] = value;
    __syncthreads();
    value = of_warp[0];
#pragma unroll
    for (int warp = 1; warp < BLOCK_WARPS; warp++)
        value = combine(value, of_warp[warp]);
    __syncthreads();
    return value;
}

/* The larger of `amax` and |value| in one instruction, which unlike fmaxf keeps a NaN. */
DEVICE float amax_include(float amax, float value)
{
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(amax) : "f"(fabsf(value)));
    return amax;
}

/* A block's amax, in shared memory. All threads add to it, meet at a barrier, and publish it. */
struct block_amax {
    uint32_t of_warp[BLOCK_WARPS];

    __device__ void add(float amax)
    {
        uint32_t bits = __reduce_max_sync(WHOLE_WARP, __float_as_uint(amax));
        if (threadIdx.x % WARP_THREADS == 0)
            of_warp[threadIdx.x / WARP_THREADS] = bits;
    }

    /* Raises the bits at `target` to it. */
    __device__ void publish(uint32_t *target) const
    {
        if (threadIdx.x >= WARP_THREADS)
            return;
        uint32_t bits = __reduce_max_sync(WHOLE_WARP, of_warp[threadIdx.x % BLOCK_WARPS]);
        if (threadIdx.x == 0)
            atomicMax(target, bits);
    }
};

/* The same in one call. */
DEVICE void amax_publish(uint32_t *target, float amax)
{
    __shared__ block_amax shared;
    shared.add(amax);
    __syncthreads();
    shared.publish(target);
    __syncthreads();
}

#endif
