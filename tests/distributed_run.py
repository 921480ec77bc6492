"""Started by torchrun; writes what each rank saw."""

import sys

import torch
import torch.distributed as dist
from loops import BATCH, SAMPLERS, SIZE, make_model, make_sampler, round_trip, train
from torch.nn.parallel import DistributedDataParallel

import banditlib as bl

if __name__ == "__main__":  # a loader's workers import this file again
    dist.init_process_group("gloo")
    rank, results = dist.get_rank(), {}
    for sampler_class in SAMPLERS:
        sampler, model = make_sampler(sampler_class, delay=2), DistributedDataParallel(make_model())
        batches = train(sampler, model, 5, workers=rank, stop_after=27)
        state, sampler = round_trip(sampler.state_dict()), make_sampler(sampler_class, delay=2)
        sampler.load_state_dict(state)
        batches += train(sampler, model, 5)
        results[sampler_class.__name__] = batches, torch.tensor(sampler.weights), model.module.weight.data
    for name, options in {"seeds": {"batch_size": BATCH, "seed": rank}, "uneven": {"batch_size": 21}}.items():
        try:
            train(bl.FPLSampler(SIZE, epochs=1, **options), make_model(), 1)
        except bl.InputError as error:
            results[name] = str(error)
    torch.save(results, f"{sys.argv[1]}/{rank}.pt")
    dist.destroy_process_group()
