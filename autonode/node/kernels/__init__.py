"""The network's computations: a plain-torch reference, and fused CPU and GPU kernels."""
