"""The kernels for a GPU, in Triton. They never wait for the host, so CUDA graphs can hold them."""

from keyturn_kernels.gpu import cached, new, write


class Gpu:
    write = staticmethod(write.write)
    attend_cached = staticmethod(cached.attend_cached)
    attend_new = staticmethod(new.attend_new)
