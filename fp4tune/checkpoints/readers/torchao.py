"""torchao's NVFP4Tensor and MXTensor in safetensors, whose attributes are JSON in the file's header."""

from fp4tune.checkpoints.locating import parse_json
from fp4tune.checkpoints.parsed import CheckpointReader, Parsed, mxfp4, nvfp4
from fp4tune.checkpoints.settings import Keys, known
from fp4tune.checkpoints.tensors import LayerTensors

_ATTRIBUTES: Keys = {
    **known("_type _tensor_data_names"),
    "_data": known(
        "is_swizzled_scales block_size elem_dtype orig_dtype use_triton_kernel kernel_preference act_quant_kwargs"
    ),
}
# quant_type is the recipe that was applied. Each tensor's own attributes say what came of it.
_SETTINGS = known("quant_type quant_type_kwargs include_input_output_embeddings untie_embedding_weights")


def _parse(stored: LayerTensors) -> Parsed:
    key = f"{stored.name}.weight".removeprefix(".")
    if (text := stored.checkpoint.metadata.get(key)) is None:
        stored.refuse("the file's header has lost torchao's metadata, which says whether the scales are swizzled")
    described = parse_json(text, f"the metadata of {key}")
    kind, details = described.get("_type"), described.get("_data", {})
    if kind not in ("NVFP4Tensor", "MXTensor"):
        stored.refuse(f"it is torchao's {kind}, and only NVFP4Tensor and MXTensor are supported")
    stored.audit(described, _ATTRIBUTES, "torchao metadata")
    if not isinstance(swizzled := details.get("is_swizzled_scales"), bool):
        stored.refuse("torchao's metadata does not say whether the scales are swizzled")
    if details.get("block_size", size := 32 if kind == "MXTensor" else 16) != size:
        stored.refuse(f"its block_size is {details['block_size']}, not {size}")
    if kind == "MXTensor":
        if (element := details.get("elem_dtype", {}).get("_data")) != "float4_e2m1fn_x2":
            stored.refuse(f"it is an MXTensor of {element}, and only MXFP4 is supported")
        return mxfp4(stored, "_weight_qdata", "_weight_scale", swizzled=swizzled)
    part = "_weight_per_tensor_scale"
    has_factor = part in stored.parts or "per_tensor_scale" in described.get("_tensor_data_names", ())
    factor = stored.global_scale(part) if has_factor else lambda: None
    return nvfp4(stored, "_weight_qdata", "_weight_scale", factor, swizzled=swizzled)


READER = CheckpointReader(("torchao",), ("_weight_qdata",), _SETTINGS, _parse, without_config=("_weight_qdata",))
