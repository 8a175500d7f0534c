"""What rounding to 4 bits costs a pretrained model, in perplexity and in KL divergence, and the bytes that it saves.

    python benchmarks/perplexity.py [--model ID_OR_FOLDER] [--text FILE] [--device cuda] [--fp8]

The default text is the start of the Python language reference, as the standard library has it for `help`. It differs a
little between versions of Python. The CPU computes in float32, and a GPU in bfloat16.

--fp8 measures what compute="fp8" adds instead. It rounds as the kernels do, in plain torch, in each launch that fits.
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
from fp4tune.families.fp8 import round_tokens
from fp4tune.formats.packing import fp8_values
from fp4tune.integrations.torch.launches import launches

FORMATS: dict[str, dict[str, Any]] = {
    "NVFP4": {"format": "nvfp4"},
    "NVFP4, but attention in bf16": {"format": "nvfp4", "ignore": ["self_attn"]},
    "MXFP4": {"format": "mxfp4"},
    "INT4, groups of 128": {"format": "int4"},
    "INT4, groups of 32 with zero points": {"format": "int4", "group_size": 32, "zero_points": True},
}
WINDOW = 512  # tokens, each window without the context of the one before


def log_probabilities(model: Any, windows: torch.Tensor) -> torch.Tensor:
    return torch.cat([model(ids).logits[:, :-1].float().log_softmax(-1) for ids in windows.to(model.device).split(2)])


def perplexity(scores: torch.Tensor, windows: torch.Tensor) -> str:
    return f"{(-scores.gather(-1, windows[:, 1:, None].to(scores.device)).mean()).exp():.2f}"


def divergence(scores: torch.Tensor, original: torch.Tensor) -> str:
    """KL(original || these) in nats, as the mean over the tokens."""
    return f"{(original.exp() * (original - scores)).sum(-1).mean():.3f}"


def megabytes(size: int) -> str:
    return f"{size / 1e6:.0f}"


def row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def emulate_fp8(model: Any, floats: Any) -> tuple[int, int]:
    """Make a float model compute what a 4-bit one does in FP8. Return how many matrices are in FP8, of how many."""
    fits = []
    for launch in launches(model):
        first, sizes = model.get_submodule(next(iter(launch.layers))), [each.n for each in launch.layers.values()]
        layers = [floats.get_submodule(name) for name in launch.layers]
        is_one_weight = launch.family == "linear" and len(layers) > 1
        weights = first._shared.weights if is_one_weight else [model.get_submodule(n).weight for n in launch.layers]
        fits += [in_fp8 := launch.compute == "fp8"] * len(layers)
        values = [fp8_values(w._data, w._layout, slice(0, w.shape[0])) if in_fp8 else w.dequantize() for w in weights]
        for layer, rows in zip(layers, torch.cat(values).split(sizes), strict=True):
            layer.weight.copy_(rows)
            if in_fp8:
                layer.register_forward_pre_hook(lambda _, inputs: round_tokens(inputs[0]).float())
    return sum(fits), len(fits)


def fp8_table(original: Any, windows: torch.Tensor) -> None:
    row("Weights", "Matrices in FP8", "Perplexity, exact", "In FP8", "KL from exact")
    print("|---" * 5 + "|")
    for name, options in FORMATS.items():
        if "ignore" not in options:
            model, floats = (
                fp4tune.quantize_model(copy.deepcopy(original), **options, compute="fp8"),
                copy.deepcopy(original),
            )
            counts = emulate_fp8(model, floats.float())
            exact, rounded = (log_probabilities(each, windows) for each in (model.float(), floats))
            scores = perplexity(exact, windows), perplexity(rounded, windows), divergence(rounded, exact)
            row(name, "{} of {}".format(*counts), *scores)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="a UTF-8 file")
    parser.add_argument("--pairs", type=int, default=2, help=f"how many pairs of windows of {WINDOW} tokens to score")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--fp8", action="store_true", help="on the CPU, for a dense model")
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    text = arguments.text.read_text("utf-8") if arguments.text else "\n".join(topics.values())
    count, tokenizer = 2 * arguments.pairs * WINDOW, transformers.AutoTokenizer.from_pretrained(arguments.model)
    ids = tokenizer(text, return_tensors="pt", truncation=True, max_length=count).input_ids
    if ids.numel() < count:
        parser.error(f"the text has {ids.numel()} tokens, and {count} are needed")
    windows, dtype = ids.view(-1, WINDOW), torch.float32 if arguments.device == "cpu" else torch.bfloat16
    original = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16)
    if arguments.fp8:
        return fp8_table(original, windows)
    before = log_probabilities(copy.deepcopy(original).to(arguments.device, dtype), windows)
    # A token reads every weight but the embeddings, of which a tied head is a second use.
    head, whole = original.get_output_embeddings().weight, sum(each.nbytes for each in original.parameters())
    unread = 0 if head is (embeddings := original.get_input_embeddings().weight) else embeddings.nbytes
    titles = ("Saved, MB", "Perplexity", "After saving and loading", "KL", "A token reads, MB")
    row("Weights", *titles, "With lm_head: KL", "A token reads, MB")
    print("|---" * 8 + "|")
    row("bf16", megabytes(whole), perplexity(before, windows), "", "0", megabytes(whole - unread), "", "")
    for name, options in FORMATS.items():
        model = fp4tune.quantize_model(copy.deepcopy(original).to(arguments.device), **options)
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            size = sum(each.stat().st_size for each in Path(folder).glob("*.safetensors"))
            loaded = log_probabilities(fp4tune.load_model(folder, device=arguments.device, dtype=dtype), windows)
        after = log_probabilities(model.to(dtype), windows)
        cells = [perplexity(after, windows), perplexity(loaded, windows), divergence(after, before)]
        rounded = fp4tune.quantize(head.to(arguments.device), **{k: v for k, v in options.items() if k != "ignore"})
        model.set_output_embeddings(fp4tune.nn.Linear(rounded, model.get_output_embeddings().bias))
        cells += [megabytes(size - unread), divergence(log_probabilities(model, windows), before)]
        row(name, megabytes(size), *cells, megabytes(size - unread - head.nbytes + rounded.nbytes))


if __name__ == "__main__":
    main()
