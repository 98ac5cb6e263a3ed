# The part of _native.pyx that wraps cuda/api_transfer.h.

cdef extern from "core/api.h" namespace "gpuknn" nogil:
    cdef struct TransferJob:
        Strided host
        bool to_host
        void* on_card[2]
        int64_t part_rows, piece_rows
        int converted_size, threads
        char* pinned
        Stream stream

    cdef cppclass CTransfer "gpuknn::Transfer":
        pass

    CTransfer* c_start_transfer "gpuknn::start_transfer"(TransferJob) except +
    bool c_wait_for_part "gpuknn::wait_for_part"(CTransfer*, int64_t) except +
    void c_end_transfer "gpuknn::end_transfer"(CTransfer*)


cdef class Transfer:
    """A transfer that has started. It keeps ``held`` alive for as long as its threads run."""

    cdef CTransfer* c
    cdef object held

    def __init__(self, host, bool to_host, card, pieces, uintptr_t stream, held):
        cdef TransferJob job
        job.host = as_strided(host.ctypes.data, host.shape, host.strides, host.dtype)
        first, second, job.part_rows, job.converted_size = card
        pinned, job.piece_rows, job.threads = pieces
        job.on_card[0], job.on_card[1] = address(first), address(second)
        job.to_host, job.pinned, job.stream = to_host, <char*>address(pinned), address(stream)
        self.held = host, held
        self.c = c_start_transfer(job)

    def __dealloc__(self):
        c_end_transfer(self.c)

    def wait_for_part(self, int64_t part):
        cdef bool landed
        if self.c == NULL:
            raise ValueError("The transfer has ended.")
        with nogil:
            landed = c_wait_for_part(self.c, part)
        return landed

    def close(self):
        with nogil:
            c_end_transfer(self.c)
            self.c = NULL
