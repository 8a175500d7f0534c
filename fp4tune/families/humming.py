"""What Humming (humming-kernels 0.1.21.post1), the library that we are timed against, calls our weight formats."""

WEIGHT_CONFIGS: dict[str, dict[str, str]] = {
    "nvfp4": {"dtype": "float4e2m1", "scale_dtype": "float8e4m3", "scale_2_type": "tensor"},
    "int4": {"dtype": "uint4"},
    "mxfp4": {"dtype": "float4e2m1", "scale_dtype": "float8e8m0"},
}
