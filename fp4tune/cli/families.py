"""`fp4tune families`."""

from fp4tune.cli import options as o
from fp4tune.cli.printing import print_json
from fp4tune.families import DEFAULT_FAMILY, all_families


def families(json: o.Json = False) -> None:
    """List the operations, with their dimensions, variants and knobs."""
    if json:
        print_json(
            [
                {
                    "name": family.name,
                    "summary": family.summary,
                    "dimensions": dict(family.dimensions),
                    "options": {option.name: option.values for option in family.options},
                    "kernels": {each.name: {knob.name: knob.values for knob in each.knobs} for each in family.kernels},
                }
                for family in all_families()
            ]
        )
        return
    for family in all_families():
        print(f"{family.name}{' (default)' if family.name == DEFAULT_FAMILY else ''}: {family.summary}")
        print("  shape:", ", ".join(f"{name}={size}" if size else name for name, size in family.dimensions.items()))
        for option in family.options:
            print(f"  --{option.name.replace('_', '-')} {'|'.join(option.values)}: {option.doc}")
        for kernel in family.kernels:
            print(f"  kernel {kernel.name}")
            for knob in kernel.knobs:
                print(f"    {knob.name} {'|'.join(map(str, knob.values))}: {knob.doc}")
