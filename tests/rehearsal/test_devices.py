"""Simulated GPUs: what they answer, what they refuse, and above all what they let through."""

import copy
import functools
import io
import textwrap
import threading

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import ddplab

LABEL = "simulated GPUs"


def rehearse(function, ranks=1, **options):
    return ddplab.launch(function, ranks, rehearse=True, **options)


def outcomes(expressions, ranks=1):
    """Evaluate each expression on the last rank. Gives a tensor's device, a value, or an error."""

    def work(rank):
        found = {}
        for expression in expressions:
            names = {"torch": torch, "nn": nn, "F": F, "np": np, "dist": dist, "copy": copy}
            names |= {"DataLoader": DataLoader, "DDP": DDP, "io": io}
            names |= {"cuda": torch.cuda, "rnn": nn.utils.rnn, "Adagrad": torch.optim.Adagrad}
            names |= {"cpu": torch.ones(2, 2), "gpu": torch.ones(2, 2, device="cuda")}
            *statements, last = expression.split("; ")
            try:
                exec(compile("\n".join(statements), "mine.py", "exec"), names)
                value = eval(compile(last, "mine.py", "eval"), names)
                found[expression] = str(value.device if torch.is_tensor(value) else value)
            except Exception as error:
                found[expression] = f"{type(error).__name__}: {error}"
        return found

    return rehearse(work, ranks).results[-1]


def lines(text):
    return textwrap.dedent(text).strip().splitlines()


