import pytest
import torch
import torch.distributed as dist
from torch import nn

import ddplab
from ddplab._launcher.job import refusal

pytestmark = pytest.mark.usefixtures("no_ghosts")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
@pytest.mark.parametrize("options", [{"device": "cuda"}, {"backend": "nccl"}])
def test_without_a_gpu_cuda_is_refused(options):
    with pytest.raises(RuntimeError, match=r'needs a CUDA GPU.*device="cpu"'):
        ddplab.launch(lambda rank: None, **options)


def test_nccl_needs_a_gpu_a_rank_and_gloo_does_not():
    assert "Use world_size=1, or" in refusal("nccl", world_size=2, gpus=1, has_nccl=True)
    assert "without NCCL" in refusal("nccl", world_size=1, gpus=1, has_nccl=False)
    assert refusal("nccl", world_size=2, gpus=2, has_nccl=True) is None
    assert refusal("gloo", world_size=8, gpus=1, has_nccl=False) is None


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_ddp_on_a_gpu(backend):
    def program(rank):
        model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1, bias=False).cuda())
        model(torch.full((1, 1), float(rank), device="cuda")).backward()
        dist.all_reduce(count := torch.ones(1, device="cuda"))
        dist.barrier()
        return model.module.weight.grad.item(), count.item()

    size = 3 if backend == "gloo" else min(torch.cuda.device_count(), 4)
    run = ddplab.launch(program, size, backend=backend, device="cuda")
    run.assert_clean()
    assert run.results == [(pytest.approx((size - 1) / 2), size)] * size


@pytest.mark.gpu
def test_a_hang_in_backward_on_a_gpu_names_the_users_line():
    def program(rank):
        model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1).cuda())
        for _ in range(3 + rank):
            model(torch.ones(1, 1, device="cuda")).backward()

    (finding,) = ddplab.launch(program, device="cuda", check=False).findings
    assert finding.kind == "uneven-steps" and "backward()" in finding.sites[0].stack[0].source


@pytest.mark.gpu
def test_a_ddp_step_can_be_captured_in_a_cuda_graph():
    def program(rank):
        batch, side = torch.randn(4, 3, device="cuda"), torch.cuda.Stream()

        def step():
            model(batch).sum().backward()
            optimizer.step()

        with torch.cuda.stream(side):
            model = nn.parallel.DistributedDataParallel(nn.Linear(3, 1).cuda())
            optimizer = torch.optim.SGD(model.parameters())
            for _ in range(11):  # the warm-up that DDP asks for
                step()
        torch.cuda.synchronize()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
        before = model.module.bias.item()
        graph.replay()
        return model.module.bias.item() != before

    run = ddplab.launch(program, 1, backend="nccl", device="cuda")
    assert (run.results, run.notes) == ([True], [])
