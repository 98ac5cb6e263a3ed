# A function that returns `wide_void` is also compiled for AVX2 where the toolchain can do that, and
# the loader picks that version if the processor has it. Both give the same bits.

cdef extern from *:
    """
    #if defined(__x86_64__) && defined(__GLIBC__) && defined(__GNUC__) && !defined(__clang__)
    #define GPUKNN_WIDE_VOID __attribute__((target_clones("avx2", "default"))) void
    #else
    #define GPUKNN_WIDE_VOID void
    #endif
    #if defined(__GNUC__)
    #define GPUKNN_FETCH(address) __builtin_prefetch(address)
    #else
    #define GPUKNN_FETCH(address) ((void)(address))
    #endif
    """
    void fetch "GPUKNN_FETCH"(const void* address) noexcept nogil
    ctypedef void wide_void "GPUKNN_WIDE_VOID"