ON_THE_GPU = lines("""
    cpu.cuda()
    cpu.to("cuda", torch.float16, non_blocking=True)
    cpu.to(1)
    cpu.to(device=torch.device(1))
    cpu.to(gpu)
    cpu.type_as(gpu)
    cpu.type(torch.cuda.LongTensor)
    cpu.type(gpu.type())
    cpu.pin_memory().cuda(non_blocking=True)
    torch.cuda.FloatTensor(2, 3)
    torch.zeros(1, device=gpu.device)
    torch.zeros(1, device=torch.cuda.current_device())
    torch.zeros(1, device=torch.accelerator.current_accelerator())
    torch.as_tensor(np.ones(2), device="cuda")
    torch.tensor(gpu)
    torch.randn(2, device="cuda", generator=torch.Generator("cuda").manual_seed(0))
    torch.zeros_like(gpu)
    gpu.new_ones(3)
    gpu.new_tensor([1])
    gpu.T[0].double()
    gpu.to_sparse().to_dense()
    gpu.max(0).indices
    copy.deepcopy(gpu)
    nn.Parameter(gpu)
    nn.Linear(2, 2).cuda().weight
    nn.Linear(2, 2).to(1).bias
    nn.Linear(2, 2).to(gpu.device).bias
    nn.Linear(2, 2, device="meta").to_empty(device="cuda").bias
    copy.deepcopy(nn.BatchNorm1d(2, device="cuda")).running_mean
    x = gpu.requires_grad_(); x.sum().backward(); x.grad
    gpu + torch.tensor(2.0)
    torch.tensor(2.0) * gpu
    torch.tensor(2.0) + gpu.sum()
    gpu.masked_fill(gpu > 0, torch.tensor(0.0))
    torch.where(gpu > 0, gpu, torch.tensor(0.0))
    gpu[torch.tensor([0, 1])]
    gpu[cpu > 0]
    gpu.copy_(cpu)
    gpu[0] = cpu[0]; gpu
    torch.cat([torch.tensor([]), gpu])
    nn.LSTM(2, 2).cuda()(gpu)[0]
    nn.TransformerEncoderLayer(2, 1, 4).cuda()(gpu)
    m = nn.Linear(2, 2).cuda(); m.load_state_dict(nn.Linear(2, 2).state_dict()); m(gpu)
    DDP(nn.Linear(2, 2).cuda(), device_ids=[1])(cpu)
    nn.DataParallel(nn.Linear(2, 2).cuda())(cpu)
    torch.compile(lambda x: x + 1)(gpu)
    f = io.BytesIO(); torch.save(cpu, f); f.seek(0); torch.load(f, map_location="cuda:1")
    f = io.BytesIO(); torch.save(cpu, f); f.seek(0); torch.load(f, lambda s, _: s.cuda(1))
    f = io.BytesIO(); torch.save(gpu, f); f.seek(0); torch.load(f)
    f = io.BytesIO(); torch.save(gpu.cuda(0), f); f.seek(0); torch.load(f, {"cuda:0": "cuda:1"})
    d = torch.device("cuda"); d.__enter__(); x = torch.ones(1); d.__exit__(None, None, None); x
""")
ON_THE_CPU = lines("""
    cpu
    gpu.cpu()
    gpu.to("cpu")
    gpu.to(cpu)
    gpu.type(torch.FloatTensor)
    cpu.cuda(); cpu
    torch.Tensor([1, 2])
    torch.LongTensor([1, 2])
    torch.from_numpy(np.ones(2))
    torch.tensor([gpu.sum(), gpu.sum()])
    torch.arange(gpu.sum().long())
    torch.normal(0, 1, (2,))
    torch.zeros_like(gpu, device="cpu")
    torch.get_rng_state()
    torch.cuda.get_rng_state()
    cpu.copy_(gpu)
    cpu[0] = gpu[0]; cpu
    cpu[gpu.sum().long() - 4]
    next(iter(DataLoader(cpu, pin_memory=True)))
    next(iter(DataLoader(cpu, num_workers=1)))
    nn.Linear(2, 2).cuda().cpu().weight
    f = io.BytesIO(); torch.save(gpu, f); f.seek(0); torch.load(f, "cpu")
    torch.optim.swa_utils.AveragedModel(nn.Linear(2, 2).cuda(), "cpu").module.weight
    nn.utils.rnn.pack_padded_sequence(gpu, [2, 1]).batch_sizes
    dist.all_reduce(cpu, group=dist.new_group(backend="gloo")); cpu
    dist.all_reduce(cpu, group=dist.new_group(backend="cpu:gloo,cuda:nccl")); cpu
""")
TRUE = lines("""
    torch.cuda.is_available() and torch.accelerator.is_available()
    torch.cuda.device_count() == 2 and torch.cuda.current_device() == 1
    gpu.is_cuda and not gpu.is_cpu and gpu.get_device() == 1 and not cpu.is_cuda
    gpu.device == torch.device("cuda:1") != cpu.device
    gpu.type() == "torch.cuda.FloatTensor" and cpu.type() == "torch.FloatTensor"
    isinstance(gpu, torch.cuda.FloatTensor) and not isinstance(gpu, torch.FloatTensor)
    isinstance(cpu, torch.FloatTensor) and isinstance(torch.Generator(), torch.Generator)
    repr(gpu.sum().double()) == "tensor(4., device='cuda:1', dtype=torch.float64)"
    gpu.cuda() is gpu and cpu.cpu() is cpu
    cpu.cuda().zero_(); cpu.sum().item() == 4
    array = np.ones(1); torch.as_tensor(array, device="cuda").zero_(); array[0] == 1
    gpu.numpy(force=True).sum() == gpu.cpu().numpy().sum() == gpu.sum().item()
    dist.get_backend() == "nccl" == dist.get_backend(dist.new_group()) and dist.is_nccl_available()
    dist.get_backend(dist.new_group(backend="gloo")) == "gloo"
    found = [None, None]; dist.all_gather_object(found, cpu); found[0].sum().item() == 4
    mesh = dist.device_mesh.DeviceMesh("cuda", [0, 1]); mesh.device_type == "cuda"
    torch.cuda.get_device_properties(0).major == torch.cuda.get_device_capability()[0]
    torch.cuda.memory_stats()["num_ooms"] == torch.cuda.memory.max_memory_allocated() == 0
    torch.cuda.mem_get_info()[1] > 0 and len(torch.cuda.nccl.version()) == 3
    torch.cuda.nvtx.range("a")(lambda: True)()
    s = cuda.Stream(); s.wait_stream(cuda.current_stream()); gpu.record_stream(s); s.query()
    whole = gpu.new_zeros(8); dist.all_gather_single(whole, gpu); whole.sum().item() == 8
    whole = gpu.new_zeros(2); dist.all_gather_single(whole, gpu.sum()); whole.tolist() == [4, 4]
    part = gpu.new_zeros(2); dist.reduce_scatter_single(part, gpu); part.tolist() == [2, 2]
    parts = list(gpu.new_zeros(2, 1)); dist.all_gather(parts, gpu.sum()); parts[0].item() == 4
    found = [None, None]; dist.all_gather_object(found, gpu); found[0].device.index == 0
    next(iter(DataLoader(cpu, pin_memory=True))).is_pinned() and not gpu.is_pinned()
    gpu.untyped_storage().device == gpu.device
    d = torch.device("cpu"); d.__enter__(); x = gpu.is_cuda; d.__exit__(None, None, None); x
    dist.get_backend_config() == "cuda:nccl"
    torch.version.cuda is not None and not torch.backends.mps.is_available()
    torch.amp.GradScaler().is_enabled()
    torch.autocast("cuda", torch.bfloat16)(lambda: F.linear(gpu, gpu.bfloat16()).is_cuda)()
    rnn.pad_packed_sequence(rnn.pack_padded_sequence(gpu, [2, 1]))[1].numpy().sum() == 3
""")
REFUSED = lines("""
    cpu + gpu
    gpu - cpu
    1 - cpu / gpu
    gpu // cpu
    gpu @ cpu
    (gpu > 0) & (cpu > 0)
    gpu == cpu
    cpu + gpu.sum()
    total = torch.tensor(0.0); total += gpu.sum(); total
    torch.cat([cpu, gpu])
    torch.stack([torch.tensor(0.0), gpu.sum()])
    torch.max(cpu, gpu)
    F.mse_loss(gpu, cpu)
    F.cross_entropy(gpu, torch.LongTensor([0, 1]))
    nn.Linear(2, 2)(gpu)
    nn.Sequential(nn.Embedding(2, 2)).cuda()(torch.arange(2))
    DDP(nn.Sequential(nn.Linear(2, 2)).cuda())(cpu)
    DDP(nn.Linear(2, 2), device_ids=[1])
    DDP(nn.Linear(2, 2))
    cpu.to("cuda"); cpu * gpu
    gpu * next(iter(DataLoader(cpu, 2)))
    gpu * torch.from_numpy(gpu.cpu().numpy())
    cpu[gpu > 0]
    gpu + gpu.to("cuda:0")
    found = [None, None]; dist.all_gather_object(found, gpu); torch.cat(found)
    rnn.pack_padded_sequence(gpu, torch.tensor([2, 1]).cuda())
    torch.randn(2, device="cuda", generator=torch.Generator())
    m = nn.PReLU(); o = Adagrad(m.parameters()); m.cuda()(gpu).sum().backward(); o.step()
    gpu.numpy()
    np.mean([gpu.sum(), gpu.sum()])
    dist.all_reduce(cpu)
    dist.broadcast(torch.Tensor([1]), 0)
    dist.all_gather([torch.empty(2, 2), torch.empty(2, 2)], gpu)
    dist.all_reduce(cpu, group=dist.new_group())
""")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("expressions", "expected"), [(ON_THE_GPU, "cuda:1"), (ON_THE_CPU, "cpu"), (TRUE, "True")]
)
def test_what_cuda_allows_runs_and_says_where_it_is(expressions, expected):
    found = outcomes(expressions, ranks=2)
    assert {text: value for text, value in found.items() if value != expected} == {}


