import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from loops import SAMPLERS, make_model, make_sampler, train


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ranks")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    command = [sys.executable, *launch, Path(__file__).with_name("distributed_run.py"), directory]
    loopback = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    subprocess.run(command, check=True, timeout=300, env=os.environ | loopback)
    return [torch.load(directory / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("kind", SAMPLERS)
def test_two_ranks_with_a_resume_equal_one_process(ranks, kind):
    sampler, model = make_sampler(kind, delay=2), make_model()
    expected = train(sampler, model, 5)
    (first, weights, trained), (second, other_weights, _) = (rank[kind.__name__] for rank in ranks)
    assert [a + b for a, b in zip(first, second, strict=True)] == expected
    assert torch.equal(weights, other_weights)
    torch.testing.assert_close(trained, model.weight.data, atol=1e-4, rtol=0)


def test_ranks_that_draw_different_batches_raise(ranks):
    assert all("seed + rank" in rank["seeds"] and "multiple of 2" in rank["uneven"] for rank in ranks)
