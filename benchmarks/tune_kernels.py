"""Time candidate tiles for the Triton block on this GPU: python benchmarks/tune_kernels.py

Prints the fastest for each block of DenseNet-40, in the form of `triton_block.TILES`.
"""

import multiprocessing
from itertools import product

import torch
from triton.testing import do_bench_cudagraph

from banditlib.models import densenet
from banditlib.models.triton_block import TILES, Tile

densenet.USE_TRITON = True
BLOCKS = dict(zip(TILES, [(16, 32, 2), (160, 16, 2), (304, 8, 8)], strict=True))  # channels, side, window
PER_CHANNEL = [Tile(512, 2), Tile(1024, 2), Tile(1024, 4), Tile(2048, 4), Tile(4096, 4), Tile(8192, 8)]
BACKWARD = [(64, 4, 64, 2), (64, 4, 64, 3), (32, 4, 64, 3), (32, 4, 64, 5), (64, 8, 128, 2), (64, 8, 128, 4)]
MULTIPLY = [(128, 4, 32, 3), (128, 8, 32, 4), (128, 8, 64, 3), (64, 4, 32, 4), (64, 4, 64, 3), (64, 8, 64, 4)]
CANDIDATES = {
    "backward": [Tile(*tile, programs) for programs in (1, 2) for tile in [*BACKWARD, (128, 8, 128, 2)]],
    "multiply": [Tile(*tile) for tile in [*MULTIPLY, (64, 8, 128, 2)]],
    "sum": PER_CHANNEL,
    "shift": PER_CHANNEL,
    "map": PER_CHANNEL,
}


def make_step(min_pixels):
    channel_count, side, window = BLOCKS[min_pixels]
    block = densenet.DenseBlock(channel_count, True).to("cuda", memory_format=torch.channels_last)
    inputs = torch.randn(channel_count, 128, side, side, device="cuda").bfloat16().transpose(0, 1)
    with torch.no_grad():
        upstream = torch.randn_like(block(inputs, (window, window)))
    leaves = [inputs.requires_grad_(), *block.parameters()]
    return lambda: torch.autograd.grad(block(inputs, (window, window)), leaves, upstream)


def compile_candidates(min_pixels, index):
    TILES[min_pixels] = {name: tiles[index % len(tiles)] for name, tiles in CANDIDATES.items()}
    make_step(min_pixels)()


def tune_block(min_pixels):
    step, tiles = make_step(min_pixels), TILES[min_pixels]
    for name, candidates in CANDIDATES.items():
        microseconds = {}
        for tiles[name] in candidates:
            microseconds[tiles[name]] = round(1000 * do_bench_cudagraph(step, rep=10, return_mode="median"))
        tiles[name] = min(microseconds, key=microseconds.get)
        print(min_pixels, name, "µs per block:", *microseconds.values(), flush=True)


if __name__ == "__main__":
    with multiprocessing.get_context("fork").Pool() as pool:  # fills Triton's disk cache in parallel
        pool.starmap(compile_candidates, product(TILES, range(len(CANDIDATES["multiply"]))), 1)
    for min_pixels in TILES:
        tune_block(min_pixels)
    print(TILES)