def test_what_cuda_and_nccl_refuse_is_refused_and_labelled():
    found = outcomes(REFUSED, ranks=2)
    assert {text: value for text, value in found.items() if LABEL not in value} == {}


def sources(finding):
    return [site.stack[0].source for site in finding.sites]


def test_a_numpy_result_in_a_collective_gets_both_lines():
    def work(rank):
        error = torch.tensor(np.abs(torch.rand(4).cuda().cpu().numpy()).mean())
        doubled = 2 * error
        dist.all_reduce(doubled)

    run = rehearse(work, 2, check=False)
    (finding,) = run.findings
    assert (run.status, finding.kind) == ("failed", "wrong-device")
    assert sources(finding)[0] == "dist.all_reduce(doubled)"
    assert sources(finding)[1].startswith("error = torch.tensor(")
    assert rehearse(work, 2, ignore=["wrong-device"]).status == "ok"


def test_one_rank_that_is_refused_is_the_only_finding():
    def work(rank):
        count = torch.zeros(1) if rank else torch.ones(1, device="cuda")
        dist.all_reduce(count)

    (finding,) = rehearse(work, 2, check=False).findings
    assert finding.kind == "wrong-device" and finding.message.startswith("rank 1 gave a CPU tensor")


def test_a_metric_left_on_the_cpu_is_found_behind_the_librarys_own_error():
    def work(rank, device):
        import torchmetrics

        metric = torchmetrics.MeanAbsoluteError().to(device)
        metric.update(torch.ones(3).cuda(), torch.zeros(3).cuda())
        return metric.compute().item()

    (finding,) = rehearse(work, 2, args=["cpu"], check=False).findings
    assert [text.split("(")[0] for text in sources(finding)] == [
        "metric.update",
        "metric = torchmetrics.MeanAbsoluteError",
    ]
    assert rehearse(work, 2, args=["cuda"]).results == [1.0, 1.0]


