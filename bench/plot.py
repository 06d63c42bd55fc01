"""The plot of docs/performance.md."""

import math
from html import escape

ROW, ONE, DOUBLING = 24, 420, 80


def bars(ratios: dict[str, float]) -> str:
    """An SVG with a bar for each ratio, to the right of 1 for a win, on a logarithmic scale."""
    height = ROW * (len(ratios) + 2)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="860" height="{height}" font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        f'<text x="{ONE - 8}" y="20" text-anchor="end" fill="#b45309">← the best peer wins</text>',
        f'<text x="{ONE + 8}" y="20" fill="#0f766e">wakegate wins → (logarithmic)</text>',
    ]
    for row, (name, ratio) in enumerate(ratios.items()):
        y, end = ROW * (row + 1.5), ONE + DOUBLING * math.log2(ratio)
        colour = "#0f766e" if ratio >= 1 else "#b45309"
        parts += [
            f'<text x="10" y="{y + 12}">{escape(name)}</text>',
            f'<rect x="{min(ONE, end):.1f}" y="{y}" width="{abs(end - ONE):.1f}" height="16" fill="{colour}"/>',
            f'<text x="{max(ONE, end) + 6:.1f}" y="{y + 12}" fill="{colour}">{ratio:.2f}x</text>',
        ]
    parts.append(f'<path d="M{ONE} 8V{height - 8}" stroke="#444"/></svg>\n')
    return "\n".join(parts)
