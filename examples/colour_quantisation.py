"""Reduces a photograph to a few colours with k-means, and writes it beside the original.

The photograph ships with scikit-learn: https://www.flickr.com/photos/danielbuechele/6061409035/,
by danielbuechele, under CC BY 2.0. Pillow reads it and writes the result.
"""

from __future__ import annotations

import argparse
import time
from pathlib import Path

import numpy as np
import sklearn.cluster
from PIL import Image, ImageDraw, ImageFont
from sklearn.datasets import load_sample_image

import gpuknn

CAPTION_HEIGHT = 36
GAP = 8


def side_by_side(pictures: dict[str, np.ndarray]) -> Image.Image:
    """Lay out pictures of one size in a row, each above its caption."""
    height, width, _ = next(iter(pictures.values())).shape
    size = (len(pictures) * (width + GAP) - GAP, height + CAPTION_HEIGHT)
    sheet = Image.new("RGB", size, "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(20)
    for number, (caption, picture) in enumerate(pictures.items()):
        left = number * (width + GAP)
        sheet.paste(Image.fromarray(picture), (left, 0))
        pen.text((left + 6, height + 6), caption, "black", font)
    return sheet


def main() -> None:
    photo = load_sample_image("china.jpg")
    pixels = photo.reshape(-1, 3).astype(np.float32)

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=len(pixels), help="pixels to learn from")
    parser.add_argument("--colours", type=int, default=64, help="size of the palette")
    parser.add_argument("--output", type=Path, default="colour_quantisation.jpg")
    args = parser.parse_args()
    if not 1 <= args.colours <= args.size <= len(pixels):
        parser.error(f"1 <= --colours <= --size <= {len(pixels)} must hold")
    sample = np.random.default_rng(0).permutation(pixels)[: args.size]

    models = {}
    for name, kind in (("gpuknn", gpuknn.KMeans), ("scikit-learn", sklearn.cluster.KMeans)):
        start = time.perf_counter()  # gpuknn's first call also starts CUDA.
        models[name] = model = kind(args.colours, random_state=0).fit(sample)
        elapsed = 1000 * (time.perf_counter() - start)
        error = np.sqrt(model.inertia_ / sample.size)
        print(f"{name:<14}{elapsed:>9.1f} ms{model.n_iter_:>5} steps   RMS error {error:.2f}")

    # The two may start from different pixels, so their palettes are about as good, not the same.
    model = models["gpuknn"]
    assert model.inertia_ <= 1.2 * models["scikit-learn"].inertia_

    palette = model.cluster_centers_.round().astype(np.uint8)
    quantised = palette[model.predict(pixels)].reshape(photo.shape)
    n_colours = len(np.unique(pixels @ np.float32([2**16, 2**8, 1])))
    captions = f"Original: {n_colours:,} colours", f"k-means: {args.colours} colours"
    side_by_side(dict(zip(captions, (photo, quantised), strict=True))).save(args.output)
    print(f"\ngpuknn ran on device_={model.device_!r}, and the picture is in {args.output}.")


if __name__ == "__main__":
    main()