def test_a_refusal_that_the_program_handles_is_no_finding():
    def work(rank):
        try:
            torch.ones(1).cuda().numpy()
        except TypeError:
            return 1 / 0

    (finding,) = rehearse(work, check=False).findings
    assert finding.kind == "rank-failed" and "ZeroDivisionError" in finding.message


def test_a_tensor_from_the_launching_process_is_on_the_cpu():
    shipped = torch.ones(2)
    run = rehearse(lambda rank: dist.all_reduce(shipped), check=False)
    assert [finding.kind for finding in run.findings] == ["wrong-device"]


def test_the_finding_survives_saving(tmp_path):
    run = rehearse(lambda rank: dist.all_reduce(torch.ones(1)), check=False)
    run.save(tmp_path / "run.json")
    assert ddplab.explain(tmp_path / "run.json").findings == run.findings


def test_a_checkpoint_of_a_rehearsal_loads_without_a_gpu(tmp_path):
    rehearse(lambda rank: torch.save(torch.ones(1).cuda(), tmp_path / "file"))
    assert torch.load(tmp_path / "file").is_cpu


def test_the_gpus_are_simulated_in_threads_and_in_backward():
    def work(rank):
        seen = []

        def note(*_):
            seen.append(torch.ones(1, device="cuda").is_cuda)

        thread = threading.Thread(target=note)
        thread.start()
        thread.join()
        x = torch.ones(1, device="cuda", requires_grad=True)
        x.register_hook(lambda gradient: note() or seen.append(gradient.is_cuda))
        x.sum().backward()
        return seen

    assert rehearse(work).results == [[True] * 3]


def test_the_gpu_has_a_generator_of_its_own():
    def work(rank):
        torch.manual_seed(0)
        torch.cuda.manual_seed(rank)
        noise = F.dropout(torch.randn(5 + rank, device="cuda")).sum().item()
        return torch.randperm(9).tolist(), noise

    (order, noise), (other_order, other_noise) = rehearse(work, 2).results
    assert order == other_order and noise != other_noise


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_a_checkpointed_layer_draws_the_same_dropout_again(use_reentrant):
    def work(rank):
        x = torch.ones(64, device="cuda", requires_grad=True)
        y = checkpoint(F.dropout, x, use_reentrant=use_reentrant)
        y.sum().backward()
        return torch.equal(x.grad, y)

    assert rehearse(work).results == [True]


@pytest.mark.parametrize("shape", [(3,), (3, 2, 2)])
def test_sync_batch_norm_on_uneven_shards_equals_batch_norm_on_the_whole(shape):
    torch.manual_seed(0)
    data, weights = torch.randn(2, 7, *shape, dtype=torch.float64)
    plain = (nn.BatchNorm2d if shape[1:] else nn.BatchNorm1d)(3).double()
    nn.init.normal_(plain.weight)

    def train(layer, x, weights):
        y = layer(x.requires_grad_())
        (y * weights).sum().backward()
        return y.detach(), x.grad, layer.weight.grad, layer.bias.grad, layer.running_var

    def work(rank):
        mine = [slice(0, 5), slice(5, 7), slice(0, 0)][rank]
        layer = nn.SyncBatchNorm.convert_sync_batchnorm(plain).cuda()
        return train(layer, data[mine].cuda(), weights[mine].cuda())

    run = rehearse(work, 3)
    y, gradient, of_weight, of_bias, variance = zip(*run.results, strict=True)
    found = torch.cat(y), torch.cat(gradient[:2]), sum(of_weight[:2]), sum(of_bias[:2]), variance[2]
    torch.testing.assert_close(found, train(plain, data, weights))
    assert "2 collectives" in str(run)


