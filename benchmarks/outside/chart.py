"""Draws `{model: {workload: {weights: {engine: figures}}}}` from standard input, as medians and ranges."""

import json
import sys
from statistics import median

import matplotlib.pyplot as plot  # type: ignore[import-not-found]

COLOURS = {"Shardline": "#0b6bcb", "llama.cpp": "#e39a2d", "OpenVINO": "#6aa36f", "transformers": "#999999"}

models = json.load(sys.stdin)
figure, rows = plot.subplots(
    len(models), 4, figsize=(16, 2.9 * len(models) + 0.4), squeeze=False, layout="constrained"
)
legend = {}
for row, (model, workloads) in zip(rows, models.items(), strict=True):
    row[0].set_ylabel(model)
    for axes, (workload, widths) in zip(row, workloads.items(), strict=True):
        for place, engines in enumerate(widths.values()):
            for offset, name in enumerate(name for name in COLOURS if name in engines):
                middle, low, high = (pick(engines[name]) for pick in (median, min, max))
                errors = [[middle - low], [high - middle]]
                legend[name] = axes.bar(
                    place + 0.21 * (offset - 1), middle, 0.2, yerr=errors, color=COLOURS[name]
                )
        axes.set_xticks(range(len(widths)), list(widths), fontsize=8)
        axes.set_title(workload + (" (lower is better)" if workload.endswith("ms") else ""), fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
figure.legend(legend.values(), legend, loc="outside lower center", ncols=len(legend), frameon=False)
figure.savefig(sys.argv[1], dpi=90)
