// Tells the host the parameter types of a user's kernel: they are spelled out in the mangled name of
// nvkern_probe<decltype(nvkern_codes_of(kernel))>. nvkern/runtime/arguments.py reads the codes.
//
// The driver knows only the parameters' sizes, by which a float cannot be told from an int, nor a pointer from an i64.
// Every name has a prefix, because a user's options may define short ones as macros, as in -DSIZE=64.
#pragma once

constexpr int NVKERN_OTHER = 0, NVKERN_SIGNED = 1, NVKERN_UNSIGNED = 2, NVKERN_FLOAT = 3, NVKERN_BOOL = 4;
constexpr int NVKERN_WRAPPED = 5;
constexpr int NVKERN_POINTER = 1 << 3, NVKERN_TO_CONST = 1 << 4, NVKERN_ALIGNMENT_SHIFT = 5, NVKERN_SIZE_SHIFT = 14;
constexpr int NVKERN_FORMAT_SHIFT = 32;

// A type that converts to float, such as __half, holds one number, where a vector holds several.
template <class NvkernType, class = float>
constexpr int NVKERN_CLASS_KIND = NVKERN_OTHER;
template <class NvkernType>
constexpr int NVKERN_CLASS_KIND<NvkernType, decltype(static_cast<float>(*(NvkernType*)nullptr))> = NVKERN_WRAPPED;

template <class NvkernType>
constexpr int NVKERN_KIND = __is_enum(NvkernType) ? NVKERN_SIGNED : NVKERN_CLASS_KIND<NvkernType>;
// clang-format off
template <> constexpr int NVKERN_KIND<char> = NVKERN_SIGNED;
template <> constexpr int NVKERN_KIND<signed char> = NVKERN_SIGNED;
template <> constexpr int NVKERN_KIND<short> = NVKERN_SIGNED;
template <> constexpr int NVKERN_KIND<int> = NVKERN_SIGNED;
template <> constexpr int NVKERN_KIND<long> = NVKERN_SIGNED;
template <> constexpr int NVKERN_KIND<long long> = NVKERN_SIGNED;
template <> constexpr int NVKERN_KIND<unsigned char> = NVKERN_UNSIGNED;
template <> constexpr int NVKERN_KIND<unsigned short> = NVKERN_UNSIGNED;
template <> constexpr int NVKERN_KIND<unsigned int> = NVKERN_UNSIGNED;
template <> constexpr int NVKERN_KIND<unsigned long> = NVKERN_UNSIGNED;
template <> constexpr int NVKERN_KIND<unsigned long long> = NVKERN_UNSIGNED;
template <> constexpr int NVKERN_KIND<float> = NVKERN_FLOAT;
template <> constexpr int NVKERN_KIND<double> = NVKERN_FLOAT;
template <> constexpr int NVKERN_KIND<bool> = NVKERN_BOOL;
// clang-format on

// The narrow floats of NVIDIA's headers, which are not included here. fp16 and bf16 have one size, as have the FP8s.
struct __half;
struct __nv_bfloat16;
struct __nv_fp8_e4m3;
struct __nv_fp8_e5m2;
struct __nv_fp8_e8m0;
struct __half2;
struct __nv_bfloat162;
struct __nv_fp8x2_e4m3;
struct __nv_fp8x4_e4m3;
struct __nv_fp8x2_e5m2;
struct __nv_fp8x4_e5m2;

template <class NvkernType>
constexpr long long NVKERN_FORMAT = 0;
// clang-format off
template <> constexpr long long NVKERN_FORMAT<__half> = 1;
template <> constexpr long long NVKERN_FORMAT<__nv_bfloat16> = 2;
template <> constexpr long long NVKERN_FORMAT<__nv_fp8_e4m3> = 3;
template <> constexpr long long NVKERN_FORMAT<__nv_fp8_e5m2> = 4;
template <> constexpr long long NVKERN_FORMAT<__nv_fp8_e8m0> = 5;
template <> constexpr long long NVKERN_FORMAT<__half2> = 1;
template <> constexpr long long NVKERN_FORMAT<__nv_bfloat162> = 2;
template <> constexpr long long NVKERN_FORMAT<__nv_fp8x2_e4m3> = 3;
template <> constexpr long long NVKERN_FORMAT<__nv_fp8x4_e4m3> = 3;
template <> constexpr long long NVKERN_FORMAT<__nv_fp8x2_e5m2> = 4;
template <> constexpr long long NVKERN_FORMAT<__nv_fp8x4_e5m2> = 4;
// clang-format on

// Void and incomplete types have no size, and take the second overload.
template <class NvkernType, int NVKERN_SIZE = int(sizeof(NvkernType) < 65536 ? sizeof(NvkernType) : 0)>
__device__ constexpr long long nvkern_value_code(int) {
  return NVKERN_KIND<NvkernType> |
         int(alignof(NvkernType) < 256 ? alignof(NvkernType) : 256) << NVKERN_ALIGNMENT_SHIFT |
         NVKERN_SIZE << NVKERN_SIZE_SHIFT | NVKERN_FORMAT<NvkernType> << NVKERN_FORMAT_SHIFT;
}
template <class NvkernType>
__device__ constexpr long long nvkern_value_code(long) {
  return NVKERN_OTHER | 1 << NVKERN_ALIGNMENT_SHIFT;
}

template <class NvkernType>
constexpr long long NVKERN_CODE = nvkern_value_code<NvkernType>(0);
template <class NvkernType>
constexpr long long NVKERN_CODE<NvkernType*> = NVKERN_POINTER | nvkern_value_code<NvkernType>(0);
template <class NvkernType>
constexpr long long NVKERN_CODE<const NvkernType*> =
    NVKERN_POINTER | NVKERN_TO_CONST | nvkern_value_code<NvkernType>(0);
template <class NvkernType>
constexpr long long NVKERN_CODE<volatile NvkernType*> = NVKERN_CODE<NvkernType*>;
template <class NvkernType>
constexpr long long NVKERN_CODE<const volatile NvkernType*> = NVKERN_CODE<const NvkernType*>;
// A reference is passed as an address.
template <class NvkernType>
constexpr long long NVKERN_CODE<NvkernType&> = NVKERN_CODE<NvkernType*>;

template <long long... NVKERN_CODES>
struct NvkernCodes {};

template <class... NvkernTypes>
__device__ NvkernCodes<NVKERN_CODE<NvkernTypes>...> nvkern_codes_of(void (*)(NvkernTypes...));

template <class>
__global__ void nvkern_probe() {}