def test_sync_batch_norm_on_one_rank_hangs():
    def work(rank):
        layer = nn.SyncBatchNorm(2).cuda()
        if rank == 0:
            layer(torch.randn(4, 2).cuda())

    run = rehearse(work, 2, check=False)
    assert (run.status, run.findings[0].kind) == ("hung", "only-some-ranks")


def test_a_handle_that_is_never_waited_for_is_still_found():
    def work(rank):
        dist.all_reduce(torch.ones(1, device="cuda"), async_op=True)
        dist.barrier()

    assert [finding.kind for finding in rehearse(work, 2).findings] == ["unwaited"]


@pytest.mark.parametrize("generation", [1, 2])
def test_fsdp_moves_the_model_and_the_batch_itself(generation):
    def work(rank):
        from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import CPUOffload, FullyShardedDataParallel, fully_shard

        model = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
        if generation == 1:
            options = {"sync_module_states": True, "cpu_offload": CPUOffload(True)}
            model = FullyShardedDataParallel(model, device_id=rank, **options)
        else:
            fully_shard(model, mesh=init_device_mesh("cuda", (2,)))
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(2):
            loss = F.mse_loss(model(torch.randn(3, 2)), torch.ones(3, 1).cuda())
            loss.backward()
            optimizer.step()
        dist.all_reduce(loss)
        # Only the first generation of FSDP was asked to keep its parameters on the CPU.
        assert {part.is_cuda for part in model.parameters()} == {generation == 2}
        whole = StateDictOptions(full_state_dict=True, cpu_offload=True)
        assert all(part.is_cpu for part in get_model_state_dict(model, options=whole).values())
        return loss.device

    run = rehearse(work, 2)
    assert run.results[1] == torch.device("cuda:1") and not run.findings


@pytest.mark.parametrize(
    ("line", "said"),
    [
        (lambda rank: torch.cuda.CUDAGraph(), "needs a real GPU"),
        (lambda rank: exec("raise RuntimeError('This kernel requires CUDA')"), "needs a real GPU"),
        (
            lambda rank: dist.all_gather(
                [torch.ones(size).cuda() for size in (1, 2)], torch.ones(1 + rank).cuda()
            ),
            "cannot run on simulated GPUs",
        ),
    ],
)
def test_what_cannot_be_rehearsed_gets_its_line_and_no_blame(line, said):
    for finding in rehearse(line, 2, check=False).findings or [None]:
        assert said in finding.fix and "--cpu" not in finding.fix and finding.sites[0].stack


def test_attention_runs_on_sharded_heads():
    def work(rank):
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

        torch.manual_seed(0)
        whole = torch.randn(1, 2, 4, 8, device="cuda")
        heads = distribute_tensor(whole, init_device_mesh("cuda", (2,)), [Shard(1)])
        attend = functools.partial(F.scaled_dot_product_attention, is_causal=True)
        torch.testing.assert_close(attend(*[heads] * 3).full_tensor(), attend(*[whole] * 3))

    rehearse(work, 2).assert_clean()


def test_a_distributed_tensor_leaves_its_source_on_the_cpu():
    def work(rank):
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

        source = torch.arange(4.0)
        sharded = distribute_tensor(source, init_device_mesh("cuda", (2,)), [Shard(0)])
        return source.device.type, sharded.to_local().device.type

    assert rehearse(work, 2).results == [("cpu", "cuda")] * 2


def test_a_rehearsal_takes_no_real_hardware():
    with pytest.raises(ValueError, match="Leave backend and device out"):
        rehearse(print, backend="nccl")
