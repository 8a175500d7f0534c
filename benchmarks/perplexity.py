"""The perplexity of a pretrained model before quantizing, after it, and after saving and loading it again.

    python benchmarks/perplexity.py [--model ID_OR_FOLDER] [--text FILE] [--device cuda]

The default text is the start of the Python language reference, as the standard library has it for `help`. It differs a
little between versions of Python. The CPU computes in float32, and a GPU in bfloat16.
"""

import argparse
import copy
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

import fp4tune

FORMATS = {
    "NVFP4": {"format": "nvfp4"},
    "MXFP4": {"format": "mxfp4"},
    "INT4, groups of 128": {"format": "int4"},
    "INT4, groups of 32 with zero points": {"format": "int4", "group_size": 32, "zero_points": True},
}
WINDOW = 512  # tokens, each window without the context of the one before


def perplexity(model: Any, windows: torch.Tensor) -> float:
    losses = [model(ids, labels=ids).loss for ids in windows.to(model.device).split(2)]
    return float(torch.stack(losses).mean().exp())


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="a UTF-8 file")
    parser.add_argument("--pairs", type=int, default=2, help=f"how many pairs of windows of {WINDOW} tokens to score")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    text = arguments.text.read_text("utf-8") if arguments.text else "\n".join(topics.values())
    count, tokenizer = 2 * arguments.pairs * WINDOW, transformers.AutoTokenizer.from_pretrained(arguments.model)
    ids = tokenizer(text, return_tensors="pt", truncation=True, max_length=count).input_ids
    if ids.numel() < count:
        parser.error(f"the text has {ids.numel()} tokens, and {count} are needed")
    windows, dtype = ids.view(-1, WINDOW), torch.float32 if arguments.device == "cpu" else torch.bfloat16
    original = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16)
    before = perplexity(copy.deepcopy(original).to(arguments.device, dtype), windows)
    print("| Weights | Saved, MB | Perplexity | After saving and loading |\n|---|---|---|---|")
    print(f"| bf16 | {sum(each.nbytes for each in original.parameters()) / 1e6:.0f} | {before:.2f} | |", flush=True)
    for name, options in FORMATS.items():
        model = fp4tune.quantize_model(copy.deepcopy(original).to(arguments.device), **options)
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            size = sum(each.stat().st_size for each in Path(folder).glob("*.safetensors"))
            loaded = perplexity(fp4tune.load_model(folder, device=arguments.device, dtype=dtype), windows)
        print(f"| {name} | {size / 1e6:.0f} | {perplexity(model.to(dtype), windows):.2f} | {loaded:.2f} |", flush=True)


if __name__ == "__main__":
    main()
