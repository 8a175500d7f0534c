"""Each op as the manual defines it, in plain numpy. None of fp4tune's decoding or arithmetic is used."""

import numpy as np
import torch

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def array(tensor):
    return tensor.detach().cpu().double().numpy()


def nibbles(tensor):
    """Along axis 1, the low one of each byte first."""
    packed = tensor.cpu().view(torch.uint8).numpy()
    return np.stack([packed % 16, packed // 16], 2).reshape(len(packed), -1, *packed.shape[2:]).astype(int)


def nvfp4(codes, scales):
    return E2M1[nibbles(codes)] * array(scales).repeat(16, 1)


def matrix(state):
    """The `[n, k]` values of a weight's `state_dict`."""
    if "global_scale" in state:
        return nvfp4(state["codes"], state["scales"]) * array(state["global_scale"])
    codes = nibbles(state["codes"])
    if "group_size" not in state:
        return E2M1[codes] * 2.0 ** (array(state["scales"]).repeat(32, 1) - 127)
    size = int(state["group_size"])
    groups = np.arange(codes.shape[1]) // (size if size > 0 else codes.shape[1])
    zero_points = array(state["zero_points"])[:, groups] if "zero_points" in state else 8
    stored = (codes - zero_points) * array(state["scales"])[:, groups]
    return stored[:, np.argsort(array(state["permutation"]))] if "permutation" in state else stored


def silu(x):
    return x * (1 + np.tanh(x / 2)) / 2


def nvfp4_product(a, b, sfa, sfb, alpha):
    return alpha * np.einsum("mk...,nk...->mn...", nvfp4(a, sfa), nvfp4(b, sfb))


def nvfp4_gemv(a, b, sfa, sfb, alpha):
    return nvfp4_product(a, b[:1], sfa, sfb[:1], alpha)


def nvfp4_dual_gemm(a, b1, b2, sfa, sfb1, sfb2, alpha1, alpha2):
    return silu(nvfp4_product(a, b1, sfa, sfb1, alpha1)) * nvfp4_product(a, b2, sfa, sfb2, alpha2)


def int4_gemv(weights, scales, x):
    codes = nibbles(weights)
    signed = np.where(codes < 8, codes, codes - 16)
    return (signed * array(scales).repeat(128)[: codes.size].reshape(codes.shape)) @ array(x)


def linear(x, weight, bias=None):
    return array(x) @ matrix(weight.state_dict()).T + (0 if bias is None else array(bias))


def swiglu(x, gate, up):
    return silu(linear(x, gate)) * linear(x, up)
