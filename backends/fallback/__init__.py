"""ExecuTorch's own kernels, which run what stays outside a delegate."""
