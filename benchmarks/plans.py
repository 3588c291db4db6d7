"""Plans for three large models, and what the mock makes of them: `python -m benchmarks.plans [--confirm] [NAME...]`.

With --confirm it needs ttnn, and takes minutes for each model.
"""

import argparse
import json
import tempfile

from benchmarks.shapes import config_of, tt_export

CASES = {"llama-8b": "n150", "qwen3-30b-a3b": "t3k", "llama-70b": "t3k"}


def row(name: str, confirm: bool) -> list[object]:
    with tempfile.TemporaryDirectory() as folder:
        config_of(name).save_pretrained(folder)
        run = tt_export("plan", folder, "--card", CASES[name], "--sequences", "32", "--json", *["--confirm"] * confirm)
    plan = json.loads(run.output)
    cells = [name, plan["card"], plan["precision"], f"{(plan['weight_bytes'] + plan['state_bytes']) / 1e9:.3f}"]
    cells += [plan["most_cache_tokens"], f"{plan['estimate']['decode_seconds'] * 1e3:.1f}", len(plan["host_ops"])]
    cells += [f"{run.cpu_seconds:.0f}", f"{run.peak_bytes / 1e9:.2f}"]
    if confirm:
        mock = plan["mock"]
        cells += [f"{mock['allocated_bytes'] / 1e9:.3f}", mock["host_ops"], mock["new_programs"]]
        cells += [mock["launches"]["decode 32"]]
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(CASES), metavar="NAME", help=", ".join(CASES))
    parser.add_argument("--confirm", action="store_true")
    options = parser.parse_args()
    heads = ["Shapes", "Card", "Precision", "Weights and cache, GB", "Most tokens", "Decode step, ms", "Host operators"]
    heads += ["CPU s", "Peak GB"]
    heads += ["Mock: allocated, GB", "Host operators", "New programs", "Launches a step"] * options.confirm
    print(f"| {' | '.join(heads)} |\n|{'---|' * len(heads)}")
    for name in options.names:
        print(f"| {' | '.join(map(str, row(name, options.confirm)))} |", flush=True)


if __name__ == "__main__":
    main()
